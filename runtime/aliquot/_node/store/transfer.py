"""Copies blobs from one node's arena straight into another's.

A request is the blob's id. The reply is its size and its bytes, or minus the size of a refusal and its text.
"""

from __future__ import annotations

import asyncio
import socket
import struct
from collections import defaultdict
from collections.abc import Awaitable, Callable

from aliquot._node.store.object_store import ObjectStore
from aliquot._wire.security import read_exactly
from aliquot.exceptions import ObjectFetchTimedOutError, ObjectLostError, RayError

STALL_DEADLINE = 30.0  # Seconds with no byte moving.
_CHUNK = 1 << 20  # The loop gets a turn after each.
_STREAMS_PER_PEER = 4
_REQUEST = struct.Struct("<Q")
_REPLY = struct.Struct("<q")


async def serve_blobs(sock: socket.socket, store: ObjectStore) -> None:
    """Answer one peer's requests until it leaves."""
    reader = object()
    try:
        while True:
            (blob,) = _REQUEST.unpack(await read_exactly(sock, _REQUEST.size))
            await _send_blob(sock, store, blob, reader)
    except (OSError, asyncio.TimeoutError):
        pass
    finally:
        store.forget_client(reader)
        sock.close()


async def _send_blob(sock: socket.socket, store: ObjectStore, blob: int, reader: object) -> None:
    loop = asyncio.get_running_loop()
    try:
        if not store.holds(blob):
            raise ObjectLostError("it is no longer there")
        offset, size = await store.pin(blob, reader)
    except RayError as error:
        text = str(error).encode(errors="replace")
        await loop.sock_sendall(sock, _REPLY.pack(-len(text)) + text)
        return
    await loop.sock_sendall(sock, _REPLY.pack(size))
    view = store.view(offset, size)
    for start in range(0, size, _CHUNK):
        await asyncio.wait_for(loop.sock_sendall(sock, view[start : start + _CHUNK]), STALL_DEADLINE)
        await asyncio.sleep(0)
    store.unpin(blob, reader)


class BlobFetcher:
    """Fetches from other nodes over a few connections to each, which it keeps."""

    def __init__(self, store: ObjectStore, connect: Callable[[str], Awaitable[socket.socket]]) -> None:
        self._store = store
        self._connect = connect
        self._idle: defaultdict[str, list[socket.socket]] = defaultdict(list)
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_STREAMS_PER_PEER))

    async def fetch(self, blob: int, address: str) -> None:
        """Allocate, fill and seal `blob`, or raise and leave no trace of it."""
        writer = object()
        try:
            async with self._turns[address]:
                await self._fetch(blob, address, writer)
        except asyncio.TimeoutError:
            raise ObjectFetchTimedOutError(
                f"The node at {address} sent nothing of the object for {STALL_DEADLINE:g} s."
            ) from None
        except OSError as error:
            self.forget(address)
            raise ObjectLostError(f"The object could not be fetched from {address}: {error}") from None
        finally:
            self._store.forget_client(writer)

    def forget(self, address: str) -> None:
        for sock in self._idle.pop(address, ()):
            sock.close()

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
            await receive_into(sock, self._store.view(offset, size), STALL_DEADLINE)
        except BaseException:
            sock.close()
            raise
        self._store.seal(blob)
        self._idle[address].append(sock)


async def receive_into(sock: socket.socket, view: memoryview, patience: float) -> None:
    loop, done = asyncio.get_running_loop(), 0
    while done < len(view):
        count = await asyncio.wait_for(loop.sock_recv_into(sock, view[done : done + _CHUNK]), patience)
        if not count:
            raise ConnectionResetError("the other end closed the connection")
        done += count
        await asyncio.sleep(0)
