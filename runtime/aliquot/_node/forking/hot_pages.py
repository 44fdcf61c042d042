"""Lets a spare worker copy, while it waits, the pages that it is about to write to.

Most of a worker's start is page faults: it shares the fork server's memory, and Python writes a reference
count wherever it reads. The pages are nearly the same each time, so a server's first workers show which.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import select
import struct
from contextlib import suppress

_SAMPLES = 4  # A page is hot if all of these wrote to it, whatever else each did.
_MOST_PAGES = 1500  # A worker that wrote to more says little about the others.
_LARGEST_REGION = (1 << 30) // mmap.PAGESIZE  # Some libraries reserve terabytes.
_BATCH = 64  # Pages. Between two batches, a spare looks for its request.
_HEADER = struct.Struct("NN")  # The numbers of samples and of hot pages.
_IOVEC = struct.Struct("PN")  # A page's address, and 1.
# By the last byte of an entry in pagemap: 1 if the page is present and no other process's.
_IS_OWN = bytes(byte & 0x81 == 0x81 for byte in range(256))

_copy_bytes = ctypes.CDLL("libc.so.6").process_vm_writev  # Not a sanitizer's, which would check the bytes.
_copy_bytes.argtypes = (ctypes.c_int, *(ctypes.c_char_p, ctypes.c_ulong) * 2, ctypes.c_ulong)


class HotPages:
    """Make it in the fork server, once all is imported. Its descendants share what any of them learns."""

    def __init__(self) -> None:
        with open("/proc/self/maps", "rb") as maps:
            self._regions = [line.partition(b" ")[0] for line in maps if b" rw-p " in line]
        self._shared = mmap.mmap(-1, _HEADER.size + _MOST_PAGES * _IOVEC.size)

    def learn_from(self, pid: int) -> None:
        """Call this just before a worker ends."""
        samples, count = _HEADER.unpack_from(self._shared)
        if samples >= _SAMPLES:
            return
        with suppress(OSError):
            if 0 < len(hot := self._written_by(pid)) <= _MOST_PAGES:
                if count:
                    hot &= {page for page, _ in _IOVEC.iter_unpack(self._iovecs(0, count))}
                iovecs, count = b"".join(_IOVEC.pack(page, 1) for page in sorted(hot)), len(hot)
                self._shared[_HEADER.size : _HEADER.size + len(iovecs)] = iovecs
        _HEADER.pack_into(self._shared, 0, samples + 1, count)

    def copy(self, request: int) -> None:
        """Stops once the descriptor `request` is readable: copying ahead saves waiting, but no work."""
        _, count = _HEADER.unpack_from(self._shared)
        if not count or os.stat("/proc/self/task").st_nlink != 3:  # A library started a thread at the fork.
            return
        arrival = select.poll()
        arrival.register(request, select.POLLIN)
        for first in range(0, count, _BATCH):
            if arrival.poll(0):
                return
            # A byte of each page is written onto itself. With no other thread, that changes nothing.
            size = min(_BATCH, count - first)
            iovecs = self._iovecs(first, size)
            _copy_bytes(os.getpid(), iovecs, size, iovecs, size, 0)

    def _iovecs(self, first: int, count: int) -> bytes:
        start = _HEADER.size + first * _IOVEC.size
        return self._shared[start : start + count * _IOVEC.size]

    def _written_by(self, pid: int) -> set[int]:
        pages: set[int] = set()
        with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
            for region in self._regions:
                first, end = (int(address, 16) // mmap.PAGESIZE for address in region.split(b"-"))
                entries = os.pread(pagemap.fileno(), min(end - first, _LARGEST_REGION) * 8, first * 8)
                own = entries[7::8].translate(_IS_OWN)
                at = -1
                while (at := own.find(1, at + 1)) >= 0 and len(pages) <= _MOST_PAGES:
                    pages.add((first + at) * mmap.PAGESIZE)
        return pages
