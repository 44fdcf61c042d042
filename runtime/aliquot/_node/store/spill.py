"""Where objects go when the arena is full: one unlinked file, which ends with the agent however it ends."""

from __future__ import annotations

import errno
import os
import tempfile
import threading
from typing import IO

from aliquot._core import Region, punch_hole
from aliquot._node.store.extents import UNBOUNDED, Extents, whole_pages

_MAX_RESERVE = 1 << 30  # Spilling leaves 1% of the disk, up to this, for everything else on the machine.


class SpillFile:
    """What writes, reads or discards blocks on the disk, so call it from a thread."""

    def __init__(self, directory: str | None) -> None:
        self.directory = directory or tempfile.gettempdir()
        self._file: IO[bytes] | None = None
        self._free = Extents(UNBOUNDED)
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        return UNBOUNDED - self._free.total

    def write(self, data: memoryview) -> int:
        """Store `data` and return its position."""
        position = self._reserve(len(data))
        try:
            done = 0
            while done < len(data):
                done += os.pwrite(self.fileno(), data[done:], position + done)
        except OSError:
            self.discard(position, len(data))
            raise
        return position

    def set_aside(self, size: int) -> int:
        """Return a position with disk behind it, so that writing to a view of it cannot fault."""
        position = self._reserve(size)
        try:
            os.posix_fallocate(self.fileno(), position, size)
        except OSError:
            self.discard(position, size)
            raise
        return position

    def view(self, position: int, size: int) -> memoryview:
        return memoryview(Region.map(self.fileno(), position, size, shared=True))

    def read_into(self, target: memoryview, position: int) -> None:
        done = 0
        while done < len(target):
            count = os.preadv(self.fileno(), [target[done:]], position + done)
            if not count:
                raise OSError(errno.EIO, "The spill file is shorter than what was written to it")
            done += count

    def discard(self, position: int, size: int) -> None:
        size = whole_pages(size)
        punched = punch_hole(self.fileno(), position, size)
        with self._lock:
            self._free.add(position, size)
            if not punched:
                os.ftruncate(self.fileno(), min(self._free.last()[0], os.fstat(self.fileno()).st_size))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _reserve(self, size: int) -> int:
        size = whole_pages(size)
        with self._lock:
            if self._file is None:
                os.makedirs(self.directory, exist_ok=True)
                self._file = tempfile.TemporaryFile(prefix="aliquot-spill-", dir=self.directory)  # noqa: SIM115
            disk = os.fstatvfs(self.fileno())
            reserve = min(disk.f_blocks * disk.f_frsize // 100, _MAX_RESERVE)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize - size < reserve:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            position = self._free.first_fit(size)
            assert position is not None
            self._free.discard(position, size)
            return position

    def fileno(self) -> int:
        assert self._file is not None
        return self._file.fileno()
