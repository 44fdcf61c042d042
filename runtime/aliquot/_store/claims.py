"""Claims: how a process that the agent does not know keeps the objects that it still reads.

A client protects what it reads with pins, which end with its connection. A forked child, or a program
after `shutdown()`, has arrays and no connection. It has a *claim* instead: a read lock on those ranges of
the store's file. The lock belongs to an open file description, which the kernel keeps for as long as any
process maps a page through it, and not a moment longer. The agent reuses no range that is locked.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import struct
from collections.abc import Callable, Iterable

from aliquot._core import Region, punch_hole

Range = tuple[int, int]  # An offset and a size.

_F_OFD_SETLK = 37  # Some builds of Python lack the name.
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_ABANDONED = 1 << 62  # A lock on this byte says that the agent is gone, and that only claims count.
_MOST_LOCKS = 512  # The kernel keeps a file's locks in a list.


class Descriptor:
    """Closes when the last thread that could use its number is done."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at exit.
        close(self.fd)


class Claim:
    """It lasts as long as `anchor` does, in this process or in any that is forked from it."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._own: Descriptor | None = None
        self.anchor: Region | None = None

    def add(self, ranges: Iterable[Range]) -> None:
        for start, size in _merged(ranges):
            if self._own is None:
                own = Descriptor(os.open(f"/proc/self/fd/{self._fd}", os.O_RDONLY))
                self._own, self.anchor = own, Region.map(own.fd, 0, 1, shared=False)
            _lock(self._own.fd, start, size)


def is_claimed(fd: int, start: int, size: int) -> bool:
    return _claim_within(fd, start, start + size) is not None


def abandon(fd: int, pinned: Iterable[Range]) -> None:
    """The agent's last act: give back to the system all of a file that nobody reads."""
    with contextlib.suppress(OSError):
        for start, size in (*_merged(pinned), (_ABANDONED, 1)):
            _lock(fd, start, size)  # Its clients share this description, so these outlive the agent.
        trim_if_abandoned(fd)


def trim_if_abandoned(fd: int) -> None:
    if not is_claimed(fd, _ABANDONED, 1):
        return
    unknown = [(0, os.fstat(fd).st_size)]
    while unknown:
        start, end = unknown.pop()
        if start >= end:
            continue
        if claimed := _claim_within(fd, start, end):
            unknown += (start, claimed[0]), (sum(claimed), end)
        else:
            punch_hole(fd, start, end - start)


def _lock(fd: int, start: int, size: int) -> None:
    fcntl.fcntl(fd, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, start, size, 0))


def _claim_within(fd: int, start: int, end: int) -> Range | None:
    try:
        found = fcntl.fcntl(fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0))
    except OSError:  # A file system without locks, so nobody could have taken one.
        return None
    kind, _, start, size, _ = _FLOCK.unpack(found)
    return None if kind == fcntl.F_UNLCK else (start, size or end - start)


def _merged(ranges: Iterable[Range]) -> list[Range]:
    """Cover `ranges` with whole pages, in few enough runs: if need be, over the narrowest gaps too."""
    ordered, gap = sorted(ranges), 0
    while True:
        runs: list[list[int]] = []
        for start, size in ordered:
            end = start + size + -size % mmap.PAGESIZE
            if runs and start <= runs[-1][1] + gap:
                runs[-1][1] = max(runs[-1][1], end)
            else:
                runs.append([start, end])
        ordered = [(start, end - start) for start, end in runs]
        if len(ordered) <= _MOST_LOCKS:
            return ordered
        gap = 2 * gap or mmap.PAGESIZE
