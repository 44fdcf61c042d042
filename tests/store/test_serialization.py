import collections
import ctypes
import gc
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aliquot._core import Region, memfd_create, pack_plain
from aliquot._store import mapping, tensors
from aliquot._store.mapping import StoreFile
from aliquot._store.serialization import (
    INLINE_LIMIT,
    Pickled,
    deregister_serializer,
    dumps,
    loads,
    register_serializer,
)

Point = collections.namedtuple("Point", "x y")
ARENA_SIZE = 64 << 20


class Arena:
    def __init__(self):
        self.fd = memfd_create("test")
        os.ftruncate(self.fd, ARENA_SIZE)
        self.mapping = StoreFile(self.fd, ARENA_SIZE)
        self.releases = []

    def write(self, value):
        pickled = dumps(value)
        self.mapping.write(0, pickled)
        return pickled.size

    def read(self, size):
        return self.mapping.read(0, size, lambda: self.releases.append(size))

    def round_trip(self, value):
        data = dumps(value)
        return loads(data) if isinstance(data, bytes) else self.read(self.write(value))


@pytest.fixture
def arena():
    return Arena()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(
    "value",
    [None, 2**64, -0.0, (1, [2, (3,)]), "\ud800", bytearray(b"a"), Point(1, 2), {(1, 2): {3}}]
    + [kind(b"x" * size) for kind in (bytes, bytearray) for size in (70_000, 300_000)]
    + ["é" * 200_000, list(range(100_000))],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_exactly(arena, value):
    back = arena.round_trip(value)
    assert (type(back), repr(back)) == (type(value), repr(value))


def test_aliasing_and_closures_survive():
    shared = [1]
    first, second, function = loads(dumps((shared, shared, lambda: shared)))
    assert first is second is function()


@pytest.mark.parametrize("make", [bytes, lambda size: np.zeros(size, "u1"), lambda size: "x" * size])
def test_the_inline_limit_decides_the_form(make):
    assert len(dumps(make(INLINE_LIMIT - 200))) <= INLINE_LIMIT
    assert isinstance(dumps(make(INLINE_LIMIT + 1)), Pickled)


def test_large_bytes_are_not_copied_while_pickling():
    data = bytes(1 << 20)
    assert any(part.source is data for part in dumps({"key": data}).parts)


@pytest.mark.parametrize("rows", [0, 4, 30_000])
@pytest.mark.parametrize(
    "shape",
    [
        lambda a: a,
        lambda a: a.T,
        lambda a: a[::-2, 1:],
        lambda a: a[:, 2],
        lambda a: a.astype(">i4"),
        lambda a: a.astype("datetime64[s]"),
        lambda a: a.astype("U3"),
        lambda a: a.astype([("x", "f4"), ("y", "i2")]),
        lambda a: np.broadcast_to(np.float32(3), a.shape),
        lambda a: np.array(7.5),
    ],
)
def test_an_array_comes_back_equal_and_aligned_and_is_writable_if_small(arena, rows, shape):
    array = shape(np.arange(rows * 4).reshape(rows, 4))
    back = arena.round_trip(array)
    assert (back.dtype, back.dtype.type, back.shape) == (array.dtype, array.dtype.type, array.shape)
    assert np.array_equal(back, array)
    assert back.flags.writeable == (array.nbytes <= INLINE_LIMIT)
    assert back.ctypes.data % 64 == 0


def test_a_small_array_is_the_readers_own_wherever_it_lies_in_a_large_value(arena):
    frozen = np.broadcast_to(np.zeros(1000), 1000)
    size = arena.write([np.zeros(200_000), *(np.zeros(1000) for _ in range(30)), frozen])

    large, *small = arena.read(size)
    for array in small:
        array += 1

    assert not large.flags.writeable
    assert not any(array.any() or array.ctypes.data % 64 for array in arena.read(size))


def test_what_a_function_or_class_captures_is_writable_and_what_lies_beside_it_is_not(arena):
    scratch = {"rows": np.zeros(100_000)}

    class Model:
        table = np.zeros(100_000)

    model = Model()
    model.weights = np.zeros(100_000)

    function, back, beside = arena.round_trip((lambda: scratch["rows"], model, np.zeros(100_000)))

    arrays = function(), back.table, back.weights, beside
    assert [array.flags.writeable for array in arrays] == [True, True, False, False]


def test_object_and_masked_arrays_keep_their_kind(arena):
    objects, masked = arena.round_trip((np.array([{}, None]), np.ma.masked_less(np.arange(50_000), 2)))
    assert objects.tolist() == [{}, None]
    assert masked.mask.sum() == 2


def test_an_object_is_released_once_when_its_last_view_goes(arena):
    value = arena.round_trip({"a": np.arange(100_000), "b": np.arange(100_000)})
    view = value["b"][5:10]
    del value
    assert not arena.releases
    del view
    assert len(arena.releases) == 1


def test_an_object_with_no_views_is_released_at_once(arena):
    value = arena.round_trip(bytes(1 << 20))
    assert len(value) == 1 << 20
    assert len(arena.releases) == 1


def test_an_object_that_fails_to_load_is_released_at_once(arena):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(ValueError, match="not a number") as _kept:
        arena.round_trip([np.zeros(100_000), Unloadable()])
    assert len(arena.releases) == 1


@pytest.mark.parametrize("can_tell", [True, False], ids=["with pagemap", "without"])
def test_what_is_written_past_the_read_only_flag_shows_in_no_other_read(arena, can_tell):
    size = arena.write(np.zeros(1_500_000))
    first, second = arena.read(size), arena.read(size)
    if not can_tell:
        arena.mapping._windows.close()

    ctypes.memset(first[-1:].ctypes.data, 255, 8)
    assert (np.isnan(first[-1]), second[-1]) == (True, 0)
    address = first.ctypes.data
    del first

    assert (arena.read(size).ctypes.data, arena.read(size)[-1]) == (address, 0)
    assert arena.read(arena.write(np.ones(1_500_000))).all()


def test_views_cost_no_descriptors(arena):
    size = arena.write(np.zeros(20_000))
    arena.read(size)
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    views = [arena.read(size) for _ in range(2000)]
    assert len(os.listdir("/proc/self/fd")) <= before < len(views)


def test_past_the_limit_on_mappings_reads_are_copies(arena, monkeypatch):
    monkeypatch.setattr(mapping, "_MAX_MAPPINGS", 2)
    size = arena.write(np.arange(20_000))
    views = [arena.read(size) for _ in range(5)]
    assert len(arena.releases) == 3
    assert [view[-1] for view in views] == [19_999] * 5


@pytest.mark.parametrize("length", [6, 200_000])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "complex64"])
def test_a_tensor_comes_back_equal(arena, torch, dtype, length):
    tensor = torch.arange(length).to(getattr(torch, dtype)).reshape(2, -1).T
    back = arena.round_trip(tensor)
    assert (back.dtype, back.stride()) == (tensor.dtype, tensor.stride())
    assert torch.equal(back, tensor)
    assert not arena.releases


