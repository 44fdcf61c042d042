"""The agent's side of the slots: ranges of the arena that clients take, read and give back by themselves.

`_core/store/slots.hpp` has the protocol. Clients tell the agent nothing, so it looks once a second for as
long as any slot is theirs to take. A slot that nobody has used goes back to the arena, and a blob that has
stayed is *adopted*, which makes it one of the store's ordinary blobs.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections.abc import Callable, Iterable

from aliquot._core import MOST_SLOTS, SlotTable
from aliquot._node.store.arena import Arena
from aliquot._node.store.extents import whole_pages
from aliquot._store.claims import Range

SWEEP_EVERY = 1.0  # Seconds.
_SLOW_SWEEP_EVERY = 10.0  # While all that is left waits for a reader, which may keep its array for days.
_MOST_SPARES = 16
_SPARE_BYTES = 8 << 20
_MOST_IDLE_BYTES = 128 << 20  # Beyond four times what is asked for.
_WITHDRAWN_AT_ONCE = 256


class Slots:
    def __init__(
        self,
        arena: Arena,
        on_adopted: Callable[[int, Range, int], None],
        give_back: Callable[[int, int], None],
    ) -> None:
        """`on_adopted` hears of those that nobody asked for: the blob, where it lies, and its holder."""
        self._arena, self._on_adopted, self._give_back = arena, on_adopted, give_back
        self._loop = asyncio.get_running_loop()
        self._table: SlotTable | None = None  # Until the first slot opens.
        self._ranges: dict[int, Range] = {}  # Of the open slots.
        self._closed: list[int] = []  # A heap, since clients search up to the highest slot.
        self._kept: dict[int, int] = {}  # The slot of each ordinary blob that has one, oldest first.
        self._last_seen: dict[
            int, int
        ] = {}  # The latest blob of each slot that clients had, at the last sweep.
        self._sweeping: asyncio.TimerHandle | None = None
        self._sweeps_slowly = False

    # The store's own blobs.

    def offer(self, blob: int, offset: int, size: int) -> None:
        """Let clients read a blob without asking."""
        if blob not in self._kept and self._make_slots(1):
            assert self._table is not None
            slot = self._kept[blob] = self._open(offset, whole_pages(size))
            self._table.keep(slot, blob, size)

    def withdraw(self, blob: int) -> bool:
        """Undo `offer`, unless a client is reading the blob that way."""
        if (slot := self._kept.get(blob)) is not None:
            assert self._table is not None
            if not self._table.withdraw(slot):
                return False
            self._close(self._kept.pop(blob))
        return True

    def recycle(self, blob: int) -> bool:
        """Leave a freed blob's range for clients to take, if it has a slot."""
        if (slot := self._kept.pop(blob, None)) is not None:
            self._free(slot)
        return slot is not None

    # Clients' blobs.

    def adopt(self, blob: int) -> tuple[Range, int] | None:
        """Where the blob lies and who holds it, if a client has it in a slot."""
        slot = None if self._table is None else self._table.find(blob)
        return None if slot is None else self._adopt(slot, blob)

    def forget_client(self, client: int) -> None:
        if self._table is not None:
            self._table.forget(client)

    # Room.

    def add_spares(self, size: int) -> None:
        """A client found no slot for `size` bytes, and more such values are likely to follow."""
        room = whole_pages(size + size // 8)
        count = min(
            _MOST_SPARES, _SPARE_BYTES // room, (self._arena.capacity // 2 - self._arena.used) // room
        )
        if count > 0 and self._make_slots(count):
            for offset in (self._arena.take(room) for _ in range(count)):
                if offset is not None:
                    self._free(self._open(offset, room))

    def make_way(self, size: int) -> None:
        """Take free slots back if `size` bytes would otherwise not fit, or take fresh pages for no reason."""
        if (table := self._table) is None:
            return
        if (fitting := table.best_fit(size)) is not None:
            self._take_back([fitting])
        if self._arena.shortfall(size) > 0 or table.idle_bytes() > 4 * size + _MOST_IDLE_BYTES:
            self._take_back(table.free_slots())

    def take_charge(self) -> None:
        """The store is short of room: take back what is free, and adopt the rest, to be spilled."""
        if self._table is not None:
            self._adopt_all(self._table.taken_slots())
            self._take_back(self._table.free_slots())

    def close(self) -> None:
        """No read or write begins after this."""
        if self._sweeping is not None:
            self._sweeping.cancel()
        if self._table is not None:
            self._table.close()

    # Figures.

    def being_read(self) -> dict[int, int]:
        """The size of each range that clients read without a pin of the store's, by its offset."""
        return dict(self._ranges[slot] for slot in self._table.readers()) if self._table else {}

    def readers(self) -> set[int]:
        return set().union(*self._table.readers().values()) if self._table else set()

    def take_recently_read(self) -> list[int]:
        return self._table.take_recently_read() if self._table else []

    def idle_bytes(self) -> int:
        return self._table.idle_bytes() if self._table else 0

    def count_taken(self) -> int:
        return len(self._table.taken_slots()) if self._table else 0

    def _make_slots(self, count: int) -> bool:
        if self._table is None:
            self._table = self._arena.map_table()
        if len(self._ranges) + count > MOST_SLOTS:  # Those get a slot again when they are next read.
            for blob in list(itertools.islice(self._kept, _WITHDRAWN_AT_ONCE)):
                if not self.withdraw(blob):
                    self._kept[blob] = self._kept.pop(blob)
        return self._table is not None and len(self._ranges) + count <= MOST_SLOTS

    def _open(self, offset: int, room: int) -> int:
        assert self._table is not None
        slot = heapq.heappop(self._closed) if self._closed else len(self._ranges)
        self._ranges[slot] = offset, room
        self._table.open(slot, offset, room)
        return slot

    def _close(self, slot: int) -> Range:
        assert self._table is not None
        self._table.open(slot, 0, 0)
        heapq.heappush(self._closed, slot)
        return self._ranges.pop(slot)

    def _free(self, slot: int) -> None:
        assert self._table is not None
        self._table.free(slot)
        self._last_seen.pop(slot, None)
        if self._sweeping is None or self._sweeps_slowly:
            self._sweep_later(slowly=False)

    def _take_back(self, slots: Iterable[int]) -> None:
        assert self._table is not None
        for slot in slots:
            self._table.retire(slot)
        for slot in self._table.finished_slots():
            self._give_back(*self._close(slot))

    def _adopt_all(self, blobs: dict[int, int]) -> None:
        for slot, blob in blobs.items():
            if adopted := self._adopt(slot, blob):
                self._on_adopted(blob, *adopted)

    def _adopt(self, slot: int, blob: int) -> tuple[Range, int] | None:
        assert self._table is not None
        if not (holder := self._table.adopt(slot, blob)):
            return None
        size, (offset, room) = self._table.size_in(slot), self._ranges[slot]
        if room > (needed := whole_pages(size)):
            self._ranges[slot] = offset, needed
            self._table.open(slot, offset, needed)
            self._give_back(offset + needed, room - needed)
        self._kept[blob] = slot
        return (offset, size), holder

    def _sweep(self) -> None:
        assert self._table is not None
        self._sweeping, before = None, self._last_seen
        free, taken = self._table.free_slots(), self._table.taken_slots()
        self._last_seen = free | taken
        self._take_back([slot for slot, blob in free.items() if before.get(slot) == blob])
        self._adopt_all({slot: blob for slot, blob in taken.items() if before.get(slot) == blob})
        if len(self._ranges) > len(self._kept):
            self._sweep_later(slowly=len(self._ranges) == len(self._kept) + self._table.count_retired())

    def _sweep_later(self, *, slowly: bool) -> None:
        if self._sweeping is not None:
            self._sweeping.cancel()
        self._sweeps_slowly = slowly
        self._sweeping = self._loop.call_later(_SLOW_SWEEP_EVERY if slowly else SWEEP_EVERY, self._sweep)
