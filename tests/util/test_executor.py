import asyncio
import concurrent.futures
import os
import threading

import pytest

import aliquot
from aliquot.util import Executor
from aliquot.util.queue import Queue

pytestmark = pytest.mark.usefixtures("runtime")


def test_calls_get_their_gpu_share(idle_gpus):
    with Executor(num_gpus=0.5) as executor:
        assert list(executor.map(os.getenv, ["CUDA_VISIBLE_DEVICES"] * 2)) == ["0", "0"]


def test_leaving_the_block_waits_for_every_call():
    with Executor(max_workers=2) as executor:
        futures = [executor.submit(dict, fn=i) for i in range(20)]

    assert [future.result(0) for future in futures] == [{"fn": i} for i in range(20)]
    with pytest.raises(RuntimeError, match="shut down"):
        executor.submit(int)


def test_errors_in_a_call_or_in_sending_it_reach_its_future():
    with Executor() as executor:
        assert isinstance(executor.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
        assert isinstance(executor.submit(id, threading.Lock()).exception(), TypeError)


def test_max_workers_holds_calls_back_and_cancelling_lets_the_next_one_run():
    never, started = Queue(), Queue()
    with Executor(max_workers=1) as executor:
        running = executor.submit(lambda: [started.put(1), never.get()])
        dropped, last = executor.submit(started.put, 2), executor.submit(abs, -1)
        started.get()
        assert not last.done()

        assert dropped.cancel() and running.cancel()

        assert concurrent.futures.wait([running, dropped, last]).not_done == set()
    assert last.result() == 1
    assert started.empty()


def test_a_task_that_holds_every_cpu_can_use_an_executor():
    @aliquot.remote(num_cpus=aliquot.cluster_resources()["CPU"])
    def outer():
        with Executor(max_workers=1) as executor:
            futures = [executor.submit(abs, -x) for x in (1, 2, 3)]
            return [future.result() for future in concurrent.futures.as_completed(futures)]

    assert sorted(aliquot.get(outer.remote())) == [1, 2, 3]


async def test_it_serves_an_event_loop():
    assert await asyncio.get_running_loop().run_in_executor(Executor(), pow, 2, 5) == 32


def test_a_misspelt_option_is_refused_at_once():
    with pytest.raises(ValueError, match="Did you mean 'num_gpus'"):
        Executor(num_gpu=1)