def test_a_write_to_a_tensor_shows_in_no_other_read(arena, torch):
    size = arena.write(torch.zeros(100_000))
    arena.read(size).add_(1)
    assert arena.read(size).sum() == 0
    assert len(arena.releases) == 2


@pytest.mark.parametrize("in_place", [True, False], ids=["this torch", "an unfamiliar torch"])
def test_a_large_tensor_can_be_resized_and_then_lets_go_of_the_store(arena, torch, monkeypatch, in_place):
    if not in_place:
        monkeypatch.setattr(tensors, "_find_layout", lambda: None)
    tensor = arena.round_trip(torch.arange(100_000))
    view = tensor[5:8]
    assert bool(arena.releases) != in_place

    tensor.resize_(300_000)[5:] = -1

    assert (tensor[:6].tolist(), view.tolist()) == ([0, 1, 2, 3, 4, -1], [-1] * 3)
    assert len(arena.releases) == 1


@pytest.mark.parametrize("length", [100, 100_000])
def test_views_of_one_storage_still_share_it(arena, torch, length):
    base = torch.zeros(length)
    tail, whole = arena.round_trip((base[50:60], base))
    whole[55] = 7
    assert tail[5] == 7


def test_a_slice_of_a_tensor_leaves_the_rest_behind(torch):
    data = dumps(torch.arange(1_000_000)[500_001:500_004])
    assert len(data) < 1000
    assert loads(data).tolist() == [500_001, 500_002, 500_003]


