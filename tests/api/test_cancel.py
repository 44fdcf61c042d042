import asyncio
import os
import signal
import sys
import time

import pytest

import aliquot
from aliquot.autoscaler.sdk import demand
from aliquot.exceptions import RayTaskError, TaskCancelledError, WorkerCrashedError
from tests.support import Gate, eventually

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote
def call(function, *args):
    return function(*args)


@pytest.fixture
def began(tmp_path):
    return Gate(tmp_path / "began")


def assert_cancelled(*refs):
    for ref in refs:
        with pytest.raises(TaskCancelledError):
            aliquot.get(ref, timeout=30)


def test_a_queued_task_never_runs_and_leaves_no_demand(began):
    refs = [call.options(num_gpus=64).remote(began.open) for _ in range(3)]
    assert len(demand().waiting) == 3
    for ref in refs:
        aliquot.cancel(ref)
    assert demand().waiting == []
    assert_cancelled(*refs, call.remote(int, refs[0]))


def test_a_running_task_is_interrupted_and_not_retried(began):
    ref = call.options(retry_exceptions=True).remote(lambda: (began.open(), time.sleep(100)))
    began.wait()
    aliquot.cancel(ref)
    assert_cancelled(ref)
    with pytest.raises(RayTaskError):
        aliquot.get(ref)


@pytest.mark.parametrize("handler", [signal.SIG_IGN, signal.SIG_DFL, lambda number, frame: None])
def test_a_task_that_took_sigint_for_itself_is_interrupted_all_the_same(began, handler):
    ref = call.remote(lambda: (signal.signal(signal.SIGINT, handler), began.open(), time.sleep(100)))
    began.wait()
    aliquot.cancel(ref)
    assert_cancelled(ref)


@pytest.mark.parametrize("is_importing", [True, False])
def test_a_worker_is_replaced_only_if_it_was_interrupted_inside_an_import(tmp_path, began, is_importing):
    source = f"import time; open({began.path!r}, 'w').close(); time.sleep(100)"
    (tmp_path / "heavy.py").write_text(source)

    def load():
        (tmp_path / "pid").write_text(str(os.getpid()))
        sys.path.append(str(tmp_path))
        exec("import heavy" if is_importing else source)

    alone = call.options(runtime_env={"env_vars": {"ONLY_FOR": str(tmp_path)}})
    ref = alone.remote(load)
    began.wait()
    aliquot.cancel(ref)
    assert_cancelled(ref)
    is_same = aliquot.get(alone.remote(os.getpid)) == int((tmp_path / "pid").read_text())
    assert is_same != is_importing


def test_force_kills_a_task_that_ignores_the_interrupt(began):
    def stubborn():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        began.open()
        time.sleep(100)

    ref = call.remote(stubborn)
    began.wait()
    aliquot.cancel(ref, force=True)
    with pytest.raises((TaskCancelledError, WorkerCrashedError)):
        aliquot.get(ref, timeout=30)


@pytest.mark.parametrize("recursive", [True, False])
def test_children_are_cancelled_only_when_asked(tmp_path, began, recursive):
    go, finished, interrupted = (Gate(tmp_path / name) for name in ("go", "finished", "interrupted"))

    def child():
        try:
            began.open()
            go.wait()
            finished.open()
        except KeyboardInterrupt:
            interrupted.open()

    parent = call.remote(lambda: aliquot.get(call.remote(child)))
    began.wait()
    aliquot.cancel(parent, recursive=recursive)
    assert_cancelled(parent)
    if not recursive:
        go.open()
    eventually((interrupted if recursive else finished).is_open)


def test_another_process_can_cancel(began):
    ref = call.remote(lambda: (began.open(), time.sleep(100)))
    began.wait()
    call.remote(lambda refs: aliquot.cancel(refs[0]), [ref])
    assert_cancelled(ref)


def test_cancelling_a_finished_task_changes_nothing():
    ref = call.remote(int, "7")
    aliquot.get(ref)
    aliquot.cancel(ref, force=True)
    assert aliquot.get(ref) == 7


@pytest.mark.parametrize("swallows", [False, True])
def test_an_async_method_gets_cancelled_error(began, swallows):
    @aliquot.remote
    class Sleeper:
        woken = False

        async def sleep(self):
            try:
                began.open()
                await asyncio.sleep(100)
            except asyncio.CancelledError:
                self.woken = True
                if not swallows:
                    raise

    sleeper = Sleeper.remote()
    ref = sleeper.sleep.remote()
    began.wait()
    aliquot.cancel(ref)
    assert_cancelled(ref)
    assert aliquot.get(sleeper.__ray_call__.remote(lambda self: self.woken))


def test_a_sync_actor_skips_a_cancelled_call_and_lets_a_running_one_notice(began, tmp_path):
    @aliquot.remote
    class Runner:
        def call(self, function):
            return function()

    skipped, runner = Gate(tmp_path / "skipped"), Runner.remote()
    running = runner.call.remote(
        lambda: (began.open(), eventually(aliquot.get_runtime_context().is_canceled))
    )
    queued, last = runner.call.remote(skipped.open), runner.call.remote(lambda: "last")
    began.wait()
    aliquot.cancel(queued)
    assert_cancelled(queued)
    with pytest.raises(ValueError, match=r"use kill\(\)"):
        aliquot.cancel(running, force=True)
    aliquot.cancel(running)
    assert aliquot.get(last, timeout=30) == "last"
    assert_cancelled(running)
    assert not skipped.is_open()
