"""The node's large objects: where each lies, who is reading it, and which to spill next."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from aliquot._node.store.arena import Arena
from aliquot._node.store.extents import whole_pages
from aliquot._node.store.garbage import GarbageCollections
from aliquot._node.store.slots import Slots
from aliquot._node.store.spill import SpillFile
from aliquot._store import claims, files
from aliquot._store.layout import ON_DISK
from aliquot.exceptions import ObjectLostError, OutOfDiskError

PATIENCE = 1.0  # Seconds to wait for a writer to finish, or for releases once the disk is full too.
RECLAIM_EVERY = 0.5  # Seconds. The kernel does not announce the end of a claim.
COOL_AFTER = 10.0  # Seconds of quiet before freed pages go back to the system.
_COOL_STEP = 32 << 20  # Bytes per turn of the loop.
_SPILL_BATCH = 32 << 20


@dataclass(slots=True, eq=False)
class _Blob:
    size: int
    writer: Hashable
    sealed: asyncio.Event  # Also set when the writer gives up.
    offset: int | None = None  # In the arena.
    position: int | None = None  # In the spill file. It stays after a restore, so a second spill is free.
    copying: bool = False  # A thread is moving its bytes.
    placed_at: float = 0.0


class ObjectStore:
    """Blobs are written once, sealed, and then read under a pin. Use it from one event loop.

    A *place* is an offset in the arena, or `ON_DISK` plus a position in the spill file.
    """

    def __init__(
        self,
        capacity: int,
        spill_directory: str | None,
        fetch: Callable[[int], Awaitable[None]],
        garbage: GarbageCollections | None = None,
    ) -> None:
        """`fetch(blob)` must allocate and seal a blob that is elsewhere, or raise."""
        self._loop = asyncio.get_running_loop()
        self._spill = SpillFile(spill_directory)
        self._arena = Arena(capacity)
        self._slots = Slots(self._arena, self._add_adopted, self._give_back)
        self._holders: dict[int, Hashable] = {}  # Of adopted blobs that the controller has not heard of.
        self.on_adopted: Callable[[int, int], None] = lambda blob, holder: None
        self._garbage = garbage or GarbageCollections({})
        self._fetch = fetch
        self.fd = self._arena.fd
        self.capacity = self._arena.capacity
        self._blobs: dict[int, _Blob] = {}
        self._unsealed: dict[int, _Blob] = {}
        self._spillable: OrderedDict[int, _Blob] = OrderedDict()  # Least recently used first.
        self._pins: Counter[int] = Counter()
        self._pins_of: dict[Hashable, Counter[int]] = {}
        self._freed: set[int] = set()  # To be dropped when no longer in use.
        self._loading: dict[int, asyncio.Task[None]] = {}
        self._making_room = asyncio.Lock()
        self._placing: set[asyncio.Task[int]] = set()
        self._progress = asyncio.Event()
        self._progress_at = 0.0
        self._cooling: asyncio.TimerHandle | None = None
        self._reclaiming: asyncio.TimerHandle | None = None
        self._totals: Counter[str] = Counter(spilled_total=0, restored_total=0)

    def allocate(self, blob: int, size: int, client: Hashable) -> asyncio.Future[int]:
        """The place at which `client` is to write the blob. With room in the arena, it is known at once."""
        if blob in self._blobs:
            raise ValueError(f"Blob {blob:x} is already in the store.")
        entry = self._blobs[blob] = self._unsealed[blob] = _Blob(size, client, asyncio.Event())
        self._slots.make_way(size)
        if not self._making_room.locked() and (offset := self._arena.take(size)) is not None:
            entry.offset, entry.placed_at = offset, self._loop.time()
            placed = self._loop.create_future()
            placed.set_result(offset)
            return placed
        task = self._loop.create_task(self._place(blob, entry))
        self._placing.add(task)
        task.add_done_callback(self._placing.discard)
        return asyncio.shield(task)

    def add_small(self, blob: int, data: bytes) -> None:
        """Store a whole blob without waiting. Raises `OSError` if both the arena and the disk are full."""
        entry = _Blob(len(data), None, asyncio.Event())
        if self._arena.shortfall(entry.size) > 0:
            self._slots.make_way(entry.size)
        entry.offset = self._arena.take(entry.size)
        if entry.offset is None:  # Blocking on the disk slows the sender, so nothing piles up here.
            entry.position = self._spill.write(data)
            self._totals["spilled_total"] += entry.size
        else:
            files.write_at(self.fd, entry.offset, data)
        self._blobs[blob] = entry
        self._settle(blob)

    def discard(self, blob: int, client: Hashable) -> None:
        """Undo `client`'s allocation, or free what was adopted from it, unless it has sealed the blob."""
        if (entry := self._unsealed.get(blob)) and entry.writer == client:
            self._drop(blob)
        elif blob in self._holders and self._holders[blob] == client:
            self.free(blob)

    def seal(self, blob: int) -> None:
        if entry := self._unsealed.pop(blob, None):
            entry.sealed.set()
            self._settle(blob)
        elif self._holders.pop(blob, None) is None and (adopted := self._slots.adopt(blob)):
            self._add_from_slot(blob, adopted[0])

    def offer(self, blob: int) -> None:
        """Let clients pin a blob by themselves, for as long as it stays in the arena."""
        entry = self._blobs.get(blob)
        if entry and entry.offset is not None and not entry.copying and blob not in self._unsealed:
            self._slots.offer(blob, entry.offset, entry.size)

    def add_spare_slots(self, size: int) -> None:
        if not self._making_room.locked():
            self._slots.add_spares(size)

    def pin_if_in_memory(self, blob: int, client: Hashable) -> tuple[int, int] | None:
        """`pin`, if that takes no waiting."""
        if blob not in self._blobs and (adopted := self._slots.adopt(blob)):
            self._add_adopted(blob, *adopted)
        entry = self._blobs.get(blob)
        if entry is None or entry.offset is None or blob in self._unsealed:
            return None
        self._count_pin(blob, client)
        return entry.offset, entry.size

    async def pin(self, blob: int, client: Hashable) -> tuple[int, int]:
        """Return the blob's place and size, which hold until it is unpinned.

        With the arena full of pins, a spilled blob is read where it lies.
        """
        pins = self._count_pin(blob, client)
        loaded = False
        try:
            while self._pins_of.get(client) is pins:
                entry = self._blobs.get(blob)
                if entry is not None and blob in self._unsealed:
                    await entry.sealed.wait()
                elif entry is not None and entry.offset is not None:
                    return entry.offset, entry.size
                elif entry is not None and entry.position is not None and loaded:
                    return ON_DISK + entry.position, entry.size
                else:
                    await self._load(blob)
                    loaded = True
        except BaseException:
            if self._pins_of.get(client) is pins:
                self.unpin(blob, client)
            raise
        raise ObjectLostError("The object's reader left while it waited.")

    def unpin(self, blob: int, client: Hashable) -> None:
        pins = self._pins_of.get(client)
        if pins and blob in pins:
            _subtract(pins, blob, 1)
            _subtract(self._pins, blob, 1)
            self._settle(blob)

    def free(self, blob: int) -> None:
        self._holders.pop(blob, None)
        self._freed.add(blob)
        self._settle(blob)

    def forget_client(self, client: Hashable) -> None:
        for blob, count in self._pins_of.pop(client, Counter()).items():
            _subtract(self._pins, blob, count)
            self._settle(blob)
        for blob in [blob for blob, entry in self._unsealed.items() if entry.writer == client]:
            self._drop(blob)
        for blob in [blob for blob, holder in self._holders.items() if holder == client]:
            self.free(blob)
        if isinstance(client, int):
            self._slots.forget_client(client)
            self._progress.set()

    async def preload(self, blob: int) -> None:
        """Bring a blob from elsewhere for a reader to come. It is not pinned, so it may be spilled."""
        if blob not in self._blobs:
            await self._load(blob)

    @property
    def unpinned_room(self) -> int:
        return self.capacity - self._pinned_bytes()

    def holds(self, blob: int) -> bool:
        return blob in self._blobs

    def view(self, offset: int, size: int) -> memoryview:
        """The bytes of a blob that the agent itself has allocated or pinned."""
        if offset >= ON_DISK:
            return self._spill.view(offset - ON_DISK, size)
        return self._arena.view(offset, size)

    @property
    def spill_fd(self) -> int:
        """Exists once a blob has been on disk."""
        return self._spill.fileno()

    def stats(self) -> dict[str, int]:
        """Sizes are bytes."""
        return {
            "capacity": self.capacity,
            "used": self._arena.used - self._slots.idle_bytes(),
            "pinned": self._pinned_bytes(),
            "spilled": sum(entry.size for entry in self._blobs.values() if entry.position is not None),
            "objects": len(self._blobs) + self._slots.count_taken(),
            **self._totals,
        }

    def abandon(self) -> None:
        """Call as the agent ends. Arrays that outlive it keep their own memory and disk, and no more."""
        for timer in (self._cooling, self._reclaiming):
            if timer is not None:
                timer.cancel()
        self._slots.close()
        written = list(self._unsealed.values())  # A program may have built an array in one.
        ranges = [(e.offset, e.size) for e in written if e.offset is not None]
        claims.abandon(self.fd, [*self._pinned_ranges().items(), *ranges])
        if self._spill.exists:
            used = [*written, *(self._blobs[blob] for blob in self._pins if blob in self._blobs)]
            claims.abandon(self.spill_fd, [(e.position, e.size) for e in used if e.position is not None])

    def close(self) -> None:
        self.abandon()
        self._arena.close()
        self._spill.close()

    def _count_pin(self, blob: int, client: Hashable) -> Counter[int]:
        pins = self._pins_of.get(client)
        if pins is None:
            pins = self._pins_of[client] = Counter()
        pins[blob] += 1
        self._pins[blob] += 1
        self._spillable.pop(blob, None)
        return pins

    def _add_from_slot(self, blob: int, place: claims.Range) -> None:
        offset, size = place
        self._blobs[blob] = _Blob(size, None, asyncio.Event(), offset)
        self._settle(blob)

    def _add_adopted(self, blob: int, place: claims.Range, holder: int) -> None:
        self._add_from_slot(blob, place)
        self._holders[blob] = holder
        self.on_adopted(blob, holder)

    def _pinned_ranges(self) -> dict[int, int]:
        entries = (self._blobs.get(blob) for blob in self._pins)
        pinned = {e.offset: whole_pages(e.size) for e in entries if e is not None and e.offset is not None}
        return pinned | self._slots.being_read()

    def _pinned_bytes(self) -> int:
        """What cannot leave the arena, because some process is reading it."""
        return sum(self._pinned_ranges().values()) + sum(size for _, size in self._arena.lingering)

    def _could_fit(self, size: int) -> bool:
        return self._arena.shortfall(size) <= 0 or self._pinned_bytes() + size <= self.capacity

    def _settle(self, blob: int) -> None:
        """Drop the blob or make it spillable, if nothing is using it."""
        entry = self._blobs.get(blob)
        if blob in self._pins or blob in self._unsealed or blob in self._loading or (entry and entry.copying):
            return
        if blob in self._freed:
            self._freed.remove(blob)
            if entry is not None:
                self._drop(blob)
        elif entry is not None and entry.offset is not None:
            self._spillable[blob] = entry
            self._note_progress()

    def _drop(self, blob: int) -> None:
        entry = self._blobs.pop(blob)
        self._spillable.pop(blob, None)
        self._unsealed.pop(blob, None)
        entry.sealed.set()
        if self._slots.recycle(blob):
            entry.offset = None
            self._note_progress()
        self._free_room_of(entry)
        self._settle(blob)

    def _free_room_of(self, entry: _Blob) -> None:
        if entry.offset is not None:
            self._give_back(entry.offset, entry.size)
        if entry.position is not None:
            discarding = self._loop.run_in_executor(None, self._spill.discard, entry.position, entry.size)
            discarding.add_done_callback(lambda _: self._after_freeing())

    def _give_back(self, offset: int, size: int) -> None:
        self._arena.give_back(offset, size)
        self._after_freeing()

    def _after_freeing(self) -> None:
        self._note_progress()
        self._set_timers()

    def _set_timers(self) -> None:
        if self._cooling is None and self._arena.warm:
            self._cooling = self._loop.call_later(COOL_AFTER, self._cool)
        if self._reclaiming is None and (self._arena.lingering or self._spill.lingering):
            self._reclaiming = self._loop.call_later(RECLAIM_EVERY, self._reclaim)

    def _reclaim(self) -> None:
        self._reclaiming = None
        self._arena.reclaim()
        if self._spill.lingering:
            self._loop.run_in_executor(None, self._spill.reclaim).add_done_callback(
                lambda _: self._set_timers()
            )
        self._set_timers()

    def _note_progress(self) -> None:
        self._progress_at = self._loop.time()
        self._progress.set()

    async def _await_progress(self, deadline: float) -> None:
        self._progress.clear()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._progress.wait(), deadline - self._loop.time())

    def _cool(self) -> None:
        delay = self._progress_at + COOL_AFTER - self._loop.time()
        if delay <= 0:
            self._arena.cool(_COOL_STEP)
        self._cooling = self._loop.call_later(max(delay, 0.001), self._cool) if self._arena.warm else None

    async def _place(self, blob: int, entry: _Blob) -> int:
        try:
            place = await self._find_place_patiently(entry)
        except BaseException:
            if self._blobs.get(blob) is entry:
                self._drop(blob)
            raise
        if place < ON_DISK:
            entry.offset, entry.placed_at = place, self._loop.time()
        else:
            entry.position = place - ON_DISK
            self._totals["spilled_total"] += entry.size
        if self._blobs.get(blob) is not entry:
            self._free_room_of(entry)
            raise ObjectLostError("The object's writer left while it waited for room.")
        return place

    async def _find_place_patiently(self, entry: _Blob) -> int:
        """With the disk full too, wait for garbage to be collected and for releases on their way."""
        with contextlib.suppress(OSError):
            return await self._find_place(entry.size, entry.writer)
        await self._garbage.collect(entry.writer)
        deadline = self._loop.time() + PATIENCE
        while True:
            try:
                return await self._find_place(entry.size, entry.writer)
            except OSError as error:
                if self._loop.time() >= deadline:
                    raise self._out_of_disk(error) from None
            await self._await_progress(deadline)

    async def _find_place(self, size: int, writer: Hashable) -> int:
        """In the arena if spilling or collecting garbage makes room there, and otherwise on the disk."""
        if size <= self.capacity:
            offset = await self._take(size)
            if offset is None and self._garbage.is_due():
                readers = {
                    *(client for client, pins in self._pins_of.items() if pins),
                    *self._slots.readers(),
                }
                await self._garbage.collect(writer, readers)
                if (offset := await self._take(size)) is None:
                    self._garbage.back_off()
            if offset is not None:
                return offset
        self._garbage.collect_now_and_then()
        return ON_DISK + await asyncio.to_thread(self._spill.set_aside, size)

    async def _take(self, size: int) -> int | None:
        """Room in the arena, after spilling what it takes. None if too much of it is being read."""
        async with self._making_room:  # In order, so that small objects cannot starve a large one.
            self._arena.reclaim()
            while (shortfall := self._shortfall_without_slots(size)) > 0:
                if victims := self._choose_victims(shortfall):
                    self._garbage.collect_now_and_then()
                    await asyncio.shield(self._evict(victims))
                    continue
                # What is being written can be spilled once it is sealed, but its writer may be suspended.
                deadline = max((e.placed_at for e in self._unsealed.values()), default=0.0) + PATIENCE
                if self._loop.time() >= deadline or not self._could_fit(size):
                    return None
                await self._await_progress(deadline)
            return self._arena.take(size)

    def _shortfall_without_slots(self, size: int) -> int:
        if self._arena.shortfall(size) > 0:
            self._slots.take_charge()
        return self._arena.shortfall(size)

    def _choose_victims(self, shortfall: int) -> dict[int, _Blob]:
        """The next batch to spill, or none if spilling everything would not be enough."""
        for blob in self._slots.take_recently_read():
            if blob in self._spillable:
                self._spillable.move_to_end(blob)
        victims, found, being_read = {}, 0, self._slots.being_read()
        for blob, entry in self._spillable.items():
            if entry.offset in being_read:
                continue
            if found < _SPILL_BATCH:
                victims[blob] = entry
            found += whole_pages(entry.size)
            if found >= shortfall:
                break
        else:
            return {}
        victims = {blob: entry for blob, entry in victims.items() if self._slots.withdraw(blob)}
        for blob, entry in victims.items():
            del self._spillable[blob]
            entry.copying = True
        return victims

    async def _evict(self, victims: dict[int, _Blob]) -> None:
        unwritten = [entry for entry in victims.values() if entry.position is None]
        try:
            if unwritten:
                await asyncio.to_thread(self._write_out, unwritten)
        finally:
            self._totals["spilled_total"] += sum(e.size for e in unwritten if e.position is not None)
            for blob, entry in victims.items():
                entry.copying = False
                if entry.position is not None and entry.offset is not None and blob not in self._pins:
                    self._give_back(entry.offset, entry.size)
                    entry.offset = None
                self._settle(blob)

    def _out_of_disk(self, error: OSError) -> OutOfDiskError:
        return OutOfDiskError(
            f"The object store's {_amount(self.capacity)} is full, and spilling to {self._spill.directory} "
            f"failed: {files.reason_of(error)}. Drop references that are no longer needed, free that disk, "
            "choose another with object_spilling_directory, or raise object_store_memory."
        )

    def _write_out(self, entries: list[_Blob]) -> None:
        for entry in entries:
            assert entry.offset is not None
            entry.position = self._spill.write(self._arena.view(entry.offset, entry.size))

    async def _load(self, blob: int) -> None:
        """Bring a blob into the arena, once for all who ask."""
        if blob not in self._loading:
            task = self._loading[blob] = asyncio.create_task(self._restore_or_fetch(blob))
            task.add_done_callback(lambda _: task.cancelled() or task.exception())  # All may have left.
        await asyncio.shield(self._loading[blob])

    async def _restore_or_fetch(self, blob: int) -> None:
        try:
            if blob not in self._blobs:
                await self._fetch(blob)
                if blob not in self._blobs:
                    raise ObjectLostError("The object is no longer in any node's store.")
            elif (entry := self._blobs[blob]).position is not None and self._could_fit(entry.size):
                with contextlib.suppress(OSError):  # Nothing else could be spilled, so it is read in place.
                    await self._restore(entry)
        finally:
            del self._loading[blob]
            self._settle(blob)

    async def _restore(self, entry: _Blob) -> None:
        assert entry.position is not None
        if (offset := await self._take(entry.size)) is None:
            return
        try:
            target = self._arena.view(offset, entry.size)
            await asyncio.to_thread(files.read_at, self.spill_fd, entry.position, target)
        except MemoryError:  # Under `ulimit -v`. Its reader may have the room to map it.
            self._give_back(offset, entry.size)
            return
        except OSError as error:
            self._give_back(offset, entry.size)
            raise ObjectLostError(
                f"The object was spilled to {self._spill.directory} and is unreadable: {error.strerror}."
            ) from None
        entry.offset = offset
        self._totals["restored_total"] += entry.size


def _subtract(counts: Counter[int], blob: int, count: int) -> None:
    counts[blob] -= count
    if not counts[blob]:
        del counts[blob]


def _amount(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
