import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aliquot
from tests.support import Gate

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote
def call(function, *args):
    return function(*args)


@aliquot.remote
class Echo:
    def echo(self, value):
        return value


def test_many_threads_use_the_whole_api_at_once():
    shared = Echo.remote()

    def work(seed):
        for i in range(150):
            value = (seed, i)
            stored = aliquot.put(np.full(20_000 if i % 10 == 0 else 2, i))
            refs = [
                shared.echo.remote(value),
                call.remote(lambda nested: aliquot.get(nested[0])[0], [stored]),
            ]
            aliquot.wait(refs)
            assert aliquot.get(refs, timeout=60) == [value, i]
        return aliquot.get(Echo.remote().echo.remote(seed))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == list(range(8))


def test_references_are_awaited_from_several_loops_while_a_thread_blocks(tmp_path):
    gate, echo = Gate(tmp_path / "gate"), Echo.remote()

    async def calls():
        return [await echo.echo.remote(i) for i in range(300)]

    with ThreadPoolExecutor(4) as pool:
        blocked = pool.submit(aliquot.get, call.remote(gate.wait))
        assert list(pool.map(lambda _: asyncio.run(calls()), range(6))) == [list(range(300))] * 6
        gate.open()
        assert blocked.result() is None


async def test_await_gives_values_errors_and_large_arrays():
    array, error = await asyncio.gather(
        call.remote(np.ones, 100_000), call.remote(int, "x"), return_exceptions=True
    )
    assert array.sum() == 100_000 and isinstance(error, ValueError)
    assert aliquot.get(call.remote(int, "7")) == await aliquot.put(7)


async def test_an_await_that_times_out_leaves_the_call_running(tmp_path):
    gate = Gate(tmp_path / "gate")
    ref = call.remote(gate.wait)
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(ref, 0.01)
    gate.open()
    assert await ref is None


def test_a_futures_callback_may_use_the_api(tmp_path):
    gate, results, done = Gate(tmp_path / "gate"), [], threading.Event()
    future = call.remote(gate.wait).future()
    future.add_done_callback(lambda _: (results.append(aliquot.get(call.remote(int, "7"))), done.set()))
    gate.open()
    assert done.wait(30) and results == [7]


def test_ctrl_c_interrupts_get_and_loses_no_result(tmp_path):
    gate, echo = Gate(tmp_path / "gate"), Echo.remote()
    never = call.remote(gate.wait)
    for delay in range(20):
        refs = [echo.echo.remote([i]) for i in range(500)]
        timer = threading.Timer(delay / 5000, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            aliquot.get([*refs, never])
        timer.join()
        assert aliquot.get(refs, timeout=30) == [[i] for i in range(500)]
    gate.open()


def test_ctrl_c_interrupts_get_when_the_signal_lands_on_another_thread(tmp_path):
    gate = Gate(tmp_path / "gate")
    never = call.remote(gate.wait)
    timer = threading.Timer(0.3, signal.raise_signal, (signal.SIGINT,))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        aliquot.get(never)
    timer.join()
    assert aliquot.wait([never], timeout=0)[0] == []
    gate.open()
