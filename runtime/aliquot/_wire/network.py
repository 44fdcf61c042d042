"""TCP between agents. Every socket that leaves this module has proved the token, at both ends."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import socket
import ssl
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any

import msgpack
import uvloop

from aliquot._version import __version__
from aliquot._wire import relay
from aliquot._wire.addresses import join_address, split_address
from aliquot._wire.security import Security, Tls, challenge, read_exactly, respond
from aliquot.exceptions import AuthenticationError

HANDSHAKE_DEADLINE = 10.0
_MAX_UNPROVED = 256  # Connections at once. The oldest makes way, so idle strangers cannot lock agents out.
_MAX_HELLO = 1 << 20
_LENGTH = struct.Struct("<I")

Hello = dict[str, Any]


class VersionMismatchError(ConnectionError):
    pass


def software() -> str:
    """Pickled code runs only on the Python that made it, so that is part of the version."""
    return f"aliquot {__version__} on Python {sys.version_info.major}.{sys.version_info.minor}"


async def dial(
    address: str, security: Security, hello: Hello, connect_seconds: float | None = None
) -> socket.socket:
    """Connect to the agent at `address`. Every failure is a ConnectionError that says what to do."""
    try:
        return await asyncio.wait_for(_dial(address, security, hello, connect_seconds), HANDSHAKE_DEADLINE)
    except (AuthenticationError, VersionMismatchError):
        raise
    except asyncio.TimeoutError:
        reason = f"no answer in {HANDSHAKE_DEADLINE:g} s"
    except ssl.SSLError as error:
        raise AuthenticationError(
            f"TLS with {address} failed: {error}. ALIQUOT_TLS_CA must have signed every node's certificate."
        ) from None
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or str(error)
    raise ConnectionError(
        f"Could not connect to {address}: {reason}. Check that aliquot runs there, and that its --host is "
        "an address that this machine can reach."
    )


async def _dial(
    address: str, security: Security, hello: Hello, connect_seconds: float | None
) -> socket.socket:
    sock = await _connect(*split_address(address), connect_seconds)
    try:
        await respond(sock, security, address)
        if security.tls:
            sock = await relay.encrypt(_handed_over(sock), security.tls, listening=False)
        await send_value(sock, [software(), hello])
        try:
            theirs = await receive_value(sock)
        except ConnectionError:
            if security.tls:  # In TLS 1.3 a dialer learns only now that its certificate was refused.
                raise ssl.SSLError("it closed the connection") from None
            raise
        if theirs != software():
            raise VersionMismatchError(
                f"{address} runs {theirs}, but this machine runs {software()}. Install the same on both."
            )
    except BaseException:
        sock.close()
        raise
    return sock


async def _connect(host: str, port: int, seconds: float | None) -> socket.socket:
    loop = asyncio.get_running_loop()
    failure = OSError(f"{host} has no address")
    for family, kind, protocol, _, target in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        with contextlib.ExitStack() as on_failure:
            try:
                sock = on_failure.enter_context(socket.socket(family, kind, protocol))
                _tune(sock)
                await asyncio.wait_for(loop.sock_connect(sock, target), seconds)
            except asyncio.TimeoutError:
                failure = OSError(errno.ETIMEDOUT, "timed out")
                continue
            except OSError as error:
                failure = error
                continue
            on_failure.pop_all()
            return sock
    raise failure


class Listener:
    """Hands `on_peer` each connection that has proved the token, with its hello. Port 0 picks a free one."""

    def __init__(
        self, host: str, port: int, security: Security, on_peer: Callable[[socket.socket, Hello], None]
    ) -> None:
        self._security = security
        self._on_peer = on_peer
        family, *_, target = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        self._socket = socket.create_server(target[:2], family=family, backlog=socket.SOMAXCONN)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self.address = join_address(host, self.port)
        self._unproved: dict[asyncio.Task[None], socket.socket] = {}
        self._loop = asyncio.get_running_loop()
        self._tls_loop: asyncio.AbstractEventLoop | None = None
        self._listen()

    def carry_tls_in_a_thread(self) -> None:
        """Bytes then pass through the connections that it accepts even while this loop is busy."""
        if self._security.tls:
            self._tls_loop = uvloop.new_event_loop()
            threading.Thread(target=self._tls_loop.run_forever, name="aliquot-tls", daemon=True).start()

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
        for task in self._unproved:
            task.cancel()

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # Out of descriptors. The backlog keeps the caller meanwhile.
            self._loop.remove_reader(self._socket.fileno())
            self._loop.call_later(0.1, self._listen)
            return
        if len(self._unproved) >= _MAX_UNPROVED:
            next(iter(self._unproved)).cancel()
        task = self._loop.create_task(self._admit(sock))
        self._unproved[task] = sock
        deadline = self._loop.call_later(HANDSHAKE_DEADLINE, task.cancel)
        task.add_done_callback(lambda _: self._forget(task, deadline))

    def _forget(self, task: asyncio.Task[None], deadline: asyncio.TimerHandle) -> None:
        deadline.cancel()
        self._unproved.pop(task).close()

    async def _admit(self, sock: socket.socket) -> None:
        with contextlib.ExitStack() as on_failure:
            try:
                _tune(sock)
                await challenge(sock, self._security)
                sock = _handed_over(sock)
                if self._security.tls:
                    sock = await self._encrypt(sock, self._security.tls)
                on_failure.enter_context(sock)
                theirs, hello = await receive_value(sock)
                await send_value(sock, software())
            except (OSError, ValueError, TypeError):
                return  # The dialer reports it. A log here would be a stranger's to fill.
            if theirs == software():
                self._on_peer(sock, hello)
                on_failure.pop_all()

    async def _encrypt(self, sock: socket.socket, tls: Tls) -> socket.socket:
        encrypting = relay.encrypt(sock, tls, listening=True)
        if self._tls_loop is None:
            return await encrypting
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(encrypting, self._tls_loop))


def _handed_over(sock: socket.socket) -> socket.socket:
    """The same connection under a new owner, which closing `sock` no longer affects."""
    successor = socket.socket(fileno=sock.detach())
    successor.setblocking(False)
    return successor


def _tune(sock: socket.socket) -> None:
    """No user timeout: Linux applies it to a full window too, and a busy actor may not read for hours."""
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # An idle connection outlasts any break in the network that a node's usual lease does.
    for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 10)):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


async def send_value(sock: socket.socket, value: object) -> None:
    data = msgpack.packb(value)
    await asyncio.get_running_loop().sock_sendall(sock, _LENGTH.pack(len(data)) + data)


async def receive_value(sock: socket.socket) -> Any:
    (size,) = _LENGTH.unpack(await read_exactly(sock, _LENGTH.size))
    if size > _MAX_HELLO:
        raise ConnectionError(f"its hello has {size} bytes")
    return msgpack.unpackb(await read_exactly(sock, size), use_list=False, strict_map_key=False)
