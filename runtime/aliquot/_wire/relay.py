"""Puts TLS behind a plain socket, because a TLS session cannot be passed to another process."""

from __future__ import annotations

import asyncio
import socket
from typing import Any

from aliquot._wire.security import Tls


class _End(asyncio.Protocol):
    """Writes what it reads to the other end, no faster than that drains."""

    other: _End

    def __init__(self) -> None:
        self.transport: Any = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if not self.other.transport.is_closing():
            self.other.transport.write(data)

    def pause_writing(self) -> None:
        if not self.other.transport.is_closing():
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if not self.other.transport.is_closing():
            self.other.transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.other.transport is not None:
            self.other.transport.close()


async def encrypt(tcp: socket.socket, tls: Tls, *, listening: bool) -> socket.socket:
    """Take over `tcp`, and return a socket whose bytes this loop carries over it in TLS."""
    loop = asyncio.get_running_loop()
    plain, secure = _End(), _End()
    plain.other, secure.other = secure, plain
    ours, theirs = socket.socketpair()
    try:
        await loop.create_unix_connection(lambda: plain, sock=ours)
        if listening:
            await loop.connect_accepted_socket(lambda: secure, tcp, ssl=tls.listening)
        else:
            await loop.create_connection(lambda: secure, sock=tcp, ssl=tls.dialing, server_hostname="")
    except BaseException:
        theirs.close()
        raise
    theirs.setblocking(False)
    return theirs
