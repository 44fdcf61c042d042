import gc
import os
from pathlib import Path

import numpy as np
import psutil
import pytest

import aliquot
from aliquot._client import current
from tests.cluster.machines import Machine
from tests.store.figures import stored
from tests.support import eventually, run_script

MB = 1_000_000
last_arena = {}  # Arrays that earlier tests still hold keep other arenas open.

call = aliquot.remote(lambda function, *args: function(*args))


def arena_bytes():
    """The memory behind the arena of the last runtime, as the kernel counts it."""
    for path in Path("/proc/self/fd").iterdir():
        if (
            path.exists()
            and path.stat().st_ino == last_arena["inode"]
            and "aliquot-objects" in os.readlink(path)
        ):
            return path.stat().st_blocks * 512
    raise AssertionError("no arena is open")


def spilled_bytes(folder):
    for process in psutil.Process().children():
        for name in os.listdir(f"/proc/{process.pid}/fd"):
            path = f"/proc/{process.pid}/fd/{name}"
            if os.path.exists(path) and os.readlink(path).startswith(str(folder)):
                return os.stat(path).st_blocks * 512
    return 0


def file_behind(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return line
    raise AssertionError("the array is nowhere")


@pytest.fixture
def start(start):
    def start_and_note_arena(**options):
        start(**options)
        last_arena["inode"] = os.fstat(current.client().values.blobs._arena._file.fd).st_ino

    return start_and_note_arena


@pytest.fixture
def spill(start, tmp_path):
    """The spill folder of a runtime with a store of 20 MB."""
    start(object_store_memory=20 * MB, object_spilling_directory=str(tmp_path / "spill"))
    return tmp_path / "spill"


def test_eight_readers_cost_one_copy(start):
    @aliquot.remote
    class Reader:
        def read(self, box):
            def private():
                memory = psutil.Process().memory_info()
                return memory.rss - memory.shared

            np.ones(1).sum()
            before = private()
            self.array = aliquot.get(box[0])
            return int(self.array.sum()), private() - before

    start(preload=["numpy"])
    ref = aliquot.put(np.ones(10 * MB, np.int64))
    readers = [Reader.remote() for _ in range(8)]
    totals, growths = zip(*aliquot.get([reader.read.remote([ref]) for reader in readers]), strict=True)
    assert totals == (10 * MB,) * 8
    assert max(growths) < 8 * MB
    assert arena_bytes() < 81 * MB


def test_ten_times_the_store_passes_through_with_flat_memory_and_no_spill(spill):
    for number in range(100):
        doubled = call.remote(lambda array: array * 2, np.full(MB, number, np.uint8))
        assert aliquot.get(doubled)[-1] == number * 2
    assert arena_bytes() < 12 * MB
    assert spilled_bytes(spill) == 0


def test_live_objects_past_the_store_spill_come_back_all_at_once_and_are_freed(spill):
    refs = [call.remote(np.full, 3 * MB, number, np.uint8) for number in range(20)]
    assert [(array[0], array[-1]) for array in aliquot.get(refs)] == [(n, n) for n in range(20)]
    assert arena_bytes() <= 21 * MB
    assert spilled_bytes(spill) >= 40 * MB
    assert not os.listdir(spill)
    del refs
    eventually(lambda: spilled_bytes(spill) == 0)


def test_arrays_that_are_kept_may_outgrow_the_store_and_outlive_their_references(spill):
    kept = [aliquot.get(call.remote(np.full, 6 * MB, number, np.uint8))[-10:] for number in range(8)]
    kept.append(aliquot.get(aliquot.put(np.full(30 * MB, 8, np.uint8)))[-10:])  # More than the whole store.

    assert [view.tolist() for view in kept] == [[number] * 10 for number in range(9)]
    assert arena_bytes() <= 21 * MB
    del kept
    eventually(lambda: spilled_bytes(spill) == 0)


def test_cyclic_garbage_here_and_in_a_worker_is_collected_before_the_disk_is_used(spill):
    @aliquot.remote
    class Hoarder:
        def forget(self, array):
            gc.disable()
            cycle = [array]
            cycle.append(cycle)

    hoarder = Hoarder.remote()
    gc.disable()
    try:
        for _ in range(6):
            ref = aliquot.put(np.ones(8 * MB, np.uint8))
            cycle = [ref, aliquot.get(ref), aliquot.get(hoarder.forget.remote(ref))]
            cycle.append(cycle)
            assert "aliquot-objects" in file_behind(cycle[1])
            del ref, cycle
    finally:
        gc.enable()


def test_small_values_that_others_hold_fill_the_store_and_the_disk_and_not_the_head(spill):
    @aliquot.remote
    class Buffer:
        def __init__(self):
            self.refs = []

        def extend(self, refs):
            self.refs += refs

        def ends(self):
            return [value[-1] for value in aliquot.get(self.refs[::100])]

    buffer = Buffer.remote()
    for number in range(8):
        aliquot.get(buffer.extend.remote([aliquot.put(bytes([number]) * 100_000) for _ in range(100)]))

    assert stored()["used"] + stored()["spilled"] > 35 * MB
    assert aliquot.get(buffer.ends.remote()) == list(range(8))
    del buffer
    eventually(lambda: not stored()["objects"])


def test_after_shutdown_an_array_keeps_its_values_and_no_more_of_the_store(spill):
    refs = [aliquot.put(np.full(3 * MB, number, np.uint8)) for number in range(1, 11)]
    kept = aliquot.get(refs[-1])

    aliquot.shutdown()

    assert kept.min() == kept.max() == 10
    assert arena_bytes() < 4 * MB
    del kept
    with pytest.raises(AssertionError, match="no arena is open"):
        arena_bytes()


def test_arrays_in_slots_and_arrays_built_in_the_store_keep_their_values_after_shutdown(spill):
    arrays = [aliquot.get(aliquot.put(np.full(MB, number, np.uint8))) for number in range(3)]
    for number in (3, 4):
        arrays.append(aliquot.util.empty_in_store(2 * MB, np.uint8))
        arrays[-1][:] = number
    aliquot.put(arrays[-1])

    aliquot.shutdown()

    assert [(array.min(), array.max()) for array in arrays] == [(number, number) for number in range(5)]


def test_a_program_that_ends_with_arrays_and_references_in_hand_ends_quietly(tmp_path):
    source = """
        import aliquot, numpy as np
        aliquot.init(num_cpus=0)
        np.kept = kept = aliquot.get(aliquot.put(np.ones(100_000)))
        np.refs = refs = [aliquot.put(kept) for _ in range(3)]
        unsent = aliquot.util.empty_in_store(200_000)
    """
    run = run_script(tmp_path, source)
    assert (run.returncode, run.stderr) == (0, "")


def test_a_store_larger_than_the_address_space_works_and_an_array_past_it_names_the_limit(tmp_path):
    source = """
        import resource, aliquot
        resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
        aliquot.init(num_cpus=1, object_store_memory=8 << 30)
        double = aliquot.remote(lambda data: data * 2)
        print(len(aliquot.get(double.remote(aliquot.put(bytes(500_000))))))
        ref = aliquot.put(bytes(20_000_000))
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 10_000_000, 3 << 30))
        aliquot.get(ref)
    """
    run = run_script(tmp_path, source)
    assert run.stdout == "1000000\n", run.stderr
    assert "MemoryError: An object of 20,0" in run.stderr
    assert "ulimit -v" in run.stderr


def test_a_killed_readers_pin_is_released(spill):
    @aliquot.remote
    class Holder:
        def hold(self, array):
            self.array = array

    holder = Holder.remote()
    aliquot.get(holder.hold.remote(np.ones(15 * MB, np.uint8)))
    aliquot.kill(holder)
    eventually(lambda: stored()["pinned"] == 0)


def test_a_full_disk_is_a_clear_error_and_nothing_is_lost(tmp_path):
    source = """
        import os, aliquot
        aliquot.init(num_cpus=1, object_store_memory=10_000_000)
        refs = []
        try:
            while True:
                refs.append(aliquot.put(bytes([len(refs)]) * 2_000_000))
        except aliquot.exceptions.OutOfDiskError as error:
            print(error)
        print([aliquot.get(ref)[-1] for ref in refs])
    """
    machine = Machine("small", tmp_path)
    try:
        machine.hide(machine.folder / "tmp", size="5m")
        output = machine.check(*machine.script(source))
    finally:
        machine.close()
    assert f"spilling to {machine.folder}/tmp failed: No space left on device" in output
    assert output.endswith("[0, 1, 2, 3, 4, 5]\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda size: np.zeros(size, np.uint8), bytearray], ids=["array", "bytearray"]
)
def test_a_value_over_4_gib_comes_back_whole(start, make):
    size = (4 << 30) + 12345
    if psutil.virtual_memory().available < 3.2 * size:
        pytest.skip("this needs 14 GB of free memory")
    start(object_store_memory=size + 10 * MB)
    value = make(size)
    value[-1] = 7
    assert aliquot.get(call.remote(lambda back: (len(back), back[-1]), value)) == (size, 7)
