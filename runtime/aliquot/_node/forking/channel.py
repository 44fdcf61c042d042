"""Packets between the agent and its fork servers, keepers and not yet started workers.

A packet is a marshalled tuple, which any two supported Pythons read alike, and may carry descriptors.
"""

from __future__ import annotations

import _socket
import errno
import marshal
import os
import socket
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

# From the agent.
FORK = 0  # To a fork server, with a channel: fork a keeper on it. To a keeper: fork a spare worker.
KILL = 1  # (pid) To a keeper.
START = 2  # To a spare worker, with its request file, stdout, stderr, and the descriptors for its entry.
# To the agent.
SERVING = 3  # (pid, session) A fork server has imported everything.
SPARE = 4  # (keeper's pid, worker's pid), with the socket on which that worker awaits START.
EXITED = 5  # (wait status) The worker's whole tree has been reaped.
FAILED = 6  # (reason) A fork, a preload or a worker's set-up.

LONGEST_REASON = 3000  # Characters; at four bytes each, a packet still fits.
_KIND = int(socket.AF_UNIX), int(socket.SOCK_SEQPACKET)
_PACKET_SIZE = 16384
_FD_SPACE = socket.CMSG_SPACE(253 * 4)  # The most that Linux passes at once.
_CLOSE_ON_EXEC = int(socket.MSG_CMSG_CLOEXEC)
_TRUNCATED = int(socket.MSG_CTRUNC)
_NO_SIGPIPE = int(socket.MSG_NOSIGNAL)


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(*_KIND)


def bare_pair() -> tuple[_socket.socket, _socket.socket]:
    """Without the wrapper that is written in Python, whose pages a keeper and its worker would both copy."""
    return _socket.socketpair(*_KIND)


def encode(value: Any) -> bytes:
    return marshal.dumps(value, 4)


def send(sock: _socket.socket, packet: tuple[Any, ...], fds: Sequence[int] = ()) -> bool:
    """Send a packet, and say whether the other end was still there."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
    try:
        sock.sendmsg([encode(packet)], rights, _NO_SIGPIPE)
    except ConnectionError:
        return False
    return True


def send_failure(sock: _socket.socket, reason: str) -> None:
    if len(reason) > LONGEST_REASON:
        reason = f"{reason[: LONGEST_REASON // 3]}\n...\n{reason[-LONGEST_REASON // 2 :]}"
    send(sock, (FAILED, reason))


def receive(sock: _socket.socket) -> tuple[tuple[Any, ...] | None, list[int]]:
    """Return the next packet, None at the end, and its descriptors. Raise EMFILE if they found no room."""
    try:
        data, rights, flags, _ = sock.recvmsg(_PACKET_SIZE, _FD_SPACE, _CLOSE_ON_EXEC)
    except ConnectionResetError:  # The peer left a packet unread. What it sent is still to come.
        return receive(sock)
    fds = memoryview(rights[0][2]).cast("i").tolist() if rights else []
    if flags & _TRUNCATED:
        close_all(fds)
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return (marshal.loads(data) if data else None), fds


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
