"""What the program has dropped goes, by whichever way it had reached a worker."""

import contextlib
import os
import weakref

import numpy as np
import psutil
import pytest

import aliquot
from aliquot.exceptions import PendingCallsLimitExceeded
from tests.support import Gate, eventually, is_running

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote
class Runner:
    def call(self, function, *args):
        return function(*args)

    def stream(self):
        yield 1


@pytest.mark.parametrize("streams", [False, True])
def test_a_call_refused_by_max_pending_calls_does_not_keep_its_actor(tmp_path, streams):
    gate, runner = Gate(tmp_path / "gate"), Runner.options(max_pending_calls=1).remote()
    pid = aliquot.get(runner.call.remote(os.getpid))
    pending = runner.call.remote(gate.wait)
    with contextlib.suppress(PendingCallsLimitExceeded):
        runner.stream.remote() if streams else runner.call.remote(abs, pending)
        pytest.fail("The call was accepted.")
    gate.open()

    del runner

    eventually(lambda: not is_running(pid))


def test_an_actor_ends_when_the_remote_function_that_captured_its_handle_goes():
    def trial():
        runner = Runner.remote()
        ask = aliquot.remote(lambda: aliquot.get(runner.call.remote(os.getpid)))
        return aliquot.get([ask.remote() for _ in range(8)])[0]

    pid = trial()

    eventually(lambda: not is_running(pid))


def test_a_function_that_is_dropped_with_calls_waiting_keeps_what_it_captured(tmp_path):
    def submit(after):
        kept = aliquot.put("kept")
        return aliquot.remote(lambda _: aliquot.get(kept)).remote(after)

    gate = Gate(tmp_path / "gate")
    late = submit(aliquot.remote(lambda: gate.wait()).remote())
    assert aliquot.get(submit(None)) == "kept"
    gate.open()

    assert aliquot.get(late) == "kept"


def test_a_worker_does_not_keep_the_arrays_of_functions_that_were_redefined():
    def define(weights):
        def count_alive():
            seen = vars(psutil).setdefault("seen_by_test", [])  # Any module that outlives the function.
            seen.append(weakref.ref(weights))
            return sum(each() is not None for each in seen)

        return aliquot.remote(count_alive)

    counts = [aliquot.get(define(np.ones(100_000)).remote()) for _ in range(40)]

    assert max(counts) > 0
    eventually(lambda: aliquot.get(define(np.ones(100_000)).remote()) <= 2)
