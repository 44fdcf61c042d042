"""What every worker does, be it for tasks or for an actor: run a call, and answer it."""

from __future__ import annotations

import os
import select
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any

from aliquot._client import current
from aliquot._client.client import Client
from aliquot._client.shell.remote_values import ArgumentLostError
from aliquot._client.state.lanes import completion_of
from aliquot._core import RESULT, Board, ObjectRef, Received, Target, Waiter, is_scalar
from aliquot._observe import stacks
from aliquot._store import errors
from aliquot._wire import calls, messages, queries
from aliquot._wire.payloads import RAISED, Payload, cancellation, failure, overflow_of, references_in
from aliquot._wire.specs import ActorSpec, Grant
from aliquot._worker import generators
from aliquot._worker.callers import Caller, Stage

Frame = tuple[Any, ...]
FLUSH_SECONDS = 60.0


class Worker:
    """Handlers run under the lock, on any thread. `serve` runs on the main thread."""

    quiet_wait: float  # How long a wait in `get` lasts before the controller is told.

    def __init__(self, client: Client, board: Board) -> None:
        self.client, self.board = client, board
        self.grant = Grant({}, (), 0, ())
        self.actor: ActorSpec | None = None
        self.keeps_order = False  # Otherwise a call whose argument was lost goes back to its caller.
        self.restarts = 0
        self.lease = 0
        self.title_prefix = ""
        self.ready: deque[Received] = deque()
        self.news = Waiter()  # Woken for whatever the main thread should look at.
        self.retiring = False
        self.preemption_deadline: float | None = None  # The time of day at which it will be killed.
        self.exiting = False  # Set by `exit_actor`, which fails the calls in flight.
        self.main_call: Received | None = None  # What threads that user code starts are working for.
        self.callers: set[Caller] = set()
        self.stages: dict[int, Stage] = {}  # Its parts of compiled graphs.
        self.event_loops: list[Any] = []  # An async actor's, one for each concurrency group.
        self._blocked_threads = 0
        client.handlers |= {messages.Caller: self._on_caller, messages.Retire: self._on_retire}
        client.handlers[messages.Preempt] = self._on_preempt
        client.handlers[messages.Inquiry] = self._on_inquiry

    def serve(self) -> None:
        raise NotImplementedError

    def load(self, target: Target) -> Callable[..., Any]:
        raise NotImplementedError

    def function_name(self, target: Target) -> str:
        raise NotImplementedError

    def keep_tensors(self, value: object, backend: str) -> object:
        """What to send in place of a result whose tensors go by `tensor_transport`."""
        raise NotImplementedError

    def unload(self, function: int) -> None:
        """A caller has no more use for the function with this id."""

    def accept(self, arrived: list[Received]) -> None:
        self.ready += arrived
        self.news.wake()

    def running(self) -> Received | None:
        return current.running_call.get() or self.main_call

    def run(self, call: Received) -> None:
        """Run a call on this thread, and answer it. SystemExit passes through, unanswered."""
        arguments, client = call.begin(self.board), self.client
        try:
            try:
                if call.cancelled:
                    raise KeyboardInterrupt
                value = self.load_and_call(call) if arguments is None else call.target.function(*arguments)
                if call.target.streams:
                    self._stream(call, value)
                    value = None
            finally:
                call.returned = True
            if call.cancelled and self.actor is not None:  # A method is not interrupted, so it ends here.
                raise KeyboardInterrupt
            requests = client.requests
            is_settled = requests.promises == requests.promises_confirmed and not self.exiting
            if is_settled and call.answer_if_plain(self.board, value, bool(self.ready)):
                return
            del arguments  # The result may need their room in the store.
            frame = self.result_frame(call, value)
        except SystemExit:
            raise
        except BaseException as error:
            frame = self.failure_frame(call, error)
        self.answer(call, frame, bool(self.ready))

    def load_and_call(self, call: Received) -> Any:
        target, (_, _, _, arguments, packed, inputs) = call.target, call.frame
        unpack = self.client.values.unpack
        if target.function is None:
            retry_on = unpack(target.spec.retry_on)
            target.retry_on = (Exception,) if retry_on is True else retry_on or ()
            function = self.load(target)
            if target.spec.num_returns > 0:
                function = generators.collecting(function, partial(self._new_collection, target))
            target.function = self._announcing(function) if target.spec.timeout else function
        args, kwargs = (arguments, {}) if arguments is not None else unpack(packed)
        if inputs:
            args = self.fill_in(args, kwargs, inputs, self.keeps_order)
        return target.function(*args, **kwargs)

    def fill_in(
        self, args: Iterable[Any], kwargs: dict[str, Any], inputs: Sequence[Any], waits_if_lost: bool = True
    ) -> list[Any]:
        """Put the values of reference arguments in their places, and return the positional ones."""
        positional, blobs = list(args), self.client.values.blobs
        if blobs.may_be_remote:
            blobs.prefetch(payload for _, payload in inputs)
        for place, payload in inputs:
            value = self.client.values.unpack(payload, waits_if_lost)
            (kwargs if isinstance(place, str) else positional)[place] = value
        return positional

    def result_frame(self, call: Received, value: Any) -> Frame:
        count = call.target.spec.num_returns
        if call.target.spec.tensor_transport:
            value = self.keep_tensors(value, call.target.spec.tensor_transport)
        if type(value) is generators.Outcomes:
            payloads = self._hold_for_caller(call, [(ref._payload, ref._contained) for ref in value])
            return (RESULT, call.id, payloads[0]) if count == 1 else (calls.RESULTS, call.id, payloads)
        if count == 1 or count == calls.STREAMING:
            return RESULT, call.id, value if is_scalar(value) else self._hand_over(call, [value])[0]
        if count == 0:
            return RESULT, call.id, None
        values = list(value) if isinstance(value, Iterable) else [value]
        if len(values) != count:
            name = call.target.spec.name
            raise ValueError(f"{name} has num_returns={count}, but it returned {len(values)} value(s).")
        return calls.RESULTS, call.id, self._hand_over(call, values)

    def failure_frame(self, call: Received, error: BaseException) -> Frame:
        if call.cancelled:
            return _cancelled_frame(call)
        if type(error) is ArgumentLostError:
            return calls.FAILED, call.id, None, calls.ARGUMENT_LOST
        name = call.target.spec.name
        try:
            inner = self._hold_for_caller(call, [self.client.values.pack(self.capture(error, name))])[0]
        except Exception as trouble:  # It was too large to send inline, and the store is full.
            text = f"{name} raised {type(error).__name__}, which could not be sent back: {trouble}"
            return calls.FAILED, call.id, failure("RaySystemError", text), False
        payload = (RAISED, inner, references_in(inner))
        return calls.FAILED, call.id, payload, isinstance(error, call.target.retry_on)

    def capture(self, error: BaseException, name: str) -> object:
        return errors.capture(error, name, ip=self.client.identity.host)

    def answer(self, call: Received, frame: Frame, more_follow: bool) -> None:
        kind = frame[0]
        microseconds = call.end(self.board, kind == calls.FAILED)
        if microseconds >= 0 and not self.exiting:
            self.send(call, (*frame, microseconds) if kind == RESULT else frame, more_follow)

    def send(self, call: Received, frame: Frame, more_follow: bool) -> None:
        client = self.client
        if client.requests.promises > client.requests.promises_confirmed or call.hands_over:
            # The caller is about to let go of what it passed, and to count on what was held for it.
            client.waiting.barrier()
            more_follow = False  # The journal could repeat it, and holds must be counted once.
        self.board.reply(call.caller.channel, frame, more_follow)

    def send_item(self, call: Received, position: int, value: object) -> None:
        self.send(call, (calls.ITEM, call.id, position, self._hand_over(call, [value])[0]), True)

    def is_ahead(self, call: Received, sent: int) -> bool:
        return sent - call.consumed >= call.target.spec.stream_ahead and not call.cancelled

    def cancel(self, call: Received, recursive: bool) -> None:
        call.cancelled = True
        if recursive:
            for child in self.client.routes.unfinished_calls():
                if child.parent is call:
                    child.lane.cancel(child, False, True)
        if not call.begun:
            del call.caller.unanswered[call.id]
            call.caller.channel.send(_cancelled_frame(call))
        if call.resume is not None:
            call.resume()
        if (interrupt := call.interrupt) is not None:
            interrupt(call)

    def refuse(self, call: Received, cause: Payload) -> None:
        """Fail a call that has not begun. Needs the lock."""
        if call.caller.unanswered.pop(call.id, None) is not None:
            call.caller.channel.send((calls.FAILED, call.id, cause, False))

    def block(self, wait: Callable[[float], bool], timeout: float) -> bool:
        """Wait, and tell the controller if it takes more than a moment."""
        quiet = self.quiet_wait if timeout < 0 else min(timeout, self.quiet_wait)
        if wait(quiet):
            return True
        if quiet == timeout:
            self.on_failed_poll()
            return False
        self.count_blocked(+1)
        try:
            return wait(timeout if timeout < 0 else timeout - quiet)
        finally:
            self.count_blocked(-1)

    def on_failed_poll(self) -> None:
        """A wait has timed out too soon for the controller to be told of it."""

    def count_blocked(self, change: int) -> None:
        with self.client.lock:
            self._blocked_threads += change
            if self._blocked_threads == (change > 0):
                self.on_blocked(change > 0)

    def on_blocked(self, blocked: bool) -> None:
        self.client.send(messages.Blocked(self.lease, blocked))

    def finish_own_calls(self) -> None:
        """Calls that this worker made still need it: it sends them, and passes their results on."""
        while True:
            with self.client.lock:
                waiting = [completion_of(call) for call in self.client.routes.unfinished_calls()]
            if not waiting:
                self.client.report_exactly()  # The worker of a lease that outlives its caller is killed.
                return
            self.client.waiting.until_done(waiting)

    def flush_before_exit(self) -> None:
        """A caller that does not read cannot keep this process, and its GPU, for long."""
        deadline = time.monotonic() + FLUSH_SECONDS
        while not self.client.poller.flush() and (left := deadline - time.monotonic()) > 0:
            poller = select.poll()
            for channel in (
                self.client.connection.channel,
                *(caller.channel for caller in list(self.callers)),
            ):
                if channel.unsent and not channel.ended:
                    poller.register(channel.fd, select.POLLOUT)
            poller.poll(min(left, 0.1) * 1000)

    def exit_from_thread(self, request: SystemExit) -> None:
        """`sys.exit` in a call ends the process, on whichever thread the call runs."""
        if not self.exiting:
            self.flush_before_exit()
            os._exit(request.code if isinstance(request.code, int) else int(request.code is not None))

    def _announcing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The caller counts a timeout from here, so imports and the fetching of arguments are free."""

        @wraps(function, updated=())
        def announce_and_call(*args: Any, **kwargs: Any) -> Any:
            call = self.running()
            assert call is not None
            call.caller.channel.send((calls.BEGAN, call.id))
            return function(*args, **kwargs)

        return announce_and_call

    def _new_collection(self, target: Target) -> generators.Collection:
        def put_error(error: Exception) -> ObjectRef[Any]:
            ref = self.client.references.new()
            inner, ref._contained = self.client.values.pack(self.capture(error, target.spec.name))
            ref._resolve((RAISED, inner, references_in(inner)))
            return ref

        return generators.Collection(target, self.client.values.put, put_error)

    def _stream(self, call: Received, items: Iterable[object]) -> None:
        waiter = Waiter()
        call.resume = waiter.wake
        for position, item in enumerate(current.adapt_stream(items)):
            self.send_item(call, position, item)
            del item
            waiter.missing = 1
            while self.is_ahead(call, position + 1):
                self.block(lambda left: self.client.poller.wait(waiter, left), -1)
                waiter.missing = 1
            if call.cancelled:
                raise KeyboardInterrupt

    def _hand_over(self, call: Received, values: list[object]) -> list[Payload]:
        # All are packed first: a failure must leave nothing held.
        return self._hold_for_caller(call, list(map(self.client.values.pack_local, values)))

    def _hold_for_caller(self, call: Received, packed: Sequence[tuple[Payload, object]]) -> list[Payload]:
        """Hold the references inside payloads in the caller's name."""
        client = self.client
        if len(packed) > 1 and (overflow := overflow_of([payload for payload, _ in packed], "results")):
            raise ValueError(f"{call.target.spec.name} cannot return: {overflow}.")
        payloads = []
        for payload, refs in packed:
            if refs:
                payload = client.values.hand_over(payload, call.caller.client, call.caller.is_local)
                call.hands_over = True
            payloads.append(payload)
        return payloads

    def _on_caller(self, message: messages.Caller) -> None:
        fd = self.client.connection.channel.take_descriptor()
        if fd < 0:
            self._hang_up(
                message.client, "The worker has too many open files. Close some, or raise `ulimit -n`."
            )
            return
        caller = Caller(self, message.client, self.client.lock, self.client.references)
        caller.is_local, caller.store = message.is_local, self.client.values.blobs.direct
        self.callers.add(caller)

        def on_end() -> None:
            self.callers.discard(caller)
            caller.on_end()
            if caller.channel.fault:
                self._hang_up(message.client, caller.channel.fault)

        self.client.poller.add(caller.channel, fd, caller.on_frames, on_end)

    def _hang_up(self, caller: int, reason: str) -> None:
        """A closed socket alone would leave the caller waiting for news of this worker's death."""
        self.client.send(messages.HungUp(self.client.identity.client, caller, reason))

    def _on_inquiry(self, inquiry: messages.Inquiry) -> None:
        if type(inquiry.question) is queries.Stacks:
            stacks.answer(self.client, inquiry, self.event_loops)
        else:
            self.client.status.on_inquiry(inquiry)

    def _on_retire(self, message: messages.Retire) -> None:
        self.retiring = True
        self.news.wake()

    def _on_preempt(self, message: messages.Preempt) -> None:
        """Begin no more calls. Their callers send them again once this process is gone."""
        self.preemption_deadline = time.time() + message.grace_period
        self._on_retire(messages.Retire())


def _cancelled_frame(call: Received) -> Frame:
    return calls.FAILED, call.id, cancellation(call.target.spec.name, was_running=call.begun), False
