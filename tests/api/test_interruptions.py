"""fork(), signal handlers and shutdown, at awkward moments."""

import asyncio
import os
import signal
import threading

import pytest

import aliquot
from aliquot._client import current
from aliquot.exceptions import RaySystemError
from tests.support import Gate, run_script

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@aliquot.remote
def call(function, *args):
    return function(*args)


async def awaited(ref):
    return await ref


def refused_in_a_child(action):
    pid = os.fork()
    if pid == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        try:
            action()
        except RaySystemError as error:
            os._exit(0 if "fork()" in str(error) else 1)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize(
    "read",
    [
        aliquot.get,
        lambda ref: aliquot.get(aliquot.wait([ref])[0]),
        lambda ref: ref.future().result(),
        lambda ref: asyncio.run(awaited(ref)),
    ],
)
def test_a_forked_child_that_waits_for_its_parents_call_gets_an_error(runtime, tmp_path, read):
    gate = Gate(tmp_path / "gate")
    ref = call.remote(gate.wait)

    assert refused_in_a_child(lambda: read(ref))

    gate.open()
    assert aliquot.get(ref) is None


def test_a_forked_child_does_not_wait_for_a_lock_that_another_thread_had(runtime, tmp_path):
    gate, held, forked = Gate(tmp_path / "gate"), threading.Event(), threading.Event()
    ref = call.remote(gate.wait)

    def hold():
        with current.client().lock:
            held.set()
            forked.wait()

    threading.Thread(target=hold).start()
    held.wait()
    try:
        assert refused_in_a_child(lambda: aliquot.get(ref))
    finally:
        forked.set()
        gate.open()


def test_a_reference_inside_an_old_value_does_not_name_an_object_of_the_next_runtime(start):
    start()
    old = aliquot.put([aliquot.put("old")])
    start()
    new = aliquot.put([aliquot.put("new")])

    with pytest.raises(RaySystemError, match="shut down"):
        aliquot.get(aliquot.get(old)[0])
    assert aliquot.get(aliquot.get(new)[0]) == "new"


def test_a_spawned_process_that_is_sent_a_handle_joins_its_parents_runtime(tmp_path):
    program = """
        import multiprocessing, aliquot

        @aliquot.remote
        class Doubler:
            def double(self, number): return 2 * number

        def ask(actor, ref):
            return aliquot.get(actor.double.remote(aliquot.get(ref)))

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(ask, (Doubler.remote(), aliquot.put(21))))
    """

    done = run_script(tmp_path, program)

    assert done.stdout == "42\n", done.stderr
