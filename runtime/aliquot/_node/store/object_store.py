"""The node's large objects: where each lies, who is reading it, and which to spill next."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from aliquot._node.store.arena import Arena
from aliquot._node.store.extents import whole_pages
from aliquot._node.store.spill import SpillFile
from aliquot._store.layout import ON_DISK
from aliquot.exceptions import ObjectLostError, ObjectStoreFullError, OutOfDiskError

PATIENCE = 2.0  # Seconds that a full store waits with nothing released, for releases that are on their way.
WRITER_PATIENCE = 30.0  # The same while an object is being written, since it can be spilled once sealed.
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


class ObjectStore:
    """Blobs are written once, sealed, and then read under a pin. Use it from one event loop."""

    def __init__(
        self, capacity: int, spill_directory: str | None, fetch: Callable[[int], Awaitable[None]]
    ) -> None:
        """`fetch(blob)` must allocate and seal a blob that is elsewhere, or raise."""
        self._arena = Arena(capacity)
        self._spill = SpillFile(spill_directory)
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
        self._progress = asyncio.Event()
        self._progress_at = 0.0
        self._cooling: asyncio.TimerHandle | None = None
        self._totals: Counter[str] = Counter(spilled_total=0, restored_total=0)

    async def allocate(self, blob: int, size: int, client: Hashable) -> int:
        """Return the offset at which `client` is to write the blob."""
        if size > self.capacity:
            raise ObjectStoreFullError(
                f"An object of {_amount(size)} is larger than the whole object store, which holds "
                f"{_amount(self.capacity)}. Split it, or raise object_store_memory."
            )
        if blob in self._blobs:
            raise ValueError(f"Blob {blob:x} is already in the store.")
        entry = self._blobs[blob] = self._unsealed[blob] = _Blob(size, client, asyncio.Event())
        try:
            offset = await self._take(size)
        except BaseException:
            if self._blobs.get(blob) is entry:
                self._drop(blob)
            raise
        if self._blobs.get(blob) is not entry:
            self._give_back(offset, size)
            raise ObjectLostError("The object's writer left while it waited for room.")
        entry.offset = offset
        return offset

    async def allocate_anywhere(self, blob: int, size: int, client: Hashable) -> int:
        """As `allocate`, for a copy that must be had: with the arena full of pins, it goes to disk."""
        if self._could_fit(size):
            with contextlib.suppress(ObjectStoreFullError):
                return await self.allocate(blob, size, client)
        try:
            position = await asyncio.to_thread(self._spill.set_aside, size)
        except OSError as error:
            raise self._out_of_disk(error) from None
        self._blobs[blob] = self._unsealed[blob] = _Blob(size, client, asyncio.Event(), position=position)
        return ON_DISK + position

    def seal(self, blob: int) -> None:
        if entry := self._unsealed.pop(blob, None):
            entry.sealed.set()
            self._settle(blob)

    async def pin(self, blob: int, client: Hashable) -> tuple[int, int]:
        """Return the blob's offset and size, which hold until it is unpinned.

        With the arena full of pins, a spilled blob is read where it lies: see `ON_DISK`.
        """
        pins = self._pins_of.setdefault(client, Counter())
        pins[blob] += 1
        self._pins[blob] += 1
        self._spillable.pop(blob, None)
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
        self._freed.add(blob)
        self._settle(blob)

    def forget_client(self, client: Hashable) -> None:
        for blob, count in self._pins_of.pop(client, Counter()).items():
            _subtract(self._pins, blob, count)
            self._settle(blob)
        for blob in [blob for blob, entry in self._unsealed.items() if entry.writer == client]:
            self._drop(blob)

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
            "used": self._arena.used,
            "pinned": self._pinned_bytes(),
            "spilled": sum(entry.size for entry in self._blobs.values() if entry.position is not None),
            "objects": len(self._blobs),
            **self._totals,
        }

    def close(self) -> None:
        if self._cooling is not None:
            self._cooling.cancel()
        self._arena.close()
        self._spill.close()

    def _pinned_bytes(self) -> int:
        entries = (self._blobs.get(blob) for blob in self._pins)
        return sum(
            whole_pages(entry.size) for entry in entries if entry is not None and entry.offset is not None
        )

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
        if entry.offset is not None:
            self._give_back(entry.offset, entry.size)
        if entry.position is not None:
            asyncio.get_running_loop().run_in_executor(None, self._spill.discard, entry.position, entry.size)
        self._settle(blob)

    def _give_back(self, offset: int, size: int) -> None:
        self._arena.give_back(offset, size)
        self._note_progress()
        if self._cooling is None:
            self._cooling = asyncio.get_running_loop().call_later(COOL_AFTER, self._cool)

    def _note_progress(self) -> None:
        self._progress_at = asyncio.get_running_loop().time()
        self._progress.set()

    def _cool(self) -> None:
        loop = asyncio.get_running_loop()
        delay = self._progress_at + COOL_AFTER - loop.time()
        if delay <= 0:
            self._arena.cool(_COOL_STEP)
        self._cooling = loop.call_later(max(delay, 0.001), self._cool) if self._arena.warm else None

    async def _take(self, size: int) -> int:
        if self._arena.shortfall(size) <= 0 and not self._making_room.locked():
            return self._arena.take(size)
        asked_at = asyncio.get_running_loop().time()
        async with self._making_room:  # In order, so that small objects cannot starve a large one.
            while (shortfall := self._arena.shortfall(size)) > 0:
                if victims := self._choose_victims(shortfall):
                    await asyncio.shield(self._evict(victims))
                else:
                    await self._await_progress(size, asked_at)
            return self._arena.take(size)

    async def _await_progress(self, size: int, asked_at: float) -> None:
        being_written = any(e.offset is not None for e in self._unsealed.values())
        deadline = max(asked_at, self._progress_at) + (WRITER_PATIENCE if being_written else PATIENCE)
        remaining = deadline - asyncio.get_running_loop().time()
        if remaining <= 0:
            raise ObjectStoreFullError(
                f"There is no room for an object of {_amount(size)}: {_amount(self._pinned_bytes())} of the "
                f"object store's {_amount(self.capacity)} is being read and cannot be spilled. Delete or "
                "copy the arrays that `get` returned, or raise object_store_memory."
            )
        self._progress.clear()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._progress.wait(), remaining)

    def _choose_victims(self, shortfall: int) -> dict[int, _Blob]:
        """The next batch to spill, or none if spilling everything would not be enough."""
        victims, found = {}, 0
        for blob, entry in self._spillable.items():
            if found < _SPILL_BATCH:
                victims[blob] = entry
            found += whole_pages(entry.size)
            if found >= shortfall:
                break
        else:
            return {}
        for blob, entry in victims.items():
            del self._spillable[blob]
            entry.copying = True
        return victims

    async def _evict(self, victims: dict[int, _Blob]) -> None:
        unwritten = [entry for entry in victims.values() if entry.position is None]
        try:
            if unwritten:
                await asyncio.to_thread(self._write_out, unwritten)
        except OSError as error:
            raise self._out_of_disk(error) from None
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
            f"failed: {error.strerror}. Drop references that are no longer needed, free that disk, choose "
            "another with object_spilling_directory, or raise object_store_memory."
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
                with contextlib.suppress(ObjectStoreFullError, OutOfDiskError):
                    await self._restore(entry)
        finally:
            del self._loading[blob]
            self._settle(blob)

    async def _restore(self, entry: _Blob) -> None:
        assert entry.position is not None
        offset = await self._take(entry.size)
        try:
            target = self._arena.view(offset, entry.size)
            await asyncio.to_thread(self._spill.read_into, target, entry.position)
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
