"""Copies blobs from one node's arena straight into another's.

A request is the blob's id. The reply is its size and its bytes, or minus the size of a refusal and its text.
A thread at each end moves the bytes of a large blob, and a node can pass them on while they still arrive.
"""

from __future__ import annotations

import asyncio
import contextlib
import select
import socket
import struct
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from aliquot._node.store.object_store import ObjectStore
from aliquot._wire.security import read_exactly
from aliquot.exceptions import ObjectLostError, RayError

STALL_DEADLINE = 30.0  # Seconds with no byte moving.
_CHUNK = 1 << 20  # A blob up to this size is not worth a thread.
_STREAMS_PER_PEER = 4
_REQUEST = struct.Struct("<Q")
_REPLY = struct.Struct("<q")


class _Inflow:
    """A blob's bytes, of which the first `count` have arrived."""

    def __init__(self, view: memoryview, count: int = 0) -> None:
        self.view, self.count = view, count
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

    def after(self, start: int) -> memoryview:
        """Block until there is more. Once the copy has failed, its memory may be another blob's."""
        with self._change:
            self._change.wait_for(lambda: self.count > start or self._has_ended)
            if self._has_ended and self.count < len(self.view):
                raise ConnectionAbortedError("its own copy failed")
            return self.view[start : self.count]


class Transfers:
    """One node's copies, both ways. It keeps a few connections to each node that it has fetched from."""

    def __init__(self, store: ObjectStore, connect: Callable[[str], Awaitable[socket.socket]]) -> None:
        self._store, self._connect = store, connect
        self.bytes_sent = 0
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
        if inflow is not None and inflow.count < len(inflow.view) and blob in self._expected:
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
        await self._send_bytes(sock, _Inflow(store.view(offset, size), size))

    async def _send_bytes(self, sock: socket.socket, inflow: _Inflow) -> None:
        loop, size = asyncio.get_running_loop(), len(inflow.view)
        await loop.sock_sendall(sock, _REPLY.pack(size))
        if size == inflow.count <= _CHUNK:
            await asyncio.wait_for(loop.sock_sendall(sock, inflow.view), STALL_DEADLINE)
        else:
            await _in_thread(sock, partial(_send_all, sock, inflow))
        self.bytes_sent += size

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
            await self._receive(sock, blob, self._store.view(offset, size))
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

    async def _receive(self, sock: socket.socket, blob: int, view: memoryview) -> None:
        if len(view) <= _CHUNK:
            return await receive_into(sock, view, STALL_DEADLINE)
        inflow, begun = _Inflow(view), self._expected.get(blob)
        if begun is not None:
            begun.set_result(inflow)
        try:
            await _in_thread(sock, partial(_receive_all, sock, inflow))
        finally:
            inflow.end()
            if begun is not None:
                self._expected[blob] = asyncio.get_running_loop().create_future()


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
    while done < len(inflow.view):
        try:
            done += sock.send(inflow.after(done))
        except BlockingIOError:
            _wait_for(sock, select.POLLOUT)


def _receive_all(sock: socket.socket, inflow: _Inflow) -> None:
    while inflow.count < len(inflow.view):
        try:
            count = sock.recv_into(inflow.view[inflow.count : inflow.count + _CHUNK])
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
