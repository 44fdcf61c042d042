"""Copies blobs from one node's arena straight into another's.

A request is the blob's id. The reply is its size and its bytes, or minus the size of a refusal and its text.
A thread at each end moves the bytes of a large blob, whose receiver ends with a receipt. A node can pass
such a blob on while it still arrives.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import socket
import struct
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import cast

from aliquot._core import Region
from aliquot._node.store.object_store import ObjectStore
from aliquot._store.layout import ON_DISK
from aliquot._wire.security import read_exactly
from aliquot.exceptions import ObjectLostError, RayError

STALL_DEADLINE = 30.0  # Seconds with no byte moving.
_CHUNK = 1 << 20  # A blob up to this size is not worth a thread.
_STEP = 2 << 20
_STREAMS_PER_PEER = 4
_RECEIPT = b"!"
_REQUEST = struct.Struct("<Q")
_REPLY = struct.Struct("<q")


class _Inflow:
    """A blob's place in a file. The first `count` of its bytes are there."""

    def __init__(self, fd: int, start: int, size: int) -> None:
        self.fd, self.start, self.size, self.count = fd, start, size, 0
        self._has_ended = False
        self._change = threading.Condition()

    def add(self, count: int) -> None:
        with self._change:
            self.count += count
            self._change.notify_all()

    def end(self) -> None:
        with self._change:
            self._has_ended = True
            self._change.notify_all()

    def beyond(self, count: int) -> int:
        """Block until there are more bytes than that. If the copy fails, nobody gets the last of them."""
        with self._change:
            self._change.wait_for(lambda: self.count > count or self._has_ended)
            if self._has_ended and self.count < self.size:
                raise ConnectionAbortedError("its own copy failed")
            return self.count


class Transfers:
    """One node's copies, both ways. It keeps a few connections to each node that it has fetched from."""

    def __init__(self, store: ObjectStore, connect: Callable[[str], Awaitable[socket.socket]]) -> None:
        self._store, self._connect = store, connect
        self._idle: defaultdict[str, list[socket.socket]] = defaultdict(list)
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_STREAMS_PER_PEER))
        self._expected: dict[int, asyncio.Future[_Inflow | None]] = {}

    @contextlib.contextmanager
    def expecting(self, blob: int) -> Iterator[None]:
        """Meanwhile, a peer that asks for the blob waits for this node's own copy to begin."""
        self._expected[blob] = asyncio.get_running_loop().create_future()
        try:
            yield
        finally:
            if not (begun := self._expected.pop(blob)).done():
                begun.set_result(None)

    async def fetch(self, blob: int, address: str, is_complete: bool = True) -> None:
        """Allocate, fill and seal `blob`, or raise and leave no trace of it.

        Raises OSError if the node could not be reached or fell silent, and ObjectLostError if it refused.
        """
        writer = object()
        try:
            # A copy that waits for another node's must not keep a turn, or two nodes could block each other.
            async with self._turns[address] if is_complete else contextlib.nullcontext():
                await self._fetch(blob, address, writer)
        except OSError:
            self.forget(address)
            raise
        finally:
            self._store.forget_client(writer)

    def forget(self, address: str) -> None:
        for sock in self._idle.pop(address, ()):
            sock.close()

    async def serve(self, sock: socket.socket) -> None:
        """Answer one peer's requests until it leaves."""
        reader = object()
        try:
            while True:
                (blob,) = _REQUEST.unpack(await read_exactly(sock, _REQUEST.size))
                await self._send(sock, blob, reader)
                self._store.forget_client(reader)
        except (OSError, asyncio.TimeoutError):
            pass
        finally:
            self._store.forget_client(reader)
            sock.close()

    async def _send(self, sock: socket.socket, blob: int, reader: object) -> None:
        loop, store = asyncio.get_running_loop(), self._store
        inflow = await asyncio.shield(self._expected[blob]) if blob in self._expected else None
        if inflow is not None and inflow.count < inflow.size and blob in self._expected:
            # The pin counts from now, so the blob stays in its place once it is sealed.
            pinning = asyncio.create_task(store.pin(blob, reader))
            pinning.add_done_callback(lambda _: pinning.cancelled() or pinning.exception())
            try:
                return await self._send_bytes(sock, inflow)
            finally:
                pinning.cancel()
        try:
            if not store.holds(blob):
                raise ObjectLostError("it is no longer there")
            offset, size = await store.pin(blob, reader)
        except RayError as error:
            text = str(error).encode(errors="replace")
            await loop.sock_sendall(sock, _REPLY.pack(-len(text)) + text)
            return
        if size <= _CHUNK:
            reply = _REPLY.pack(size) + store.view(offset, size)
            return await asyncio.wait_for(loop.sock_sendall(sock, reply), STALL_DEADLINE)
        inflow = self._inflow_at(offset, size)
        inflow.add(size)
        await self._send_bytes(sock, inflow)

    async def _send_bytes(self, sock: socket.socket, inflow: _Inflow) -> None:
        await asyncio.get_running_loop().sock_sendall(sock, _REPLY.pack(inflow.size))
        await _in_thread(sock, partial(_send_all, sock, inflow))
        await read_exactly(sock, len(_RECEIPT))  # Until then, the kernel may still read the blob's pages.

    def _inflow_at(self, place: int, size: int) -> _Inflow:
        if place >= ON_DISK:
            return _Inflow(self._store.spill_fd, place - ON_DISK, size)
        return _Inflow(self._store.fd, place, size)

    async def _fetch(self, blob: int, address: str, writer: object) -> None:
        if idle := self._idle[address]:
            try:
                return await self._copy(idle.pop(), blob, address, writer)
            except ConnectionError:  # It may have been dropped while idle, which says nothing about the node.
                self._store.forget_client(writer)
                self.forget(address)
        await self._copy(await self._connect(address), blob, address, writer)

    async def _copy(self, sock: socket.socket, blob: int, address: str, writer: object) -> None:
        try:
            await asyncio.get_running_loop().sock_sendall(sock, _REQUEST.pack(blob))
            # No deadline yet: the peer may be reading a huge blob back from its disk.
            (size,) = _REPLY.unpack(await read_exactly(sock, _REPLY.size))
            if size < 0:
                reason = (await read_exactly(sock, -size)).decode()
                raise ObjectLostError(f"The object could not be fetched from {address}: {reason}")
            offset = await self._store.allocate(blob, size, writer)
            await self._receive(sock, blob, offset, size)
        except BaseException as error:
            sock.close()
            if isinstance(error, asyncio.TimeoutError):  # Before Python 3.11, that is no OSError.
                raise _stalled() from None
            raise
        self._store.seal(blob)
        if len(self._idle[address]) < _STREAMS_PER_PEER:
            self._idle[address].append(sock)
        else:
            sock.close()

    async def _receive(self, sock: socket.socket, blob: int, place: int, size: int) -> None:
        view = self._store.view(place, size)
        if size <= _CHUNK:
            return await receive_into(sock, view, STALL_DEADLINE)
        inflow, begun = self._inflow_at(place, size), self._expected.get(blob)
        if begun is not None:
            begun.set_result(inflow)
        try:
            await _in_thread(sock, partial(_receive_all, sock, view, inflow))
        finally:
            inflow.end()
            if begun is not None:
                self._expected[blob] = asyncio.get_running_loop().create_future()
        with contextlib.suppress(OSError):  # The blob is whole, whatever has become of its sender.
            sock.send(_RECEIPT)


