"""Every way in which a thread of the program blocks on the runtime. None may be used under the lock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from aliquot._client.state.call_status import CallStatus
from aliquot._client.state.requests import Requests, answer_in
from aliquot._core import ObjectRef, Poller, Received, block_on
from aliquot._wire import queries
from aliquot._wire.specs import ActorSpec


class Host(Protocol):
    """What a worker adds to its client."""

    quiet_wait: float  # How long a wait lasts before the controller is told.
    actor: ActorSpec | None

    def block(self, wait: Callable[[float], bool], timeout: float) -> bool: ...
    def count_blocked(self, change: int) -> None: ...
    def running(self) -> Received | None: ...


class Waiting:
    """A negative timeout is none."""

    def __init__(self, poller: Poller, requests: Requests, status: CallStatus) -> None:
        self._poller, self._requests, self._waits = poller, requests, status.waits
        self.host: Host | None = None
        requests.ids.wait_for_block = self._wait_for_ids

    def block(self, refs: list[ObjectRef[Any]], needed: int, timeout: float, ends_on_failure: bool) -> bool:
        """Wait for `needed` of `refs`. A task lends its CPUs meanwhile, as it may wait for other work."""
        if self.host is None:
            return block_on(self._poller, refs, needed, timeout, ends_on_failure)
        self._waits[id(refs)] = refs, needed == len(refs) and timeout < 0
        try:
            return self.host.block(
                lambda left: block_on(self._poller, refs, needed, left, ends_on_failure), timeout
            )
        finally:
            self._waits.pop(id(refs), None)

    def until_done(self, refs: list[ObjectRef[Any]], timeout: float = -1) -> bool:
        """Wait for all of `refs`, and lend nothing."""
        return block_on(self._poller, refs, len(refs), timeout, False)

    def answer(self, ref: ObjectRef[Any]) -> Any:
        """The answer to a request."""
        block_on(self._poller, [ref], 1, -1, False)
        return answer_in(ref._payload)

    def ask(self, query: queries.Query) -> Any:
        return self.answer(self._requests.ask(query))

    def barrier(self) -> None:
        """Wait until the controller has what this process told it, before others hear of it directly."""
        promises = self._requests.promises
        if promises > self._requests.promises_confirmed:
            self.ask(queries.Barrier())
            self._requests.confirm(promises)

    def _wait_for_ids(self) -> None:
        if self._requests.next_ids is not None and not self._poller.lock.is_held():
            self.answer(self._requests.next_ids)
