import asyncio
import os

import numpy as np
import pytest

import aliquot
from aliquot.exceptions import TaskCancelledError
from tests.support import Gate, eventually

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote
def each(items):
    for item in items:
        yield item() if callable(item) else item


@aliquot.remote
class Counter:
    def __init__(self):
        self.made = 0

    async def count(self, limit):
        for self.made in range(1, limit + 1):
            yield self.made
            await asyncio.sleep(0)

    async def progress(self):
        return self.made


def test_items_arrive_in_order_as_they_are_yielded(tmp_path):
    gate = Gate(tmp_path / "gate")
    stream = each.remote(["first", gate.wait, np.ones(100_000), *range(1000)])
    assert aliquot.get(next(stream)) == "first"
    assert not stream.next_ready()
    gate.open()
    _, array, *numbers = aliquot.get(list(stream))
    assert (array.sum(), numbers, stream.is_finished()) == (100_000, list(range(1000)), True)


def test_an_error_is_the_last_item():
    stream = each.remote([1, lambda: 1 / 0, 3])
    good, bad = stream
    assert aliquot.get(good) == 1
    for ref in (bad, stream.completed()):
        with pytest.raises(ZeroDivisionError):
            aliquot.get(ref)


async def test_an_async_generator_is_read_with_async_for():
    assert [await ref async for ref in Counter.remote().count.remote(50)] == list(range(1, 51))


def test_back_pressure_holds_an_async_generator_until_items_are_read():
    counter = Counter.remote()
    stream = counter.count.options(_generator_backpressure_num_objects=3).remote(100)
    for read in range(3):
        eventually(lambda read=read: aliquot.get(counter.progress.remote()) >= read + 3)
        assert aliquot.get(counter.progress.remote()) == read + 3
        next(stream)
    del stream
    eventually(lambda: aliquot.get(counter.progress.remote()) == 100)


def test_back_pressure_holds_a_task_until_items_are_read(tmp_path):
    gates = [Gate(tmp_path / str(i)) for i in range(5)]
    stream = each.options(_generator_backpressure_num_objects=2).remote([gate.open for gate in gates])
    eventually(gates[1].is_open)
    assert aliquot.wait([stream.completed()], timeout=0.05)[0] == []
    assert not gates[2].is_open()
    assert len(list(stream)) == 5


def test_wait_takes_streams_beside_references(tmp_path):
    gate = Gate(tmp_path / "gate")
    slow, quick, ref = each.remote([gate.wait]), each.remote([1]), aliquot.put(1)
    assert aliquot.wait([slow, quick, ref], num_returns=2) == ([quick, ref], [slow])
    gate.open()


def test_a_retried_stream_repeats_no_item(tmp_path):
    crashed = Gate(tmp_path / "crashed")

    def crash_once():
        if not crashed.is_open():
            crashed.open()
            os._exit(1)

    stream = each.options(_generator_backpressure_num_objects=1).remote([1, 2, crash_once, 4])
    assert [aliquot.get(ref) for ref in stream] == [1, 2, None, 4]


def test_cancel_ends_an_endless_stream():
    stream = Counter.remote().count.remote(10**12)
    next(stream)
    aliquot.cancel(stream)
    with pytest.raises(TaskCancelledError):
        aliquot.get(stream.completed(), timeout=30)
