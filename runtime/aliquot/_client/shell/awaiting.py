"""References as awaitables and as futures.

An event loop that awaits a reference also reads the sockets, so a reply reaches it with no thread between.
"""

from __future__ import annotations

import asyncio
import threading
import time
import types
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any

from aliquot._client.shell import remote_values
from aliquot._client.shell.side_thread import SideThread
from aliquot._client.shell.values import Values
from aliquot._client.shell.waiting import Host, Waiting
from aliquot._client.state.references import Ref, References
from aliquot._client.state.requests import Requests
from aliquot._core import ObjectRef, Poller, listen_if_expected
from aliquot._wire.payloads import STORED

# Waking a sleeping core costs more than a short call. So a loop whose last wait was this short
# keeps turning, for at most as long, before it sleeps.
SPIN_SECONDS = 100e-6
_SPIN_PER_TURN = 25e-6  # While the loop awaits one reference alone. Its other work is this much later.


class LoopReader:
    """Has one event loop watch the sockets, for as long as anything on it has a use for that."""

    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._watching = self._spinning = self._waits_are_short = False
        self._expecting_since = 0.0
        self.users = 0

    def add_user(self, loop: asyncio.AbstractEventLoop) -> None:
        self.users += 1
        if not self._watching:
            self._watching = True
            loop.add_reader(self._poller.fd, self._on_readable)

    def expect_message(self, loop: asyncio.AbstractEventLoop) -> None:
        self._expecting_since = time.monotonic()
        if self._waits_are_short and not self._spinning:
            self._spinning = True
            loop.call_soon(self._spin, loop)

    def _spin(self, loop: asyncio.AbstractEventLoop) -> None:
        self._spinning = False
        if time.monotonic() - self._expecting_since >= SPIN_SECONDS:
            return
        if self._poller.spin(_SPIN_PER_TURN if self.users == 1 else 0):
            self._on_readable()
        else:
            self._spinning = True
            loop.call_soon(self._spin, loop)

    def _on_readable(self) -> None:
        if self.users and not self._poller.closed:
            if self._expecting_since:
                self._waits_are_short = time.monotonic() - self._expecting_since < 2 * SPIN_SECONDS
                self._expecting_since = 0.0
            self._poller.poll()
        else:
            self._watching = False
            asyncio.get_running_loop().remove_reader(self._poller.fd)


