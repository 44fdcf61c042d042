"""One concurrency group of an async actor: an event loop, and a limit on its calls at once."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Coroutine
from contextlib import aclosing, nullcontext
from functools import partial
from types import CoroutineType
from typing import Any

from aliquot._client import current
from aliquot._core import Received
from aliquot._wire import calls
from aliquot._worker import actor_loop
from aliquot._worker.worker import Worker


class EventLoopGroup:
    def __init__(
        self,
        worker: Worker,
        size: int,
        loop: asyncio.AbstractEventLoop,
        on_idle: Callable[[], None] | None = None,
    ) -> None:
        self._worker, self._size, self._loop, self._on_idle = worker, size, loop, on_idle
        worker.event_loops.append(loop)
        self._loop.set_exception_handler(self._report_unless_exiting)
        self.context = contextvars.copy_context()  # Each call starts from this, not from the call before.
        # Not `create_task`: a program's eager task factory would begin the call under the client's lock.
        self._new_task = partial(asyncio.Task, loop=loop)
        self._thread = 0
        self._beginning: asyncio.Task[None] | None = None  # A loop keeps no task alive.
        self._waiting: deque[Received] = deque()
        self._running: dict[Received, asyncio.Task[None]] = {}
        self._start_due = self._flush_due = False

    def run(self, begin: Coroutine[Any, Any, None] | None = None) -> None:
        self._thread = threading.get_ident()
        asyncio.set_event_loop(self._loop)
        if begin is not None:
            self._beginning = self._loop.create_task(begin)
        actor_loop.run_forever(self._loop, lambda: self._worker.retiring)

    def run_on_thread(self, name: str) -> EventLoopGroup:
        threading.Thread(target=self._run_aside, name=f"aliquot-{name}", daemon=True).start()
        return self

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def finish_with(self, coroutine: Coroutine[Any, Any, object]) -> None:
        """Run one more coroutine on the stopped loop."""
        task = self._loop.create_task(coroutine)
        task.add_done_callback(lambda _: self._loop.stop())
        while not task.done():  # The actor can be told more than once to stop.
            self._loop.run_forever()
        task.result()

    def accept(self, arrived: list[Received]) -> None:
        self._waiting += arrived
        if threading.get_ident() == self._thread:
            self._start_calls()
        elif not self._start_due:
            self._start_due = True
            self._loop.call_soon_threadsafe(self._start_calls)

    def _report_unless_exiting(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """An actor that ends leaves tasks unfinished, which is no news."""
        if not self._worker.retiring:
            loop.default_exception_handler(context)

    def _run_aside(self) -> None:
        try:
            self.run()
        except SystemExit as request:
            self._worker.exit_from_thread(request)

    def _start_calls(self) -> None:
        self._start_due = False
        waiting, running, in_context = self._waiting, self._running, self.context.run
        while waiting and len(running) < self._size and self._worker.preemption_deadline is None:
            call = waiting.popleft()
            running[call] = in_context(self._new_task, self._run(call), name=call.target.spec.name)

    async def _run(self, call: Received) -> None:
        worker, client, frame = self._worker, self._worker.client, None
        call.interrupt = self._interrupt
        arguments = call.begin(worker.board)
        current.running_call.set(call)
        try:
            if call.cancelled:
                raise asyncio.CancelledError
            value = worker.load_and_call(call) if arguments is None else call.target.function(*arguments)
            if type(value) is CoroutineType:
                value = await value
            if call.target.streams:
                await self._stream(call, value)
                value = None
            if call.cancelled:  # It caught the CancelledError, or ended before that came.
                raise asyncio.CancelledError
            more_follow = len(self._running) > 1 or bool(self._waiting)
            requests = client.requests
            is_settled = requests.promises == requests.promises_confirmed and not worker.exiting
            if not (is_settled and call.answer_if_plain(worker.board, value, more_follow)):
                del arguments  # The result may need their room in the store.
                frame = worker.result_frame(call, value)
        except BaseException as error:
            if isinstance(error, SystemExit) or (isinstance(error, GeneratorExit) and worker.retiring):
                raise
            frame = worker.failure_frame(call, error)
        finally:
            call.interrupt = None
            del self._running[call]
        more_follow = bool(self._running or self._waiting)
        if frame is not None:
            worker.answer(call, frame, more_follow)
        if not more_follow:
            if self._on_idle is not None:
                self._on_idle()
        elif not self._flush_due:
            self._flush_soon()
        if self._waiting:
            self._start_calls()

    async def _stream(self, call: Received, items: Any) -> None:
        worker, position, resumed = self._worker, 0, asyncio.Event()
        if call.target.spec.stream_ahead != calls.EVERYTHING:
            call.resume = partial(self._loop.call_soon_threadsafe, resumed.set)
        items = items if isinstance(items, AsyncIterable) else _asynchronously(items)
        async with aclosing(items) if hasattr(items, "aclose") else nullcontext():
            async for item in items:
                worker.send_item(call, position, item)
                position += 1
                self._flush_soon()
                while worker.is_ahead(call, position):
                    await resumed.wait()
                    resumed.clear()
                if call.cancelled:
                    raise asyncio.CancelledError

    def _interrupt(self, call: Received) -> None:
        self._loop.call_soon_threadsafe(lambda: call in self._running and self._running[call].cancel())

    def _flush_soon(self) -> None:
        """Replies of one turn of the loop share a write."""
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        self._worker.client.poller.flush()


async def _asynchronously(items: Any) -> Any:
    for item in items:
        yield item
