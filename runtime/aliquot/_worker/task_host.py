"""A worker for tasks: one lease after another, one task at a time, on the main thread."""

from __future__ import annotations

import _signal  # Without the enums of `signal`, whose pages each worker would have to copy.
import threading
import time
import traceback
from collections import Counter, OrderedDict
from collections.abc import Callable
from types import FrameType
from typing import Any

from aliquot._client import current
from aliquot._client.client import Client
from aliquot._core import Board, Received, Target
from aliquot._wire import messages, queries
from aliquot._worker import handoff, title
from aliquot._worker.worker import Worker

FIRST_CALL_SECONDS = 1.0  # A lease that nobody uses ends after this.
LINGER_SECONDS = 0.02  # An idle lease waits this long for its caller's next task,
CONTENDED_LINGER_SECONDS = 0.001  # or this long when others are waiting.
TURN_SECONDS = 0.01  # A busy lease makes way after this.
STALL_SECONDS = 1.0  # A call that stops arriving halfway keeps its lease this long.
POLLING_LOAN_SECONDS = 0.1  # A task that polls lends its CPUs at most this often.
MOST_FUNCTIONS = 256
CANCEL_SIGNAL = 16  # SIGSTKFLT, which Linux never sends. Libraries take SIGINT for themselves.


class TaskHost(Worker):
    quiet_wait = 0.001

    def __init__(self, client: Client, board: Board) -> None:
        super().__init__(client, board)
        self._early: list[Received] = []  # Calls that overtook the news of their lease.
        self._newest_lease = 0
        self._began_at = self._next_loan_at = 0.0
        self._partial_bytes, self._progress_at = 0, 0.0
        self._served = self._contended = self._closed = False
        self._functions: OrderedDict[int, Callable[..., Any]] = OrderedDict()
        self._calls_made: Counter[int] = Counter()
        self._captures = False
        self._import_was_cut = False  # A module such as NumPy can then never be imported in this process.
        client.handlers[messages.BeginLease] = self._on_begin_lease
        client.handlers[messages.EndLease] = self._on_end_lease
        for number in (CANCEL_SIGNAL, _signal.SIGINT):  # A stray SIGINT does not end the worker.
            _signal.signal(number, self._on_signal)

    def serve(self) -> None:
        title.show(self.board, self.title_prefix, "IDLE")
        ready, claim, interrupt = self.ready, self.board.claim, self._interrupt
        while not self.retiring:
            if not ready:
                self._idle()
                continue
            call = ready.popleft()
            if not claim(call.lease):
                self._drop(call)
                del call
                continue
            is_special = call.target.is_special
            if is_special or self._captures:
                self._capture(call.target.spec.captures_children)
            self._served, call.interrupt, self.main_call = True, interrupt, call
            self.run(call)
            self.main_call = None
            if self._import_was_cut:
                self._retire_after(call)
            elif is_special and call.target.spec.max_calls:
                self._count_call(call)
            if self._contended and time.monotonic() > self._began_at + TURN_SECONDS:
                self._end_lease(call.lease)
            del call  # It holds its function, and all that this has captured.
        if self.lease:  # It was preempted. Its CPUs can pass on before it exits.
            self._end_lease(self.lease)
        if self.grant.gpus or self.preemption_deadline is not None:
            handoff.leave_unsent_calls(self.client)
        self.finish_own_calls()

    def load(self, target: Target) -> Callable[..., Any]:
        functions, id = self._functions, target.spec.function_id
        function = functions.pop(id, None)  # In one step, because `unload` runs on any thread.
        if function is None:
            function = self.client.values.unpack(target.spec.function)
        functions[id] = function
        if len(functions) > MOST_FUNCTIONS:
            functions.popitem(last=False)
        return function

    def function_name(self, target: Target) -> str:
        named = target.function if hasattr(target.function, "__name__") else type(target.function)
        return f"{named.__module__}.{named.__name__}"

    def unload(self, function: int) -> None:
        self.client.lock.keep(self._functions.pop(function, None))

    def accept(self, arrived: list[Received]) -> None:
        if arrived[-1].lease > self._newest_lease:
            self._early += [call for call in arrived if call.lease > self._newest_lease]
            arrived = [call for call in arrived if call.lease <= self._newest_lease]
        super().accept(arrived)

    def on_failed_poll(self) -> None:
        """A task that only polls never blocks, so its own calls could wait for its CPUs for ever."""
        client, now = self.client, time.monotonic()
        if now < self._next_loan_at:
            return
        self._next_loan_at = now + POLLING_LOAN_SECONDS
        with client.lock:
            has_unsent = any(True for lane in client.routes.lanes() for _ in lane.unsent())
        if has_unsent:
            self.count_blocked(+1)
            try:
                client.ask(queries.Barrier())
            finally:
                self.count_blocked(-1)

    def on_blocked(self, blocked: bool) -> None:
        if blocked and self.lease:  # The tasks behind this one may be what it waits for.
            self.client.post(messages.TakeBack(self.lease))
        super().on_blocked(blocked)

    def _idle(self) -> None:
        self.news.missing = 1
        lease = self.lease
        if self.ready or self.retiring:
            return
        if not lease:
            self.client.poller.wait(self.news)
        elif self._closed or not (
            self.client.poller.wait(self.news, self._patience()) or self._is_receiving()
        ):
            self._end_lease(lease)

    def _is_receiving(self) -> bool:
        """A call that takes longer to arrive than a lease waits would be sent again for ever."""
        arrived, now = sum(caller.partial_bytes() for caller in list(self.callers)), time.monotonic()
        if arrived != self._partial_bytes:
            self._partial_bytes, self._progress_at = arrived, now
        return arrived > 0 and now < self._progress_at + STALL_SECONDS  # Its caller may be suspended.

    def _patience(self) -> float:
        if not self._served:
            return FIRST_CALL_SECONDS
        return CONTENDED_LINGER_SECONDS if self._contended else LINGER_SECONDS

    def _drop(self, call: Received) -> None:
        """Its caller takes it back, and may already have sent it here again."""
        with self.client.lock:
            if call.caller.unanswered.get(call.id) is call:
                del call.caller.unanswered[call.id]
        self._end_lease(call.lease)

    def _end_lease(self, lease: int, spent: bool = False) -> None:
        if lease != self.lease and not spent:
            return
        with self.client.lock:
            if lease == self.lease:
                self.lease, self._contended = 0, False
            self.client.poller.flush()
            started = self.board.close_lease(lease)
            if started >= 0 or spent:
                self.client.send(messages.LeaseDone(lease, started, spent))

    def _count_call(self, call: Received) -> None:
        spec = call.target.spec
        self._calls_made[spec.function_id] += 1
        if self._calls_made[spec.function_id] >= spec.max_calls:
            self._retire_after(call)

    def _retire_after(self, call: Received) -> None:
        self.retiring = True
        self._end_lease(call.lease, spent=True)

    def _capture(self, captures: bool) -> None:
        if captures != self._captures:
            self._captures = captures
            current.context = current.Context(self.client, self.grant.group if captures else 0)

    def _on_begin_lease(self, message: messages.BeginLease) -> None:
        self.lease = self._newest_lease = message.lease
        self.grant, self._began_at = message.grant, time.monotonic()
        self._served = self._contended = self._closed = False
        self._capture(False)
        early, self._early = self._early, []
        if early:
            self.accept(early)
        self.news.wake()

    def _on_end_lease(self, message: messages.EndLease) -> None:
        if message.lease == self.lease:
            self._contended = True
            self._closed = self._closed or message.now
            self.news.wake()

    def _interrupt(self, call: Received) -> None:
        main = threading.main_thread().ident
        assert main is not None
        _signal.pthread_kill(main, CANCEL_SIGNAL)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Interrupt user code alone, and once."""
        call = self.main_call
        if call is not None and call.cancelled and call.begun and not call.returned and call.interrupt:
            call.interrupt = None
            files = {each.f_code.co_filename for each, _ in traceback.walk_stack(frame)}
            self._import_was_cut = "<frozen importlib._bootstrap>" in files
            raise KeyboardInterrupt