async def receive_into(sock: socket.socket, view: memoryview, patience: float) -> None:
    loop, done = asyncio.get_running_loop(), 0
    while done < len(view):
        count = await asyncio.wait_for(loop.sock_recv_into(sock, view[done : done + _CHUNK]), patience)
        if not count:
            raise ConnectionResetError("the other end closed the connection")
        done += count
        await asyncio.sleep(0)


async def _in_thread(sock: socket.socket, work: Callable[[], None]) -> None:
    """Even if cancelled, return only once the thread has let go of the socket and the memory."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[OSError | None] = loop.create_future()

    def run() -> None:
        failure = None
        try:
            work()
        except OSError as error:
            failure = error
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ended.set_result, failure)

    try:  # Not from a pool, where copies that wait for each other could take every thread.
        threading.Thread(target=run, name="aliquot-transfer", daemon=True).start()
    except RuntimeError as error:
        raise OSError(f"{error}. Raise `ulimit -u`") from None
    try:
        failure = await asyncio.shield(ended)
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        await asyncio.wait([ended])
        raise
    if failure is not None:
        raise failure


def _send_all(sock: socket.socket, inflow: _Inflow) -> None:
    done = 0
    while done < inflow.size:
        try:
            done += os.sendfile(sock.fileno(), inflow.fd, inflow.start + done, inflow.beyond(done) - done)
        except BlockingIOError:
            _wait_for(sock, select.POLLOUT)


def _receive_all(sock: socket.socket, view: memoryview, inflow: _Inflow) -> None:
    for start in range(0, inflow.size, _STEP):
        end = min(start + _STEP, inflow.size)
        cast(Region, view.obj).populate(start, end - start)  # A fault for each page would cost far more.
        while inflow.count < end:
            try:
                count = sock.recv_into(view[inflow.count : end])
            except BlockingIOError:
                _wait_for(sock, select.POLLIN)
                continue
            if not count:
                raise ConnectionResetError("the other end closed the connection")
            inflow.add(count)


def _wait_for(sock: socket.socket, event: int) -> None:
    poller = select.poll()
    poller.register(sock, event)
    if not poller.poll(STALL_DEADLINE * 1000):
        raise _stalled()


def _stalled() -> OSError:
    return TimeoutError(f"nothing of the object moved for {STALL_DEADLINE:g} s")
