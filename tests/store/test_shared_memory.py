import os

import numpy as np
import psutil
import pytest

import aliquot
from aliquot.exceptions import ObjectStoreFullError
from tests.cluster.machines import Machine
from tests.support import eventually

MB = 1_000_000

call = aliquot.remote(lambda function, *args: function(*args))


def arena_bytes():
    """The memory behind this process's arena, as the kernel counts it."""
    for name in os.listdir("/proc/self/fd"):
        path = f"/proc/self/fd/{name}"
        if os.path.exists(path) and "aliquot-objects" in os.readlink(path):
            return os.stat(path).st_blocks * 512
    raise AssertionError("no arena is open")


def spilled_bytes(folder):
    for process in psutil.Process().children():
        for name in os.listdir(f"/proc/{process.pid}/fd"):
            path = f"/proc/{process.pid}/fd/{name}"
            if os.path.exists(path) and os.readlink(path).startswith(str(folder)):
                return os.stat(path).st_blocks * 512
    return 0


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


def test_a_view_outlives_its_reference_and_holds_its_room_until_it_goes(spill):
    view = aliquot.get(aliquot.put(np.full(15 * MB, 7, np.uint8)))[-10:]
    with pytest.raises(ObjectStoreFullError, match="being read"):
        aliquot.put(bytes(15 * MB))
    assert view.tolist() == [7] * 10
    del view
    assert len(aliquot.get(aliquot.put(bytes(15 * MB)))) == 15 * MB


def test_a_killed_readers_pin_is_released(spill):
    @aliquot.remote
    class Holder:
        def hold(self, array):
            self.array = array

    holder = Holder.remote()
    aliquot.get(holder.hold.remote(np.ones(15 * MB, np.uint8)))
    aliquot.kill(holder)
    assert len(aliquot.get(aliquot.put(bytes(15 * MB)))) == 15 * MB


def test_a_result_larger_than_the_store_is_an_error_in_the_caller(spill):
    with pytest.raises(ObjectStoreFullError, match="larger than the whole object store"):
        aliquot.get(call.remote(bytes, 30 * MB))


def test_a_reference_inside_an_exception_still_works(spill):
    def fail():
        raise ValueError(aliquot.put(bytes(MB)))

    with pytest.raises(ValueError) as caught:
        aliquot.get(call.remote(fail))
    assert len(aliquot.get(caught.value.args[0])) == MB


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
