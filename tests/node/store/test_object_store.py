import asyncio
import errno
import os
import random

import pytest

from aliquot._node.store import object_store
from aliquot._node.store.extents import Extents
from aliquot._node.store.object_store import ObjectStore
from aliquot._store import files
from aliquot._store.layout import ON_DISK
from aliquot.exceptions import ObjectLostError, OutOfDiskError

MB = 1 << 20


@pytest.fixture
async def store(tmp_path, monkeypatch):
    async def fetch(blob):
        store.fetched.append(blob)
        await asyncio.sleep(0)
        if blob != 200:
            raise ObjectLostError("nowhere")
        await put(store, blob, MB)

    monkeypatch.setattr(object_store, "PATIENCE", 0.05)
    store = ObjectStore(4 * MB, str(tmp_path), fetch)
    store.fetched = []
    yield store
    await asyncio.get_running_loop().shutdown_default_executor()
    store.close()


async def put(store, blob, size):
    offset = await store.allocate(blob, size, "writer")
    store.view(offset, size)[:] = bytes([blob % 256]) * size
    store.seal(blob)
    return offset


async def is_intact(store, blob):
    offset, size = await store.pin(blob, "reader")
    await asyncio.sleep(0)
    intact = store.view(offset, size).tobytes() == bytes([blob % 256]) * size
    store.unpin(blob, "reader")
    return intact


def resident(store):
    return os.fstat(store.fd).st_blocks * 512


def test_extents_agree_with_a_set_of_points():
    rng, extents, points = random.Random(0), Extents(), set()
    for _ in range(3000):
        start, size = rng.randrange(60), rng.randrange(1, 8)
        span = set(range(start, start + size))
        if span & points or rng.random() < 0.2:
            extents.discard(start, size)
            points -= span
        else:
            extents.add(start, size)
            points |= span
        fits = [point for point in sorted(points) if points >= set(range(point, point + size))]
        assert (extents.total, extents.first_fit(size)) == (len(points), fits[0] if fits else None)


async def test_freed_pages_are_reused(store):
    offset = await put(store, 1, MB)
    store.free(1)
    assert await put(store, 2, MB) == offset


async def test_freed_pages_go_back_to_the_system_after_a_quiet_spell(store, monkeypatch):
    monkeypatch.setattr(object_store, "COOL_AFTER", 0.01)
    await put(store, 1, MB)
    await put(store, 2, MB)
    store.free(1)
    while resident(store) > MB:
        await asyncio.sleep(0.01)
    assert await is_intact(store, 2)


async def test_live_objects_past_the_capacity_spill_to_no_named_file_and_come_back(store, tmp_path):
    for blob in range(20):
        await put(store, blob, MB - blob)
    assert [await is_intact(store, blob) for blob in range(20)] == [True] * 20
    assert resident(store) <= store.capacity
    assert not os.listdir(tmp_path)


async def test_pins_scattered_through_the_arena_do_not_refuse_what_fits(store):
    for blob in range(4):
        await put(store, blob, MB)
    await store.pin(1, "reader")
    await store.pin(3, "reader")
    await put(store, 9, 2 * MB)
    assert resident(store) <= store.capacity
    assert all([await is_intact(store, blob) for blob in (1, 3, 9)])


async def test_an_object_larger_than_the_store_goes_to_disk_and_spills_nothing(store):
    await put(store, 1, MB)
    assert await put(store, 2, 5 * MB) >= ON_DISK
    assert await is_intact(store, 2)
    assert store.stats()["used"] == MB


async def test_a_store_full_of_pins_carries_on_from_disk(store):
    await put(store, 1, 3 * MB)
    await store.pin(1, "reader")
    assert await put(store, 2, 2 * MB) >= ON_DISK
    store.forget_client("reader")
    assert await put(store, 3, 2 * MB) < ON_DISK
    assert all([await is_intact(store, blob) for blob in (1, 2, 3)])


