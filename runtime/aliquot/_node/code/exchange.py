"""Sends a file, or the reason why there is none, from one agent to another."""

import asyncio
import os
import socket
import struct
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import IO

from aliquot._wire.network import Hello
from aliquot.exceptions import RuntimeEnvSetupError

DialHead = Callable[[Hello], Awaitable[socket.socket]]

_SIZE = struct.Struct("<q")  # Negative before the text of a refusal.
_CHUNK = 1 << 20
_STALL_SECONDS = 120.0


async def send(sock: socket.socket, file: IO[bytes] | None) -> None:
    """Many may send one file at once, and its owner may close it meanwhile. None sends an empty one."""
    loop = asyncio.get_running_loop()
    with open(os.devnull if file is None else os.dup(file.fileno()), "rb", buffering=0) as own:
        size = os.fstat(own.fileno()).st_size
        await loop.sock_sendall(sock, _SIZE.pack(size))
        for offset in range(0, size, _CHUNK):
            await loop.sock_sendall(sock, os.pread(own.fileno(), _CHUNK, offset))
            await asyncio.sleep(0)


async def refuse(sock: socket.socket, error: Exception) -> None:
    text = str(error).encode(errors="replace")
    await asyncio.get_running_loop().sock_sendall(sock, _SIZE.pack(-len(text)) + text)


async def receive(sock: socket.socket) -> IO[bytes]:
    """Return a temporary file, or raise the sender's refusal."""
    header = b""
    while len(header) < _SIZE.size:
        header += await _some(sock, _SIZE.size - len(header))
    (size,) = _SIZE.unpack(header)
    with ExitStack() as undo:
        file = undo.enter_context(tempfile.TemporaryFile())
        while left := abs(size) - file.tell():
            file.write(await _some(sock, min(left, _CHUNK)))
        file.seek(0)
        if size < 0:
            raise RuntimeEnvSetupError(file.read().decode())
        undo.pop_all()
    return file


async def fetch(connection: Awaitable[socket.socket]) -> IO[bytes]:
    with await connection as sock:
        return await receive(sock)


async def _some(sock: socket.socket, most: int) -> bytes:
    try:
        data = await asyncio.wait_for(asyncio.get_running_loop().sock_recv(sock, most), _STALL_SECONDS)
    except asyncio.TimeoutError:
        raise ConnectionError(f"Nothing arrived for {_STALL_SECONDS:g} s.") from None
    if not data:
        raise ConnectionError("The other node closed the connection.")
    return data
