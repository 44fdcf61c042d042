"""The node's shared memory: one anonymous file, handed out in whole pages."""

from __future__ import annotations

import os

from aliquot._core import SLOT_TABLE_SIZE, SlotTable, memfd_create, punch_hole
from aliquot._node.store.extents import UNBOUNDED, Extents, whole_pages
from aliquot._store import files
from aliquot._store.claims import Range, is_claimed


class Arena:
    """Keeps at most `capacity` bytes in memory.

    The file is sparse and grows when no gap is wide enough, so fragmentation never refuses an object.
    Freed pages stay warm for the next one, because writing to fresh pages is several times slower.
    The table of slots begins at the offset `capacity`, unless `ulimit -f` leaves no room for it.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = whole_pages(capacity)
        self.used = 0
        self.fd = memfd_create("aliquot-objects")
        self._longest = files.file_size_limit() or UNBOUNDED
        self._free = Extents(UNBOUNDED)
        table = whole_pages(SLOT_TABLE_SIZE)
        self._length = self.capacity + (table if self.capacity + table <= self._longest else 0)
        if self._length > self.capacity:
            self._free.discard(self.capacity, table)
        os.ftruncate(self.fd, self._length)
        self._warm = Extents()  # Free, with memory still behind it.
        self.lingering: list[Range] = []  # Given back, but still claimed by some process, and so `used`.

    @property
    def warm(self) -> int:
        return self._warm.total

    def shortfall(self, size: int) -> int:
        """How many bytes must be freed before `size` fits. Zero or less if it does."""
        return self.used + whole_pages(size) - self.capacity

    def take(self, size: int) -> int | None:
        """Return an offset, or None if there is no room."""
        if self.shortfall(size) > 0:
            return None
        size = whole_pages(size)
        offset = self._warm.first_fit(size)
        if offset is None:
            offset = self._free.first_fit(size)
            assert offset is not None
        if offset + size > self._longest:
            return None
        if offset + size > self._length:
            os.ftruncate(self.fd, offset + size)
            self._length = offset + size
        self._free.discard(offset, size)
        self._warm.discard(offset, size)
        self.used += size
        self.cool(self.used + self.warm - self.capacity)
        return offset

    def give_back(self, offset: int, size: int) -> None:
        size = whole_pages(size)
        if is_claimed(self.fd, offset, size):
            self.lingering.append((offset, size))
            return
        self._free.add(offset, size)
        self._warm.add(offset, size)
        self.used -= size

    def reclaim(self) -> None:
        """Free the lingering ranges whose claims have ended."""
        lingering, self.lingering = self.lingering, []
        for offset, size in lingering:
            self.give_back(offset, size)

    def cool(self, amount: int) -> None:
        """Return up to `amount` bytes of warm pages to the system, highest first."""
        while amount > 0 and self.warm:
            start, size = self._warm.last()
            cut = min(size, whole_pages(amount))
            punch_hole(self.fd, start + size - cut, cut)
            self._warm.discard(start + size - cut, cut)
            amount -= cut

    def view(self, offset: int, size: int) -> memoryview:
        return memoryview(files.map_range(self.fd, offset, whole_pages(size), shared=True))[:size]

    def map_table(self) -> SlotTable | None:
        try:
            return SlotTable(self.fd, self.capacity)
        except MemoryError:  # Then clients ask for every allocation and every pin.
            return None

    def close(self) -> None:
        os.close(self.fd)
