"""An array keeps its values when its process forks, leaves or dies, whatever the store does next."""

import errno
import multiprocessing
import os
import signal

import numpy as np
import pytest

from aliquot._node.store.object_store import ObjectStore
from aliquot._store import claims
from aliquot._store.layout import ON_DISK
from aliquot._store.mapping import DetachedError, StoreFile
from aliquot._store.serialization import dumps
from tests.support import eventually

MB = 1 << 20
forking = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


class Node:
    """A store and one client, without the messages between them."""

    def __init__(self, folder, capacity):
        self.store = ObjectStore(capacity, str(folder), None)
        self.on_disk = capacity < MB
        self.fd = self.store.spill_fd if self.on_disk else self.store.fd
        self.file = StoreFile(os.dup(self.fd))
        self._writer = StoreFile(os.dup(self.fd))

    async def put(self, number):
        pickled = dumps(np.full(MB, number, np.uint8))
        self._writer.write(await self.store.allocate(number, pickled.size, "writer") % ON_DISK, pickled)
        self.store.seal(number)

    async def get(self, number):
        await self.put(number)
        place, size = await self.store.pin(number, "client")
        return self.file.read(place % ON_DISK, size, lambda: None)

    async def free_and_reuse(self, *numbers):
        self.store.forget_client("client")
        for number in numbers:
            self.store.free(number)
        for number in range(100, 104):
            await self.put(number)

    def claimed_megabytes(self):
        return sum(claims.is_claimed(self.fd, at, 4096) for at in range(0, 32 * MB, 4096)) * 4096 // MB

    def resident_megabytes(self):
        return os.fstat(self.fd).st_blocks * 512 // MB


@pytest.fixture(params=[32 * MB, 4096], ids=["in memory", "on disk"])
async def node(request, tmp_path):
    node = Node(tmp_path, request.param)
    yield node
    await node.store._loop.shutdown_default_executor()
    node.store.close()


def values_of(array):
    return np.unique(array).tolist()


def fork_reader(array, first=lambda: None):
    """Return a function that has a forked child say what `array` holds, and end."""
    ours, theirs = forking.Pipe()

    def read():
        first()
        theirs.send("ready")
        theirs.recv()
        theirs.send(values_of(array))

    child = forking.Process(target=read, daemon=True)
    child.start()
    ours.recv()

    def ask():
        ours.send("read")
        child.join()
        return ours.recv()

    return ask


def close_store_files():
    for name in os.listdir("/proc/self/fd"):
        if os.path.isfile(f"/proc/self/fd/{name}") and not os.stat(int(name)).st_nlink and int(name) > 2:
            os.close(int(name))


async def test_a_forked_child_keeps_its_array_until_it_ends_though_it_closes_its_files(node):
    ask = fork_reader(await node.get(1), first=close_store_files)
    await node.free_and_reuse(1)

    assert node.claimed_megabytes() == 1
    assert ask() == [1]
    assert node.claimed_megabytes() == 0


async def test_a_grandchild_keeps_its_array_when_the_process_between_is_killed(node):
    def fork_and_die():
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        theirs.recv()
        theirs.send(values_of(array))

    array, (ours, theirs) = await node.get(1), forking.Pipe()
    child = forking.Process(target=fork_and_die)
    child.start()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    await node.free_and_reuse(1)
    ours.send("read")

    assert ours.recv() == [1]
    child.join()
    eventually(lambda: node.claimed_megabytes() == 0)


async def test_after_leaving_a_process_keeps_its_arrays_and_gives_back_those_that_it_drops(node):
    arrays = [await node.get(number) for number in range(4)]
    node.file.detach()
    await node.free_and_reuse(*range(4))

    assert [values_of(array) for array in arrays] == [[0], [1], [2], [3]]
    del arrays[:2]
    assert node.claimed_megabytes() == 2
    ask = fork_reader(arrays[0])
    arrays.clear()
    assert ask() == [2]
    with pytest.raises(DetachedError):
        node.file.read(0, MB, lambda: None)


async def test_room_that_was_claimed_is_used_again_once_the_claim_ends(tmp_path):
    node = Node(tmp_path, 3 * MB // 2)
    array = await node.get(1)
    node.file.detach()
    node.store.forget_client("client")
    node.store.free(1)

    assert await node.store.allocate(2, MB, "writer") >= ON_DISK
    del array
    assert await node.store.allocate(3, MB, "writer") == 0
    node.store.close()


async def test_a_dead_store_keeps_only_what_is_still_read(node):
    arrays = [await node.get(number) for number in range(4)]
    node.file.detach()
    await node.free_and_reuse(*range(4))

    node.store.abandon()

    assert node.resident_megabytes() == 4
    del arrays[1:]
    assert node.resident_megabytes() <= 2
    assert values_of(arrays[0]) == [0]


async def test_a_store_that_ends_under_a_connected_reader_leaves_its_arrays(node):
    array = await node.get(1)
    await node.put(2)

    node.store.abandon()

    assert (values_of(array), node.resident_megabytes()) == ([1], 1)


async def test_a_store_that_ends_leaves_what_a_program_has_built_and_not_sent(node):
    place = await node.store.allocate(1, MB, "client")
    array = np.frombuffer(node.file.map_for_writing(place % ON_DISK, MB, lambda: None), np.uint8)
    array[:] = 1

    node.store.abandon()

    assert values_of(array) == [1]


async def test_without_file_locks_the_arrays_are_copied_instead(node, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(claims, "_lock", refuse)
    array = await node.get(1)
    ask = fork_reader(array)
    await node.free_and_reuse(1)

    assert ask() == values_of(array) == [1]


def test_scattered_ranges_are_covered_by_few_locks():
    ranges = [(number * number * 8192, 100) for number in range(5000)]
    merged = claims._merged(ranges)

    assert len(merged) <= claims._MOST_LOCKS
    assert all(
        any(start <= at and at + 100 <= start + size for start, size in merged) for at, _ in ranges[::50]
    )