def test_a_model_can_be_trained_after_the_trip(arena, torch):
    model = arena.round_trip(torch.nn.Linear(300, 300))
    before = model.weight.clone()
    model(torch.ones(300)).sum().backward()
    with torch.no_grad():
        model.weight -= model.weight.grad
    assert isinstance(model.weight, torch.nn.Parameter)
    assert torch.allclose(model.weight, before - 1)


def test_unusual_tensors_come_back_equal(arena, torch):
    values = [torch.empty(0, 3), torch.tensor(2.0), torch.tensor([1j]).conj(), torch.eye(3).to_sparse()]
    for value in values:
        assert torch.equal(arena.round_trip(value).to_dense(), value.to_dense())
    assert arena.round_trip(torch.ones(2, requires_grad=True) * 2).requires_grad


def test_an_arrow_table_is_read_in_place_and_a_slice_travels_alone(arena):
    pyarrow = pytest.importorskip("pyarrow")
    table = pyarrow.table({"n": np.arange(500_000)})
    back = arena.round_trip(table)
    assert back.equals(table)
    assert not arena.releases
    assert len(dumps(table.slice(9, 3))) < 2000
    assert loads(dumps(table.slice(9, 3)))["n"].to_pylist() == [9, 10, 11]


def test_a_slice_of_any_arrow_value_travels_alone():
    pa = pytest.importorskip("pyarrow")
    numbers = pa.array(np.arange(20_000))
    columns = {
        "numbers": numbers,
        "text": numbers.cast(pa.string()),
        "lists": pa.ListArray.from_arrays(np.arange(20_001, dtype="i4"), numbers),
        "records": pa.StructArray.from_arrays([numbers], ["n"]),
        "gaps": pa.array(np.arange(20_000), mask=np.arange(20_000) % 2 == 0),
        "flags": pa.array(np.ones(20_000, bool)),
        "nothing": pa.nulls(20_000),
        "tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((20_000, 2))),
    }
    table = pa.table(columns, metadata={"made": "here"})
    for whole in (table, table.to_batches()[0], table["text"], *columns.values()):
        for part in (whole.slice(9, 3), whole.slice(9, 0)):
            data = dumps(part)
            assert len(data) < 3000
            assert type(loads(data)) is type(part)
            assert loads(data).equals(part)
    assert loads(dumps(table.slice(9, 3))).schema.metadata == {b"made": b"here"}


def test_tensors_of_every_kind_and_in_any_container_are_read_in_place(arena, torch):
    class Tagged(torch.Tensor):
        pass

    plain = torch.arange(100_000.0)
    noted = plain.clone()
    noted.note = "kept"
    model = torch.nn.Linear(400, 400, bias=False)
    for value, find in [
        (model.state_dict(), lambda back: back["weight"]),
        (model, lambda back: back.weight),
        (Point(1, {"deep": [plain]}), lambda back: back.y["deep"][0]),
        (plain.as_subclass(Tagged), lambda back: back),
        (noted, lambda back: back),
    ]:
        pickled = dumps(value)
        region = Region.allocate(pickled.size)
        pickled.write_into(region, 0)
        back, original = find(loads(region)), find(value)
        assert (
            0 <= back.data_ptr() - np.frombuffer(region, "u1").ctypes.data < region.size < 1.1 * back.nbytes
        )
        assert (type(back), vars(back)) == (type(original), vars(original))
        assert torch.equal(back, original)


def test_an_array_subclass_is_read_in_place_and_writable_unless_it_pickles_itself(tmp_path):
    plain = np.arange(40_000.0).reshape(200, 200)
    mapped = np.memmap(tmp_path / "mapped", "f8", "w+", shape=plain.shape)
    mapped[:] = plain
    records = np.rec.fromarrays([plain, plain.astype(">i2")])
    masked = np.ma.masked_less(plain, 5)

    for value in (mapped, mapped.T, mapped[::2], records, masked):
        pickled = dumps(value)
        region = Region.allocate(pickled.size)
        pickled.write_into(region, 0)
        back = loads(region)
        assert (type(back), back.dtype, back.tolist()) == (type(value), value.dtype, value.tolist())
        assert back.flags.writeable
        assert np.may_share_memory(back, np.frombuffer(region, "u1")) == (value is not masked)


