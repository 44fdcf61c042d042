"""A worker's connection from a caller: what arrives on it besides calls."""

from __future__ import annotations

from typing import Any, Protocol

from aliquot._client.state.links import Graph, deliver_value
from aliquot._client.state.references import References
from aliquot._core import Inbox, Lock, Received, Target
from aliquot._wire import calls
from aliquot._wire.calls import CallSpec


class Stage(Graph, Protocol):
    """An actor's part of a compiled graph."""

    owner: Inbox  # The connection from the process that runs the graph.

    def close(self) -> None: ...


class Callee(Protocol):
    """What a connection asks of the worker that it leads to."""

    stages: dict[int, Stage]

    def accept(self, arrived: list[Received]) -> None: ...
    def cancel(self, call: Received, recursive: bool) -> None: ...
    def unload(self, function: int) -> None: ...


class Caller(Inbox):
    def __init__(self, worker: Callee, client: int, lock: Lock, references: References) -> None:
        super().__init__(client, worker.accept)
        self._lock, self._references = lock, references
        self.worker = worker

    def on_end(self) -> None:
        """Calls that were sent still run, but no stream goes on for a reader that is gone."""
        for call in list(self.unanswered.values()):
            if call.target.streams:
                self.worker.cancel(call, recursive=False)
        for stage in list(self.worker.stages.values()):
            if stage.owner is self:
                stage.close()

    def on_other_frame(self, kind: int, number: int = 0, detail: Any = None) -> None:
        if kind == calls.VALUE:
            deliver_value(self._references, self.worker.stages.get(number), *detail)
        elif kind == calls.DEFINE:
            self.targets[number] = Target(CallSpec(*detail))
        elif kind == calls.FORGET:
            self._lock.keep(list(self.targets.values()))  # Their closures may have finalizers.
            self.targets.clear()
            self.worker.unload(number)
        elif kind == calls.LEASE:
            self.lease = number
        elif kind == calls.CLOSE_GRAPH:
            if stage := self.worker.stages.get(number):
                stage.close()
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