class _Future(Future[Any]):
    """Whoever is about to block on it calls `prepare` first, which returns the time that is left."""

    prepare: Callable[[Future[Any], float | None], float | None]

    def result(self, timeout: float | None = None) -> Any:
        return super().result(timeout if self.done() else self.prepare(self, timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(timeout if self.done() else self.prepare(self, timeout))


class _Loan:
    """Lends a task's CPUs from when its event loop has waited for a moment, until `end`."""

    def __init__(self, host: Host, loop: asyncio.AbstractEventLoop) -> None:
        self._host, self._has_begun = host, False
        self._timer = loop.call_later(host.quiet_wait, self._begin)

    def end(self) -> None:
        self._timer.cancel()
        if self._has_begun:
            self._host.count_blocked(-1)

    def _begin(self) -> None:
        self._has_begun = True
        self._host.count_blocked(+1)


class Awaiting:
    def __init__(
        self, poller: Poller, requests: Requests, references: References, waiting: Waiting, values: Values
    ) -> None:
        self._poller, self._requests, self._references = poller, requests, references
        self._waiting, self._values = waiting, values
        self._readers: weakref.WeakKeyDictionary[Any, LoopReader] = weakref.WeakKeyDictionary()
        self._watches: dict[tuple[Ref, Callable[[Ref], object]], asyncio.Task[Ref]] = {}
        self._callbacks = SideThread("aliquot-futures")  # Loading and the program's callbacks may block.

    def read_on(self, loop: asyncio.AbstractEventLoop) -> LoopReader:
        reader = self._readers.get(loop)
        if reader is None:
            reader = self._readers[loop] = LoopReader(self._poller)
        reader.add_user(loop)
        return reader

    def value_of(self, ref: ObjectRef[Any]) -> Generator[Any, None, Any]:
        if not ref._done:
            yield from self.until_done(ref)
        payload, values = ref._payload, self._values
        if type(payload) is not tuple:
            return payload
        if payload[0] != STORED or values.blobs.is_at_hand(payload[1][0]):
            return values.load(ref)
        if payload[1][1] != values.blobs.node:
            yield from self.until_done(remote_values.arrival(values.blobs, ref))
            return values.load(ref)
        pinned = values.blobs.pin(payload[1][0])  # It may have to come from disk.
        yield from self.until_done(pinned)
        return values.blobs.read(pinned)

    @types.coroutine
    def until_done(self, ref: ObjectRef[Any]) -> Generator[Any, None, None]:
        loop, thread = asyncio.get_running_loop(), threading.get_ident()
        done = loop.create_future()

        def wake(_: object) -> None:
            try:
                if threading.get_ident() == thread:
                    _finish(done)
                else:
                    loop.call_soon_threadsafe(_finish, done)
            except RuntimeError:  # The loop has closed, and this may be all that keeps its task.
                self._poller.lock.keep(done)

        if not (listen_if_expected(self._poller, ref, wake) or self._listen(ref, wake)):
            return
        reader = self.read_on(loop)
        reader.expect_message(loop)
        self._poller.flush()
        host = self._waiting.host
        loan = _Loan(host, loop) if host is not None and host.actor is None else None
        try:
            yield from done
        finally:
            if loan is not None:
                loan.end()
            reader.users -= 1
            ref._unlisten(wake)

    def future(self, ref: Ref) -> Future[Any]:
        future = _Future()
        future.prepare = partial(self._before_result, weakref.ref(ref))
        if ref._done or not self._listen(
            ref, lambda done: self._callbacks.submit(partial(self._complete, done, future))
        ):
            self._complete(ref, future)
        return future

    def asyncio_future(self, ref: Ref) -> asyncio.Future[Any]:
        return asyncio.ensure_future(ref)

    def on_completed(self, ref: Ref, callback: Callable[[Any], object]) -> None:
        """The callback gets the value, or the error."""
        self.future(ref).add_done_callback(lambda done: callback(done.exception() or done.result()))

    def on_ready(self, ref: Ref, callback: Callable[[None], object]) -> Callable[[], None]:
        """As `on_completed`, but nothing is loaded. Returns a function that withdraws the callback."""

        def listener(_: Ref) -> None:
            self._callbacks.submit(partial(callback, None))

        def withdraw() -> None:
            with self._poller.lock:
                ref._unlisten(listener)

        if not self._listen(ref, listener):
            callback(None)
        return withdraw

    async def arrival(self, ref: Ref) -> Ref:
        await self.until_done(ref)
        return ref

    def add_done_callback(self, ref: Ref, callback: Callable[[Ref], object], context: Context | None) -> None:
        def on_done(watch: asyncio.Task[Ref]) -> None:
            if self._watches.get((ref, callback)) is watch:
                del self._watches[ref, callback]
                if not watch.cancelled():
                    callback(ref)

        if (ref, callback) not in self._watches:
            watch = self._watches[ref, callback] = asyncio.create_task(self.arrival(ref))
            watch.add_done_callback(on_done, context=context)

    def remove_done_callback(self, ref: Ref, callback: Callable[[Ref], object]) -> int:
        watch = self._watches.pop((ref, callback), None)
        if watch is not None:
            watch.cancel()
        return int(watch is not None)

    def result(self, ref: Ref) -> Any:
        if not ref._done:
            raise asyncio.InvalidStateError(f"{ref} is not ready. Await it, or pass it to get().")
        return self._values.load(ref)

    def exception(self, ref: Ref) -> BaseException | None:
        try:
            if ref._failed or not ref._done:
                self.result(ref)
        except Exception as error:
            if not ref._done:
                raise
            return error
        return None

    def close(self) -> None:
        self._callbacks.close(0)

    def _listen(self, ref: ObjectRef[Any], listener: Any) -> bool:
        with self._poller.lock:
            if self._poller.closed:  # In a forked child, nothing else would end it.
                ref._resolve(self._requests.failure)
            elif ref._unfetched:
                self._references.fetch([ref])
            if not ref._done:
                ref._listen(listener)
            return not ref._done

    def _before_result(
        self, watched: weakref.ref[Ref], future: Future[Any], timeout: float | None
    ) -> float | None:
        """A task lends its CPUs as it would in `get`, and a callback must not wait for its own thread."""
        ref, in_callback, began = watched(), self._callbacks.is_current(), time.monotonic()
        if ref is None or not (in_callback or self._waiting.host):
            return timeout
        if self._waiting.block([ref], 1, -1 if timeout is None else max(timeout, 0), False) and in_callback:
            self._complete(ref, future)
        return None if timeout is None else began + timeout - time.monotonic()

    def _complete(self, ref: ObjectRef[Any], future: Future[Any]) -> None:
        is_completed = future.done() and not future.cancelled()
        if not is_completed and future.set_running_or_notify_cancel():
            try:
                value = self._values.load(ref)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(value)


def _finish(done: asyncio.Future[None]) -> None:
    if not done.done():
        done.set_result(None)
