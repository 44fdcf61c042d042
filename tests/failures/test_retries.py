import asyncio
import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time

import pytest

import aliquot
from aliquot.exceptions import (
    ActorDiedError,
    ActorUnavailableError,
    OwnerDiedError,
    RayActorError,
    RayError,
    RayTaskError,
    WorkerCrashedError,
)
from aliquot.util import placement_group, remove_placement_group
from tests.failures.work import (
    Host,
    attempts,
    call,
    devices,
    die,
    fail_at_first,
    get,
    last_words,
    stay,
    within,
)
from tests.support import Gate

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "attempts"


def raise_key_error():
    raise KeyError("shard")


def touch_address_zero():
    faulthandler.disable()
    ctypes.string_at(0)


@pytest.mark.parametrize(("options", "runs"), [({}, 4), ({"max_retries": 0}, 1), ({"max_retries": 1}, 2)])
def test_a_crashing_task_runs_once_more_than_its_retries(log, options, runs):
    with pytest.raises(WorkerCrashedError):
        get(call.options(**options).remote(fail_at_first, log, 100))

    assert attempts(log) == runs


def test_minus_one_retries_without_limit(log):
    assert get(call.options(max_retries=-1).remote(fail_at_first, log, 6)) == 7


@pytest.mark.parametrize(("retry_on", "runs"), [(False, 1), (True, 4), ([LookupError], 4), ([OSError], 1)])
def test_an_exception_is_retried_only_if_it_is_listed(log, retry_on, runs):
    with pytest.raises(KeyError) as caught:
        get(call.options(retry_exceptions=retry_on).remote(fail_at_first, log, 100, raise_key_error))

    assert isinstance(caught.value, RayTaskError)
    assert attempts(log) == runs


def test_a_method_is_retried_for_a_listed_exception_without_a_restart(log):
    actor = Host.remote()
    flaky = actor.call.options(max_task_retries=2, retry_exceptions=[KeyError])

    assert get(flaky.remote(fail_at_first, log, 2, raise_key_error)) == 3


def throw(error):
    raise error


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


@pytest.mark.parametrize(
    ("work", "error"),
    [
        pytest.param(threading.Lock, RayTaskError, id="a result that cannot be pickled"),
        pytest.param(lambda: throw(OSError(threading.Lock())), RayError, id="nor its error"),
        pytest.param(lambda: throw(NeedsTwo("a", "b")), RayError, id="an error that cannot be rebuilt"),
        pytest.param(lambda: throw(KeyError("\udc80")), KeyError, id="a lone surrogate"),
        pytest.param(lambda: next(iter([])), RayTaskError, id="StopIteration"),
        pytest.param(lambda: sys.exit(0), WorkerCrashedError, id="a clean exit"),
    ],
)
def test_an_awkward_ending_is_an_error_and_the_next_call_works(work, error):
    with pytest.raises(error) as caught:
        get(call.options(max_retries=0).remote(work))

    assert not isinstance(caught.value, TimeoutError)
    assert get(call.remote(abs, -1)) == 1


def test_a_crash_costs_the_tasks_queued_behind_it_no_retry():
    once = call.options(max_retries=0)
    get([once.remote(abs, 0) for _ in range(500)])  # Short tasks, so that the next ones are pipelined.

    refs = [once.remote(die) if number == 150 else once.remote(abs, number) for number in range(300)]

    assert get(refs[:150] + refs[151:]) == [*range(150), *range(151, 300)]
    with pytest.raises(WorkerCrashedError):
        get(refs[150])


@pytest.mark.parametrize(
    ("death", "how"),
    [
        ((last_words, 3), r"exited with code 3(.|\n)*the weights are corrupt"),
        ((touch_address_zero,), "killed by SIGSEGV"),
        ((die,), "killed by SIGKILL.*memory"),
    ],
)
def test_an_error_says_who_died_and_how(death, how):
    actor = Host.remote()
    pid = get(actor.call.remote(os.getpid))

    with pytest.raises(ActorDiedError, match=rf"Host.*pid {pid}.*{how}"):
        get(actor.call.remote(*death))
    with pytest.raises(WorkerCrashedError, match=rf"load_shard \(pid \d+.*{how}"):
        get(call.options(name="load_shard", max_retries=0).remote(*death))


def test_a_crash_names_the_task_that_ran_and_not_an_earlier_one_on_its_lease():
    first, second = (call.options(name=name, max_retries=0, num_cpus=4) for name in ("harmless", "fatal"))

    with pytest.raises(WorkerCrashedError, match="fatal"):
        get([first.remote(abs, 0), second.remote(die)])


def test_an_actor_restarts_as_often_as_it_may_and_then_stays_dead(log):
    actor = Host.options(max_restarts=2).remote(lambda: fail_at_first(log, 0))

    for _ in range(2):
        with pytest.raises(ActorUnavailableError, match="restarting"):
            get(actor.call.remote(die))
        assert get(actor.call.remote(lambda: aliquot.get_runtime_context().was_current_actor_reconstructed))
    for later in (die, os.getpid):
        with pytest.raises(ActorDiedError):
            get(actor.call.remote(later))

    assert attempts(log) == 3


@pytest.mark.parametrize(("retries", "runs"), [(0, 1), (2, 3)])
def test_a_call_that_kills_its_actor_runs_once_more_than_its_retries(log, retries, runs):
    actor = Host.options(max_restarts=-1, max_task_retries=retries).remote()

    with pytest.raises(RayActorError):
        get(actor.call.remote(fail_at_first, log, 100))

    assert attempts(log) == runs