def test_a_tensor_with_attributes_still_shares_its_storage_with_a_plain_one(arena, torch):
    noted = torch.zeros(100_000)
    noted.note = "kept"
    tail, whole = arena.round_trip((noted[50_000:], noted))
    whole[50_005] = 7
    assert tail[5] == 7


def test_a_data_frame_is_read_in_place(arena):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"real": np.arange(20_000.0), "whole": np.arange(20_000)})
    back = arena.round_trip(frame)
    assert back.equals(frame)
    column = back["whole"].to_numpy()
    del back
    assert not arena.releases
    del column
    gc.collect()
    assert len(arena.releases) == 1


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()
small_arrays = st.builds(
    lambda shape, dtype, order: np.arange(math.prod(shape)).astype(dtype).reshape(shape, order=order),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(["f4", "i8", "?", ">i2", "U3"]),
    st.sampled_from("CF"),
)
plain_values = st.recursive(
    scalars | small_arrays,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(scalars, inner),
)


@settings(max_examples=50, deadline=None, suppress_health_check=list(HealthCheck))
@given(plain_values)
def test_a_plain_value_comes_back_exactly(value):
    assert repr(loads(dumps(value))) == repr(value)


def test_plain_values_skip_pickle_unless_a_part_occurs_twice():
    array, circle = np.zeros(3), []
    circle.append(circle)
    dumps(array)  # From now on, its type is known.

    assert loads(pack_plain({"step": (1, 2.0, "three"), "data": array}))["data"].flags.writeable
    assert pack_plain([array, array]) is pack_plain(circle) is pack_plain(Point(1, 2)) is None
    first, second = loads(dumps([array, array]))
    assert first is second


def test_a_plain_value_that_is_cut_short_is_refused():
    data = pack_plain([1, "text", 2.0])
    for length in range(1, len(data)):
        with pytest.raises(pickle.UnpicklingError, match="ends in the middle"):
            loads(data[:length])


def test_an_unpicklable_part_is_named():
    class Holder:
        def __init__(self):
            self.guard = threading.Lock()

    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"_thread.lock at value\['jobs'\]\[1\].guard"):
        dumps({"jobs": [1, Holder()]})
    with pytest.raises(TypeError, match="variable 'lock' of <lambda>"):
        dumps(lambda: lock)
    assert loads(dumps([1])) == [1]


def test_what_a_signal_handler_raises_is_not_blamed_on_the_value():
    class Interrupted:
        def __reduce__(self):
            signal.raise_signal(signal.SIGUSR1)

    def give_up(number, frame):
        raise TimeoutError

    usual = signal.signal(signal.SIGUSR1, give_up)
    try:
        with pytest.raises(TimeoutError):
            dumps([Interrupted()])
    finally:
        signal.signal(signal.SIGUSR1, usual)


def test_a_registered_serializer_applies_until_it_is_removed():
    class Guarded:
        def __init__(self, number):
            self.number, self.lock = number, threading.Lock()

    register_serializer(Guarded, serializer=lambda value: value.number, deserializer=Guarded)
    assert loads(dumps([Guarded(3)]))[0].number == 3
    deregister_serializer(Guarded)
    with pytest.raises(TypeError, match="lock"):
        dumps(Guarded(3))


def test_a_serializer_that_could_never_apply_is_refused():
    with pytest.raises(TypeError, match="list is pickled cannot be changed"):
        register_serializer(list, serializer=str, deserializer=str)


def test_pickling_is_reentrant_and_thread_safe():
    class Nested:
        def __init__(self, number):
            self.number = number

        def __reduce__(self):
            return loads, (dumps([self.number]),)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: loads(dumps((n, Nested(n)))), range(2000)))
    assert results == [(n, [n]) for n in range(2000)]


@pytest.mark.parametrize("length", [3, 100_000])
def test_pickling_keeps_nothing_alive(length):
    array = np.zeros(length)
    alive = weakref.ref(array)
    dumps([array])
    del array
    assert alive() is None


def test_the_store_imports_no_array_library():
    code = "import sys, aliquot._store.errors, aliquot._store.mapping; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "torch", "pyarrow"} & set(loaded.split())


def test_a_function_sent_by_value_keeps_its_file_name_for_tracebacks():
    def outer():
        return lambda: None

    received = loads(dumps(outer))

    assert received.__code__.co_filename == received().__code__.co_filename == __file__
