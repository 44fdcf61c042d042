"""A worker's connections from its callers, and the calls that arrive on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aliquot._core import Channel
from aliquot._wire import calls
from aliquot._wire.calls import CallSpec

if TYPE_CHECKING:
    from aliquot._worker.worker import Worker


class Target:
    """A function or a method, with the options that one caller gave it."""

    __slots__ = ("function", "label", "retry_on", "spec")

    def __init__(self, spec: CallSpec) -> None:
        self.spec = spec
        self.label = spec.name.encode(errors="replace") if spec.recorded else b""
        self.function: Callable[..., Any] | None = None  # Loaded by its first call, like `retry_on`.
        self.retry_on: tuple[type[BaseException], ...] = ()


class Received:
    """A call, from its arrival to its reply."""

    begun = returned = cancelled = False
    hands_over = False  # References were held for its caller.
    consumed = 0  # Of its stream's items.
    interrupt: Callable[[], object] | None = None  # Set while a cancellation can stop it.
    resume: Callable[[], object] | None = None  # Wakes its stream, which may be waiting for the reader.

    def __init__(self, caller: Caller, frame: tuple[Any, ...]) -> None:
        self.caller, self.frame, self.id = caller, frame, frame[1]
        self.target, self.lease = caller.targets[frame[2]], caller.lease


class Caller:
    def __init__(self, worker: Worker, client: int) -> None:
        self.worker, self.client = worker, client
        self.channel = Channel()
        self.targets: dict[int, Target] = {}
        self.unanswered: dict[int, Received] = {}
        self.lease = 0

    def on_frames(self, frames: list[Any]) -> None:
        arrived, unanswered = [], self.unanswered
        for frame in frames:
            if frame[0] == calls.CALL:
                call = unanswered[frame[1]] = Received(self, frame)
                arrived.append(call)
            else:
                self._on_other_frame(*frame)
        if arrived:
            self.worker.accept(arrived)

    def on_end(self) -> None:
        """Calls that were sent still run, but no stream goes on for a reader that is gone."""
        for call in list(self.unanswered.values()):
            if call.target.spec.num_returns == calls.STREAMING:
                self.worker.cancel(call, recursive=False)

    def _on_other_frame(self, kind: int, number: int = 0, detail: Any = None) -> None:
        if kind == calls.DEFINE:
            self.targets[number] = Target(CallSpec(*detail))
        elif kind == calls.FORGET:
            self.targets.clear()
        elif kind == calls.LEASE:
            self.lease = number
        elif kind not in (calls.CANCEL, calls.CONSUMED):
            raise ValueError(f"A caller sent a frame of the unknown kind {kind!r}.")
        elif (call := self.unanswered.get(number)) is None:
            pass  # It has finished.
        elif kind == calls.CANCEL:
            self.worker.cancel(call, detail)
        else:
            call.consumed = detail
            if call.resume is not None:
                call.resume()
