import asyncio
import os

import numpy as np
import pytest

import aliquot
from tests.support import Gate, eventually, is_running


@pytest.fixture(autouse=True)
def one_cpu_and_one_gpu(_module_runtime):
    aliquot.init(num_cpus=1, num_gpus=1, object_store_memory=100_000_000, ignore_reinit_error=True)


@aliquot.remote
def call(function, *args):
    return function(*args)


def test_tasks_nest_on_one_cpu():
    @aliquot.remote
    def fibonacci(n):
        return n if n < 2 else sum(aliquot.get([fibonacci.remote(n - 1), fibonacci.remote(n - 2)]))

    assert aliquot.get(fibonacci.remote(6), timeout=60) == 8


def test_a_task_that_awaits_lends_its_cpu():
    async def children():
        return await asyncio.gather(call.remote(int, "1"), call.remote(int, "2"))

    assert aliquot.get(call.remote(lambda: asyncio.run(children())), timeout=60) == [1, 2]


def test_a_task_starts_an_actor_that_outlives_its_worker():
    @aliquot.remote
    class Counter:
        def __init__(self, start):
            self.count = start

        def add(self):
            self.count += 1
            return self.count

    counter, pid = aliquot.get(call.options(max_calls=1).remote(lambda: (Counter.remote(4), os.getpid())))
    eventually(lambda: not is_running(pid))
    assert aliquot.get(counter.add.remote()) == 5


def test_an_object_outlives_the_worker_that_made_it():
    def make():
        return aliquot.put([aliquot.put(np.arange(100_000))]), os.getpid()

    outer, pid = aliquot.get(call.options(max_calls=1).remote(make))
    eventually(lambda: not is_running(pid))
    assert aliquot.get(aliquot.get(outer)[0])[-1] == 99_999


def test_a_task_waits_for_a_sibling_that_was_queued_behind_it():
    @aliquot.remote
    class Box:
        def __init__(self):
            self.refs = []

        def swap(self, refs):
            self.refs += refs
            return self.refs

    @aliquot.remote
    def step(box):
        if box is not None:
            return aliquot.get(eventually(lambda: aliquot.get(box.swap.remote([])))[0])
        return "sibling"

    box = Box.remote()
    aliquot.get([step.remote(None) for _ in range(2000)])  # Teaches the caller to pipeline.
    first, second = step.remote(box), step.remote(None)
    box.swap.remote([second])
    assert aliquot.get(first, timeout=30) == "sibling"


def test_a_gpu_task_can_return_a_call_that_needs_the_same_gpu():
    on_gpu = call.options(num_gpus=1)

    def tail_call():
        first = on_gpu.remote(np.ones, 100_000)
        return on_gpu.remote(lambda ones: (ones.sum(), os.environ["CUDA_VISIBLE_DEVICES"]), first)

    assert aliquot.get(aliquot.get(on_gpu.remote(tail_call)), timeout=30) == (100_000, "0")


def test_a_call_that_nobody_waits_for_survives_its_gpu_task(tmp_path):
    gate = Gate(tmp_path / "gate")

    @aliquot.remote(num_cpus=0, num_gpus=1)
    class Opener:
        def open(self):
            gate.open()

    aliquot.get(call.options(num_gpus=1).remote(lambda: Opener.remote().open.remote() and None))
    eventually(gate.is_open)


@pytest.mark.parametrize("timeout", [0, 0.001])
def test_a_task_that_only_polls_lets_its_children_run(timeout):
    def poll():
        children = [call.remote(abs, -number) for number in range(3)]
        while aliquot.wait(children, num_returns=3, timeout=timeout)[1]:
            pass
        return aliquot.get(children)

    assert aliquot.get(call.remote(poll), timeout=30) == [0, 1, 2]


def test_a_blocked_task_lends_its_cpu_but_not_its_gpu(tmp_path):
    gate = Gate(tmp_path / "gate")
    blocker = call.options(num_cpus=0).remote(gate.wait)
    parent = call.options(num_gpus=1).remote(lambda refs: aliquot.get(refs), [blocker])
    eventually(lambda: {"CPU", "GPU"} & set(aliquot.available_resources()) == {"CPU"})
    gate.open()
    assert aliquot.get(parent) == [None]
