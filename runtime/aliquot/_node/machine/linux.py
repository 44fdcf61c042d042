"""The few process controls of Linux that the standard library lacks."""

from __future__ import annotations

import ctypes
import errno
import os
import resource
import signal
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS = 10

_libc = ctypes.CDLL(None)
_prctl = _libc.prctl
_prctl.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_ulong]
_fflush = _libc.fflush

_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


def adopt_orphans(enabled: bool = True) -> None:
    """Become the parent of every descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, int(enabled), 0, 0, 0)


def die_with_parent(by: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, by, 0, 0, 0)


def bear_mark(mark: int) -> None:
    """Mark this process and all its descendants, in a way that survives exec, setsid and a new environment.

    The mark is the soft limit on file locks, which Linux has not enforced since 2.4.25.
    """
    _, hard = resource.getrlimit(_RLIMIT_LOCKS)
    resource.setrlimit(_RLIMIT_LOCKS, (_within(mark, hard), hard))


def may_bear_mark(pid: int, mark: int) -> bool:
    try:
        soft, hard = resource.prlimit(pid, _RLIMIT_LOCKS)
    except PermissionError:  # It has changed its user.
        return True
    return soft == _within(mark, hard)


def _within(mark: int, limit: int) -> int:
    return mark if limit == resource.RLIM_INFINITY else min(mark, limit)


def set_name(name: bytes) -> None:
    """Set what `top` and `ps -e` call this process."""
    _prctl(_PR_SET_NAME, name, 0, 0, 0)


def offer_to_oom_killer() -> None:
    """Have the kernel, if memory runs out, pick this process or its children before the agent or a keeper."""
    try:  # Not `suppress`, which would cost each new worker several page faults.
        fd = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
        try:
            os.write(fd, b"1000")
        finally:
            os.close(fd)
    except OSError:
        return


def flush_c_streams() -> None:
    _fflush(None)


def children(pid: int) -> list[int]:
    """Return the children of `pid`, zombies too. One may be missed while its siblings are exiting."""
    if not _KERNEL_LISTS_CHILDREN:
        return _children_by_parent().get(pid, [])
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []
    return [int(child) for thread in threads for child in _read(f"{pid}/task/{thread}/children").split()]


def descendants(pid: int) -> list[int]:
    table = None if _KERNEL_LISTS_CHILDREN else _children_by_parent()
    found = [pid]
    for parent in found:
        found += children(parent) if table is None else table.pop(parent, [])
    return found[1:]


def _children_by_parent() -> dict[int, list[int]]:
    table: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := _status_fields(int(name)):
            table.setdefault(int(fields[1]), []).append(int(name))
    return table


def is_running(pid: int) -> bool:
    """Say whether `pid` has yet to finish exiting. Once it has, its children have a new parent."""
    return start_time(pid) is not None


def start_time(pid: int) -> int | None:
    """Return when `pid` began, in clock ticks since boot, or None if it has exited."""
    fields = _status_fields(pid)
    return int(fields[19]) if fields and fields[0] not in b"ZX" else None


def _status_fields(pid: int) -> list[bytes]:
    return _read(f"{pid}/stat").rpartition(b")")[2].split()


def proportional_memory(pid: int) -> int:
    """Return the bytes that `pid` holds, with each shared page divided among its users."""
    try:
        rollup = _read(f"{pid}/smaps_rollup").partition(b"\nPss:")[2]
        return int(rollup.split()[0]) * 1024 if rollup else 0
    except OSError:
        return 0


def _read(path: str) -> bytes:
    """Return a file of /proc, or nothing if its process is gone. Running out of descriptors raises."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def kill(pid: int) -> None:
    """SIGKILL a process, or the group `-pid`, if it is still there and ours to kill."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


def end_descendants(group: int = 0) -> None:
    """Kill and reap every descendant of a single-threaded process that adopts orphans.

    Most of them may be known to be in one process `group`, which a single signal stops from forking.
    """
    if _reap():
        return  # The common case, which reads nothing from /proc.
    if group:
        kill(-group)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    while not _reap():
        # Only children, whose ids cannot be reused before we reap them. Theirs become ours next.
        for child in children(os.getpid()):
            kill(child)
            kill(-child)
        signal.sigtimedwait([signal.SIGCHLD], 0.05)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reap() -> bool:
    """Reap the children that have ended, and say whether none is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return True
    return False


def explain(error: OSError) -> str:
    """Say why a process could not be made, and what to do about it."""
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS):
        return "the node is out of file descriptors. Raise `ulimit -n`, or run fewer workers at once."
    if error.errno == errno.EAGAIN:
        return (
            "the node is out of processes. Raise `ulimit -u` or the cgroup's pids.max, or run fewer at once."
        )
    if error.errno == errno.ENOMEM:
        return "the node is out of memory. Run fewer workers at once."
    return str(error)