def test_calls_keep_their_order_across_a_restart_and_finished_ones_do_not_run_again(log, tmp_path):
    def note(number):
        if number == 20:
            fail_at_first(log, 1)
        with open(tmp_path / "order", "a") as file:
            print(number, file=file)

    actor = Host.options(max_restarts=1, max_task_retries=1).remote()
    get([actor.call.remote(note, number) for number in range(40)])

    assert (tmp_path / "order").read_text().split() == [str(number) for number in range(40)]


def test_a_constructor_that_crashes_is_run_again_and_its_callers_never_know(log):
    actor = Host.options(max_restarts=2).remote(lambda: fail_at_first(log, 2))

    assert get(actor.call.remote(attempts, log)) == 3


def test_a_restart_still_has_the_arguments_that_the_program_dropped():
    @aliquot.remote(max_restarts=1, max_task_retries=1)
    class Model:
        def __init__(self, weights, nested):
            self.size = len(weights) + len(aliquot.get(nested[0]))

        def size_and_pid(self):
            return self.size, os.getpid()

    model = Model.remote(aliquot.put(bytes(1_000_000)), [aliquot.put(bytes(2_000_000))])
    _, pid = get(model.size_and_pid.remote())
    os.kill(pid, signal.SIGKILL)

    size, new_pid = get(model.size_and_pid.remote())
    assert (size, new_pid != pid) == (3_000_000, True)


@pytest.mark.parametrize("index", [-1, 1])
def test_a_restarted_actor_returns_to_its_bundle_ahead_of_other_work(index):
    group = placement_group([{"GPU": 1}] * 2)
    neighbour = Host.options(num_gpus=1, **within(group, 0)).remote()
    get(neighbour.call.remote(devices))
    actor = Host.options(num_gpus=1, max_restarts=1, max_task_retries=1, **within(group, index)).remote()
    home, pid = get([actor.call.remote(devices), actor.call.remote(os.getpid)])
    aliquot.kill(neighbour)
    rival = Host.options(num_gpus=1, **within(group, 1)).remote()
    ready = rival.call.remote(devices)

    os.kill(pid, signal.SIGKILL)

    assert get(actor.call.remote(devices)) == home
    assert aliquot.wait([ready], timeout=0)[0] == []
    remove_placement_group(group)


def test_kill_restarts_an_actor_only_when_asked():
    actor = Host.options(max_restarts=-1, max_task_retries=-1).remote()
    pid = get(actor.call.remote(os.getpid))

    aliquot.kill(actor, no_restart=False)
    assert get(actor.call.remote(os.getpid)) != pid
    aliquot.kill(actor)
    with pytest.raises(ActorDiedError, match=r"kill\(\)"):
        get(actor.call.remote(os.getpid))


def test_exit_actor_in_a_background_task_frees_the_gpus_with_no_further_call(tmp_path):
    @aliquot.remote(num_gpus=4, max_restarts=-1)
    class Server:
        async def retire_at(self, gate):
            async def retire():
                await asyncio.to_thread(gate.wait)
                aliquot.actor.exit_actor()

            self.timer = asyncio.create_task(retire())

    server, gate = Server.remote(), Gate(tmp_path / "retire")
    get(server.retire_at.remote(gate))
    gate.open()

    assert get(call.options(num_gpus=4).remote(devices)) == "0,1,2,3"
    with pytest.raises(ActorDiedError, match="exit_actor"):
        get(server.retire_at.remote(gate))


@pytest.mark.parametrize("target", ["task", "actor"])
def test_a_forked_child_that_keeps_every_socket_open_does_not_hide_a_death(target):
    def fork_and_die():
        if ctypes.CDLL(None).fork() == 0:  # Below Python, so that no hook can close anything.
            ctypes.CDLL(None).sleep(100)
            os._exit(0)
        die()

    remote = call.options(max_retries=0) if target == "task" else Host.remote().call
    with pytest.raises((WorkerCrashedError, ActorDiedError), match="SIGKILL"):
        aliquot.get(remote.remote(fork_and_die), timeout=15)


@pytest.mark.slow
def test_a_data_loader_does_not_hide_a_death():
    pytest.importorskip("torch")

    def load_and_die():
        from torch.utils.data import DataLoader

        batches = iter(DataLoader(range(100), num_workers=2, persistent_workers=True))
        next(batches)
        die()

    with pytest.raises(ActorDiedError, match="SIGKILL"):
        get(Host.remote().call.remote(load_and_die))


def test_a_call_whose_submitter_dies_fails_for_those_who_hold_it_and_stops_running(tmp_path):
    began, submitter = Gate(tmp_path / "began"), Host.remote()
    (orphan,) = get(submitter.call.remote(lambda: [call.options(num_gpus=4).remote(stay, began)]))
    began.wait()

    aliquot.kill(submitter)

    with pytest.raises(OwnerDiedError):
        get(orphan)
    assert get(call.options(num_gpus=4).remote(devices)) == "0,1,2,3"


def test_results_are_right_while_workers_are_killed_at_random(tmp_path):
    def square(number, before):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(0.002)
        return number * number + before

    actor = Host.options(max_restarts=-1, max_task_retries=-1).remote()
    refs, wanted = [aliquot.put(0)], [0]
    for number in range(1, 400):
        remote = actor.call if number % 3 == 0 else call.options(max_retries=-1)
        refs.append(remote.remote(square, number, refs[number // 2]))
        wanted.append(number * number + wanted[number // 2])
    killed = set()
    for done in range(20, 400, 40):
        aliquot.wait(refs, num_returns=done, timeout=40)
        for pid in sorted(set(os.listdir(tmp_path)) - killed)[:1]:
            killed.add(pid)
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    assert get(refs) == wanted
    assert killed
