"""How processes find an agent on their own machine.

An agent listens in Linux's abstract socket namespace, which leaves no file behind however it ends.
Such a socket has no permissions, so each end checks that the other is the same user.

A search that is given no address sees only agents that were started with the searcher's ALIQUOT_SCOPE.
"""

import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from aliquot._wire.addresses import resolve, split_address

SCHEME = "unix:"
TEST_OWNER = "test"  # Of the nodes of `cluster_utils`, which only those who ask for them join.
_THIS_MACHINE = {"127.0.0.1", "::1", "0.0.0.0", "127.0.1.1"}  # Debian gives the host's name the last.


class Role(NamedTuple):
    """What an agent of a cluster is. It is part of the socket's name, so no file can go stale."""

    kind: str  # "front", "head", "node" or "guest". A front is a head's node, in a process apart.
    head: str
    owner: str = ""  # The id of the Slurm job that it runs in, if any, or TEST_OWNER.


def current_owner() -> str:
    job = os.environ.get("SLURM_JOB_ID", "")
    return job if job.isdecimal() else ""


def is_of_another_job(owner: str) -> bool:
    """Two Slurm jobs of one user can share a machine, and must not take each other's agents for their own."""
    return owner.isdecimal() and current_owner() not in ("", owner)


def listen(role: Role | None = None) -> tuple[socket.socket, str]:
    """A listening socket, and the address that `connect` takes for it."""
    name = "/".join([f"{_prefix()}{os.getpid()}-{os.urandom(4).hex()}{_scope()}", *filter(None, role or ())])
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


def role_of(address: str) -> Role | None:
    """None for an embedded runtime."""
    _, *parts = address.split("/")
    return Role(*parts) if address.startswith(SCHEME) and len(parts) in (2, 3) else None


def find_started(head: str | None = None) -> list[str]:
    """The agents that outlive programs: all in our scope, or the cluster's at `head`. Fronts, then heads."""
    roles = {address: role for address in find_all() if (role := role_of(address)) and role.kind != "guest"}
    found = sorted(roles, key=roles.__getitem__)
    if head is None:
        return list(filter(_is_in_scope, found))
    host, port = split_address(head)
    ips = resolve(host)
    hosts = {address: at[0] for address in found if (at := split_address(roles[address].head))[1] == port}
    exact = [address for address, ip in hosts.items() if ip in ips]
    if not exact and _THIS_MACHINE & set(ips):  # A head that listens on every interface.
        return [address for address in hosts if roles[address].kind in ("front", "head")]
    return exact


def find_own() -> str | None:
    """For an `init()` with no address: an agent of the cluster that was started here, if there is one."""
    job = current_owner()
    return _only(_clusters(lambda owner: owner == job)) or _only(
        _clusters(lambda owner: owner != TEST_OWNER and not is_of_another_job(owner))
    )


def find_one() -> str:
    """For "auto": the one cluster that has an agent here, or else the one runtime that a program started."""
    found = find_own() or _only(_clusters(lambda owner: True))
    found = found or _only(
        {each: each for each in find_all() if role_of(each) is None and _is_in_scope(each)}
    )
    if found is None:
        raise ConnectionError(
            "No runtime is running on this machine. Start one with `aliquot start --head`, or call init() "
            "with no address."
        )
    return found


def _clusters(accepts: Callable[[str], bool]) -> dict[str, str]:
    """For each head's address, an agent of its cluster. Anyone can take a name, so each one is tried."""
    clusters: dict[str, str] = {}
    for address in find_started():
        if (role := role_of(address)) and accepts(role.owner) and role.head not in clusters:
            with suppress(ConnectionError), connect(address):
                clusters[role.head] = address
    return clusters


def _only(runtimes: dict[str, str]) -> str | None:
    if len(runtimes) > 1:
        raise ConnectionError(
            f"Several runtimes are running here. Give one address of: {', '.join(runtimes)}."
        )
    return next(iter(runtimes.values()), None)


def _prefix() -> str:
    return f"aliquot-{os.geteuid()}-"


def _scope() -> str:
    """The end of a name's first part. A socket's name holds at most 107 bytes, so this is a checksum."""
    if not (scope := os.environ.get("ALIQUOT_SCOPE")):
        return ""
    import zlib

    return f"+{zlib.crc32(os.fsencode(scope)):x}"


def _is_in_scope(address: str) -> bool:
    _, plus, checksum = address.partition("/")[0].partition("+")
    return plus + checksum == _scope()
