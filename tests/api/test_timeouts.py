import asyncio
import gc
import re
import time
import weakref

import pytest

import aliquot
from aliquot.exceptions import TaskTimeoutError

pytestmark = pytest.mark.usefixtures("runtime")


def wait_for(path):
    while not path.exists():
        time.sleep(0.005)


def test_a_task_past_its_timeout_is_interrupted_and_not_retried(tmp_path):
    @aliquot.remote(timeout=0.05, retry_exceptions=True, num_returns=2)
    def slow():
        try:
            time.sleep(600)
        finally:
            (tmp_path / "cleaned").touch(exist_ok=False)

    for ref in slow.remote():
        with pytest.raises(TaskTimeoutError, match=r"slow ran past its timeout of 0\.05 s"):
            aliquot.get(ref, timeout=30)
    wait_for(tmp_path / "cleaned")


@pytest.mark.slow
def test_a_task_that_cannot_be_interrupted_loses_its_worker_and_its_share():
    @aliquot.remote(timeout=0.05, num_cpus=4)
    def stuck(forever):
        return sum(range(1 << 60)) if forever else "free"  # It keeps the GIL, and looks for no signal.

    with pytest.raises(TaskTimeoutError):
        aliquot.get(stuck.remote(True), timeout=30)
    assert aliquot.get(stuck.options(timeout=None).remote(False), timeout=30) == "free"


def test_time_spent_waiting_does_not_count():
    @aliquot.remote
    class Sleeper:
        def sleep(self, seconds):
            time.sleep(seconds)
            return seconds

    sleeper = Sleeper.remote()
    sleeper.sleep.remote(0.6)

    assert aliquot.get(sleeper.sleep.options(timeout=0.5).remote(0)) == 0


def test_an_actor_outlives_a_call_that_timed_out(tmp_path):
    @aliquot.remote
    class Gate:
        @aliquot.method(timeout=0.05)
        def wait(self):
            wait_for(tmp_path / "open")

        def ping(self):
            return "pong"

    gate = Gate.remote()
    with pytest.raises(TaskTimeoutError):
        aliquot.get(gate.wait.remote(), timeout=30)
    (tmp_path / "open").touch()

    assert aliquot.get(gate.ping.remote()) == "pong"


def test_a_coroutine_past_its_timeout_is_cancelled():
    @aliquot.remote(max_concurrency=1)
    class Server:
        async def sleep(self, seconds):
            await asyncio.sleep(seconds)
            return seconds

    server = Server.remote()
    late, prompt = server.sleep.options(timeout=0.05).remote(600), server.sleep.remote(0)

    assert aliquot.get(prompt, timeout=30) == 0
    with pytest.raises(TaskTimeoutError):
        aliquot.get(late)


def test_a_stream_keeps_its_items_and_ends_in_the_error():
    @aliquot.remote(timeout=0.5)
    def items():
        yield 1
        time.sleep(600)

    first, last = items.remote()

    assert aliquot.get(first) == 1
    with pytest.raises(TaskTimeoutError):
        aliquot.get(last)


def test_explain_gives_the_timeout_and_a_pending_timeout_keeps_no_result_alive(tmp_path):
    @aliquot.remote(timeout=600)
    def gated():
        (tmp_path / "began").touch()
        wait_for(tmp_path / "open")

    ref = gated.remote()
    wait_for(tmp_path / "began")
    assert re.search("has been running for .*, with a timeout of 600 s", aliquot.explain(ref))
    (tmp_path / "open").touch()
    aliquot.get(ref)

    watched = weakref.ref(ref)
    del ref
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize("timeout", [0, -1, float("inf"), float("nan"), "3", True])
def test_a_timeout_is_a_positive_number_of_seconds(timeout):
    with pytest.raises((TypeError, ValueError), match=r"timeout must be .*seconds"):
        aliquot.method(timeout=timeout)
