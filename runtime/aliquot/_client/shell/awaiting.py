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
from typing import TYPE_CHECKING, Any

from aliquot._core import Hub, ObjectRef
from aliquot._wire.payloads import STORED

if TYPE_CHECKING:
    from aliquot._client.client import Client

# Waking a sleeping core costs more than a short call. So a loop whose last wait was this short
# keeps turning, for at most as long, before it sleeps.
SPIN_SECONDS = 100e-6


class LoopReader:
    """Has one event loop watch the sockets, for as long as anything on it has a use for that."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._watching = self._spinning = self._waits_are_short = False
        self._expecting_since = 0.0
        self.users = 0

    def add_user(self, loop: asyncio.AbstractEventLoop) -> None:
        self.users += 1
        if not self._watching:
            self._watching = True
            loop.add_reader(self._hub.fd, self._on_readable)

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
        if self.users and not self._hub.closed:
            self._waits_are_short = time.monotonic() - self._expecting_since < 2 * SPIN_SECONDS
            self._expecting_since = 0.0
            self._hub.poll()
        else:
            self._watching = False
            asyncio.get_running_loop().remove_reader(self._hub.fd)


class Awaiting:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._readers: weakref.WeakKeyDictionary[Any, LoopReader] = weakref.WeakKeyDictionary()
        self._finished: queue.SimpleQueue[tuple[ObjectRef[Any], Future[Any]] | None] | None = None

    def read_on(self, loop: asyncio.AbstractEventLoop) -> LoopReader:
        reader = self._readers.get(loop)
        if reader is None:
            reader = self._readers[loop] = LoopReader(self._client.hub)
        reader.add_user(loop)
        return reader

    def value_of(self, ref: ObjectRef[Any]) -> Generator[Any, None, Any]:
        if not ref._done:
            yield from self.until_done(ref)
        payload, objects = ref._payload, self._client.objects
        if type(payload) is not tuple:
            return payload
        if payload[0] != STORED:
            return objects.load(ref)
        pinned = objects.blobs.pin(payload[1])  # It may have to come from disk, or from another node.
        yield from self.until_done(pinned)
        return objects.blobs.read(pinned)

    def until_done(self, ref: ObjectRef[Any]) -> Generator[Any, None, None]:
        client, loop, thread = self._client, asyncio.get_running_loop(), threading.get_ident()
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
        client.hub.flush()
        try:
            yield from done
        finally:
            reader.users -= 1
            ref._unlisten(wake)

    def future(self, ref: ObjectRef[Any]) -> Future[Any]:
        future: Future[Any] = Future()
        if self._client.hub.closed:
            ref._resolve(self._client.failure)
        if ref._done:
            self._complete(ref, future)
            return future
        with self._client.guard:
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
        with self._client.guard:
            if self._client.hub.closed:  # In a forked child, nothing else would end it.
                ref._resolve(self._client.failure)
            elif ref._unfetched:
                self._client.objects.fetch([ref])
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
                value = self._client.objects.load(ref)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(value)


def _finish(done: asyncio.Future[None]) -> None:
    if not done.done():
        done.set_result(None)
