"""Values on their way through a real runtime, which these tests share."""

import sqlite3
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import aliquot
from aliquot._client import current
from aliquot._client.shell import values
from aliquot._store.mapping import StoreFile
from tests.store.figures import stored
from tests.support import eventually

MB = 1_000_000

call = aliquot.remote(lambda function, *args: function(*args))


@pytest.mark.parametrize("step", ["allocate", "write", "seal", "write in a slot"])
def test_an_interrupted_put_leaves_nothing_in_the_store(runtime, monkeypatch, step):
    size = MB if step == "write in a slot" else 9 * MB  # The second is too large to have spare slots.
    aliquot.put(bytes(MB))
    waiting, answers = current.client().waiting, iter(["allocate", "seal"])
    answer = waiting.answer

    def interrupt(*_):
        raise KeyboardInterrupt

    eventually(lambda: not stored()["objects"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as _kept:
        patch.setattr(waiting, "answer", lambda ref: interrupt() if next(answers) == step else answer(ref))
        if step.startswith("write"):
            patch.setattr(StoreFile, "write", interrupt)
            patch.setattr(current.client().values.blobs, "direct", SimpleNamespace(write=lambda _: None))
        aliquot.put(bytes(size))

    eventually(lambda: not stored()["objects"])


def test_small_values_that_a_process_puts_go_to_the_store_past_an_allowance(runtime, monkeypatch):
    monkeypatch.setattr(current.client().values, "_allowance", values._Allowance(25_000))
    inner = aliquot.put("inner")
    eventually(lambda: not stored()["objects"])

    refs = [
        aliquot.put(value) for value in (b"a" * 10_000, ["b" * 10_000], "c" * 10_000, [inner, bytes(9000)])
    ]
    del inner

    assert stored()["objects"] == 2
    *plain, (inner, _) = aliquot.get(refs)
    assert (plain, aliquot.get(inner)) == ([b"a" * 10_000, ["b" * 10_000], "c" * 10_000], "inner")
    del refs
    eventually(lambda: not stored()["objects"])
    _again = aliquot.put(bytes(10_000)), aliquot.put(bytes(10_000))
    assert not stored()["objects"]


def test_a_registered_serializer_also_covers_what_tasks_and_actors_return(runtime):
    class Guarded:
        def __init__(self, number):
            self.number, self.lock = number, threading.Lock()

    @aliquot.remote
    class Echo:
        def increment(self, value):
            return type(value)(value.number + 1)

    older = Echo.remote()
    aliquot.get(older.__ray_ready__.remote())
    aliquot.util.register_serializer(Guarded, serializer=lambda value: value.number, deserializer=Guarded)
    aliquot.util.register_serializer(
        sqlite3.Connection, serializer=lambda _: ":memory:", deserializer=sqlite3.connect
    )
    try:
        assert aliquot.get(older.increment.remote(Guarded(1))).number == 2
        opened = aliquot.get(aliquot.remote(lambda: sqlite3.connect(":memory:")).remote())
        assert opened.execute("select 7").fetchone() == (7,)
    finally:
        aliquot.util.deregister_serializer(Guarded)
        aliquot.util.deregister_serializer(sqlite3.Connection)
    with pytest.raises(TypeError, match=r"sqlite3\.Connection"):
        aliquot.get(aliquot.remote(lambda: sqlite3.connect(":memory:")).remote())


def test_a_value_may_read_another_while_it_is_unpickled(runtime):
    class Indirect:
        def __init__(self, ref):
            self.ref = ref

        def __reduce__(self):
            return aliquot.get, (self.ref,)

    ref = aliquot.put(np.arange(100_000))
    for _ in range(5):
        ref = aliquot.put(Indirect(ref))
    assert aliquot.get(call.remote(lambda array: int(array[-1]), ref)) == 99_999


def test_a_reference_inside_an_exception_still_works(runtime):
    def fail():
        raise ValueError(aliquot.put(bytes(MB)))

    with pytest.raises(ValueError) as caught:
        aliquot.get(call.remote(fail))
    assert len(aliquot.get(caught.value.args[0])) == MB
