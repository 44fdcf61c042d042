"""References as awaitables and as futures.

An event loop that awaits a reference also reads the sockets, so a reply reaches it with no thread between.
"""

from __future__ import annotations

import asyncio
import os
import queue
import threading
import time
import weakref
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

from aliquot._client.shell.values import Values
from aliquot._client.state.references import References
from aliquot._client.state.requests import Requests
from aliquot._core import ObjectRef, Poller
from aliquot._wire.payloads import STORED

# Waking a sleeping core costs more than a short call. So a loop whose last wait was this short
# keeps turning, for at most as long, before it sleeps.
SPIN_SECONDS = 100e-6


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
        self._spinning = time.monotonic() - self._expecting_since < SPIN_SECONDS
        if self._spinning:
            os.sched_yield()  # The peer may be waiting for this very core.
            loop.call_soon(self._spin, loop)

    def _on_readable(self) -> None:
        if self.users and not self._poller.closed:
            self._waits_are_short = time.monotonic() - self._expecting_since < 2 * SPIN_SECONDS
            self._expecting_since = 0.0
            self._poller.poll()
        else:
            self._watching = False
            asyncio.get_running_loop().remove_reader(self._poller.fd)


class Awaiting:
    def __init__(self, poller: Poller, requests: Requests, references: References, values: Values) -> None:
        self._poller, self._requests, self._references, self._values = poller, requests, references, values
        self._readers: weakref.WeakKeyDictionary[Any, LoopReader] = weakref.WeakKeyDictionary()
        self._finished: queue.SimpleQueue[tuple[ObjectRef[Any], Future[Any]] | None] | None = None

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
        if payload[0] != STORED:
            return values.load(ref)
        pinned = values.blobs.pin(payload[1][0])  # It may have to come from disk, or from another node.
        yield from self.until_done(pinned)
        return values.blobs.read(pinned)

    def until_done(self, ref: ObjectRef[Any]) -> Generator[Any, None, None]:
        loop, thread = asyncio.get_running_loop(), threading.get_ident()
        done = loop.create_future()

        def wake(_: object) -> None:
            try:
                if threading.get_ident() == thread:
                    _finish(done)
                else:
                    loop.call_soon_threadsafe(_finish, done)
            except RuntimeError:  # The loop has closed.
                return

        if not self._listen(ref, wake):
            return
        reader = self.read_on(loop)
        reader.expect_message(loop)
        self._poller.flush()
        try:
            yield from done
        finally:
            reader.users -= 1
            ref._unlisten(wake)

    def future(self, ref: ObjectRef[Any]) -> Future[Any]:
        future: Future[Any] = Future()
        if self._poller.closed:
            ref._resolve(self._requests.failure)
        if ref._done:
            self._complete(ref, future)
            return future
        with self._poller.lock:
            if self._finished is None:
                self._finished = queue.SimpleQueue()
                threading.Thread(target=self._complete_futures, name="aliquot-futures", daemon=True).start()
            finished = self._finished
        if not self._listen(ref, lambda done: finished.put((done, future))):
            self._complete(ref, future)
        return future

    def close(self) -> None:
        if self._finished is not None:
            self._finished.put(None)

    def _listen(self, ref: ObjectRef[Any], listener: Any) -> bool:
        with self._poller.lock:
            if self._poller.closed:  # In a forked child, nothing else would end it.
                ref._resolve(self._requests.failure)
            elif ref._unfetched:
                self._references.fetch([ref])
            if not ref._done:
                ref._listen(listener)
            return not ref._done

    def _complete_futures(self) -> None:
        """A thread of its own, because loading and the program's callbacks may block."""
        assert self._finished is not None
        while (item := self._finished.get()) is not None:
            self._complete(*item)
            del item

    def _complete(self, ref: ObjectRef[Any], future: Future[Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                value = self._values.load(ref)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(value)


def _finish(done: asyncio.Future[None]) -> None:
    if not done.done():
        done.set_result(None)