async def test_a_writer_that_never_finishes_holds_up_nobody(store):
    await store.allocate(1, 3 * MB, "suspended")
    assert await put(store, 2, 2 * MB) >= ON_DISK


async def test_with_the_disk_full_a_release_on_its_way_is_awaited(store, monkeypatch):
    def full(*_):
        loop.call_soon_threadsafe(store.free, 1)
        loop.call_soon_threadsafe(store.forget_client, "reader")
        raise OSError(errno.ENOSPC, "No space left on device")

    loop = asyncio.get_running_loop()
    monkeypatch.setattr(os, "posix_fallocate", full)
    await put(store, 1, 3 * MB)
    await store.pin(1, "reader")
    assert await put(store, 2, 2 * MB) < ON_DISK


async def test_a_file_size_limit_is_named_when_it_stops_spilling(store, monkeypatch):
    def too_large(*_):
        raise OSError(errno.EFBIG, "File too large")

    monkeypatch.setattr(files, "file_size_limit", lambda: 4 * MB)
    monkeypatch.setattr(os, "posix_fallocate", too_large)
    with pytest.raises(OutOfDiskError, match="`ulimit -f` limits a file to 4,194,304 bytes"):
        await store.allocate(1, 5 * MB, "writer")


async def test_a_spill_folder_that_cannot_be_used_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"cannot spill to .*file/below.*object_spilling_directory"):
        ObjectStore(MB, str(tmp_path / "file" / "below"), None)


async def test_more_than_the_capacity_can_be_read_at_once(store):
    for blob in range(10):
        await put(store, blob, MB)
    store.view(await store.allocate(10, 5 * MB, "peer"), MB)[:] = bytes([10]) * MB
    store.seal(10)
    views = [store.view(*await store.pin(blob, "reader")) for blob in range(11)]
    assert [view[MB - 1] for view in views] == list(range(11))
    assert resident(store) <= store.capacity


async def test_a_full_disk_is_an_error_that_loses_nothing(store, monkeypatch, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    await put(store, 1, 3 * MB)
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(OutOfDiskError, match=f"{tmp_path} failed: No space left"):
        await put(store, 2, 2 * MB)
    assert await is_intact(store, 1)
    assert store.stats()["objects"] == 1


async def test_a_free_waits_for_the_last_pin(store):
    await put(store, 1, MB)
    await store.pin(1, "reader")
    await store.pin(1, "reader")
    store.free(1)
    store.unpin(1, "reader")
    store.unpin(1, "someone else")
    assert store.stats()["used"] == MB
    store.unpin(1, "reader")
    assert store.stats()["used"] == 0


async def test_a_free_waits_for_the_writer(store):
    await store.allocate(1, MB, "writer")
    store.free(1)
    assert store.stats()["used"] == MB
    store.seal(1)
    assert store.stats()["used"] == 0


async def test_a_dead_writers_allocation_is_dropped_and_its_reader_told(store):
    await store.allocate(1, MB, "writer")
    reading = asyncio.create_task(store.pin(1, "reader"))
    await asyncio.sleep(0)
    store.forget_client("writer")
    with pytest.raises(ObjectLostError):
        await reading
    assert store.stats()["used"] == 0


async def test_an_absent_object_is_fetched_once_for_all_who_ask(store):
    assert await asyncio.gather(*(is_intact(store, 200) for _ in range(5))) == [True] * 5
    assert store.fetched == [200]


async def test_concurrent_writers_and_readers_see_only_their_own_bytes(store):
    async def churn(first):
        rng = random.Random(first)
        for blob in range(first, first + 30):
            await put(store, blob, rng.randrange(1, MB))
            assert await is_intact(store, rng.randrange(first, blob + 1))
        for blob in range(first, first + 30):
            store.free(blob)

    await asyncio.gather(*(churn(first) for first in (0, 30, 60)))
    stats = store.stats()
    assert (stats["used"], stats["spilled"], stats["objects"]) == (0, 0, 0)
    assert stats["restored_total"] > 0
