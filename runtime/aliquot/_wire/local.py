"""How processes find an agent on their own machine.

An agent listens in Linux's abstract socket namespace, which leaves no file behind however it ends.
Such a socket has no permissions, so each end checks that the other is the same user.
"""

import os
import socket
import struct
from contextlib import suppress

SCHEME = "unix:"


def listen() -> tuple[socket.socket, str]:
    """A listening socket, and the address that `connect` takes for it."""
    name = f"{_prefix()}{os.getpid()}-{os.urandom(6).hex()}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0" + name)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener, SCHEME + name


def connect(address: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        if address.startswith(SCHEME):
            sock.connect("\0" + address.removeprefix(SCHEME))
            if peer_pid(sock) is not None:
                return sock
    sock.close()
    raise ConnectionError(
        f"No runtime of yours is at {address!r}. It may have ended; check ALIQUOT_ADDRESS and RAY_ADDRESS, "
        f"or pass address='local' to start a new one."
    )


def peer_pid(sock: socket.socket) -> int | None:
    """The process at the other end, or None if it is another user's."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid if uid == os.geteuid() else None


def find_all() -> list[str]:
    """The addresses of this user's agents on this machine."""
    with open("/proc/net/unix", errors="replace") as table:
        names = {line.split()[-1] for line in table}
    return sorted(SCHEME + name[1:] for name in names if name.startswith("@" + _prefix()))


def find_one() -> str:
    found = find_all()
    if not found:
        raise ConnectionError(
            "No runtime is running on this machine. Start one with `aliquot start --head`, or call init() "
            "with no address."
        )
    if len(found) > 1:
        raise ConnectionError(f"Several runtimes are running here. Give one address of: {', '.join(found)}.")
    return found[0]


def _prefix() -> str:
    return f"aliquot-{os.geteuid()}-"
