"""Where objects go when the arena is full: one unlinked file, which ends with the agent however it ends."""

from __future__ import annotations

import errno
import os
import tempfile
import threading
from typing import IO

from aliquot._core import punch_hole
from aliquot._node.store.extents import UNBOUNDED, Extents, whole_pages
from aliquot._store import files
from aliquot._store.claims import Range, is_claimed
from aliquot._store.layout import Chunk

_MAX_RESERVE = 1 << 30  # Spilling leaves 1% of the disk, up to this, for everything else on the machine.


class SpillFile:
    """What writes, reads or discards blocks on the disk, so call it from a thread."""

    def __init__(self, directory: str | None) -> None:
        self.directory = directory or tempfile.gettempdir()
        self._file: IO[bytes] | None = None
        self._free = Extents(UNBOUNDED)
        self._lock = threading.Lock()
        self.lingering: list[Range] = []  # Discarded, but still claimed by some process.
        if directory:
            try:
                self._open()
            except OSError as error:
                raise ValueError(
                    f"Objects cannot spill to {directory}: {error.strerror}. "
                    "Set object_spilling_directory to a folder that you can write to."
                ) from None

    @property
    def exists(self) -> bool:
        return self._file is not None

    def write(self, data: Chunk) -> int:
        """Store `data` and return its position."""
        position = self._reserve(len(data))
        try:
            files.write_at(self.fileno(), position, data)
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
        return memoryview(files.map_range(self.fileno(), position, size, shared=True))

    def discard(self, position: int, size: int) -> None:
        size = whole_pages(size)
        if is_claimed(self.fileno(), position, size):
            with self._lock:
                self.lingering.append((position, size))
            return
        punched = punch_hole(self.fileno(), position, size)
        with self._lock:
            self._free.add(position, size)
            if not punched:
                os.ftruncate(self.fileno(), min(self._free.last()[0], os.fstat(self.fileno()).st_size))

    def reclaim(self) -> None:
        """Discard the lingering ranges whose claims have ended."""
        with self._lock:
            lingering, self.lingering = self.lingering, []
        for position, size in lingering:
            self.discard(position, size)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _open(self) -> None:
        os.makedirs(self.directory, exist_ok=True)
        self._file = tempfile.TemporaryFile(prefix="aliquot-spill-", dir=self.directory)  # noqa: SIM115

    def _reserve(self, size: int) -> int:
        size = whole_pages(size)
        with self._lock:
            if self._file is None:
                self._open()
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
