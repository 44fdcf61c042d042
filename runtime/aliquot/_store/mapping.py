"""A client's access to its node's arena."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from typing import Any

from aliquot._core import Region
from aliquot._store.layout import Pickled, unpack

# Linux allows a process 65,530 mappings by default, and malloc needs its share. Later reads are copies.
_MAX_MAPPINGS = 30_000
_GRANULE = 1 << 18


class ArenaMapping:
    """Writes and reads objects at the offsets that the agent gives. Safe from any thread."""

    def __init__(self, fd: int, size: int) -> None:
        self._fd = fd
        self._size = size
        self._shared: Region | None = None
        self._touched: set[int] = set()  # Populating these again would add a third to the cost of a write.
        self._mapped: set[object] = set()

    def write(self, offset: int, pickled: Pickled) -> None:
        region, end = self._shared, offset + pickled.size
        if region is None or region.size < end:  # A fragmented arena grows past its capacity, sparsely.
            region = self._shared = Region.map(self._fd, 0, max(self._size, end), shared=True)
            self._touched.clear()
        granules = range(offset // _GRANULE, end // _GRANULE + 1)
        if not self._touched.issuperset(granules):
            region.populate(offset, pickled.size)
            self._touched.update(granules)
        for start, chunk in pickled.parts:
            region.write(offset + start, chunk)

    def read(self, offset: int, size: int, on_release: Callable[[], None]) -> Any:
        """Load an object, and call `on_release` once, when nothing points into the arena any more.

        That can be in any thread and inside any allocation, so it must only queue.
        """
        try:
            return unpack(self._view(offset, size, on_release))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold views.
            raise

    def _view(self, offset: int, size: int, on_release: Callable[[], None]) -> memoryview:
        """Each read has its own private mapping, so what is written through one shows in no other."""
        if len(self._mapped) >= _MAX_MAPPINGS:
            try:
                return self._copy(offset, size)
            finally:
                on_release()
        mapped, ticket = self._mapped, object()

        def release() -> None:
            mapped.discard(ticket)
            on_release()

        mapped.add(ticket)
        try:
            return memoryview(Region.map(self._fd, offset, size, shared=False, on_release=release))
        except OSError:
            release()
            raise

    def _copy(self, offset: int, size: int) -> memoryview:
        view, done = memoryview(bytearray(size)), 0
        while done < size:
            count = os.preadv(self._fd, [view[done:]], offset + done)
            if not count:
                raise EOFError(f"The arena ends before the object of {size} bytes at {offset} does.")
            done += count
        return view
