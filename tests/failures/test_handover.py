"""A GPU share passes on only once its holder's whole tree is gone, and pending work ends at once."""

import atexit
import os
import signal
import threading
import time

import pytest

import aliquot
from aliquot._client import current
from aliquot._wire import queries
from aliquot.exceptions import (
    ActorDiedError,
    ActorPlacementGroupRemoved,
    TaskCancelledError,
    TaskPlacementGroupRemoved,
)
from aliquot.util import placement_group, remove_placement_group
from tests.failures.work import (
    Host,
    attempts,
    call,
    devices,
    fail_at_first,
    get,
    start_stubborn_family,
    stay,
    wait_until_whole,
    within,
)
from tests.support import Gate, eventually

pytestmark = pytest.mark.usefixtures("runtime")


def survivors_at_handover(pids):
    """Zombies count: the tree must have been reaped."""
    return call.options(num_gpus=4).remote(lambda: [pid for pid in pids if os.path.exists(f"/proc/{pid}")])


def waiting_demand():
    client = current.client()
    client.report_exactly()
    demand = client.ask(queries.Demand())
    return demand["waiting"] + demand["groups"]


@pytest.mark.parametrize("ending", ["crash", "kill", "exit_actor", "last handle", "group removed"])
def test_an_actors_gpu_passes_on_only_after_its_whole_tree(ending):
    group = placement_group([{"GPU": 1}]) if ending == "group removed" else None
    actor = Host.options(num_gpus=0.5, **(within(group) if group else {})).remote()
    pids = get(actor.call.remote(start_stubborn_family))
    survivors = survivors_at_handover(pids)

    if ending == "crash":
        os.kill(pids[0], signal.SIGKILL)
    elif ending == "kill":
        aliquot.kill(actor)
    elif ending == "exit_actor":
        actor.call.remote(aliquot.actor.exit_actor)
    elif ending == "last handle":
        del actor
    else:
        remove_placement_group(group)

    assert get(survivors) == []


@pytest.mark.parametrize("max_calls", [1, 0])
def test_a_tasks_gpu_passes_on_only_after_its_whole_tree(max_calls):
    pids = get(call.options(num_gpus=0.25, max_calls=max_calls).remote(start_stubborn_family))

    assert get(survivors_at_handover(pids)) == []


@pytest.mark.parametrize(
    "linger",
    [
        pytest.param(lambda: threading.Thread(target=time.sleep, args=[100]).start(), id="thread"),
        pytest.param(lambda: atexit.register(time.sleep, 100), id="exit hook", marks=pytest.mark.slow),
    ],
)
def test_what_a_finished_task_left_running_does_not_keep_its_gpu(linger):
    pids = get(call.options(num_gpus=1).remote(lambda: [linger(), os.getpid()][1:]))

    assert get(survivors_at_handover(pids)) == []


def test_removing_a_group_that_waits_ends_every_wait_for_it_and_its_demand():
    group = placement_group([{"GPU": 1}] * 5)
    actor = Host.options(num_gpus=1, max_restarts=-1, **within(group)).remote()
    ready, method = group.ready(), actor.call.remote(devices)
    task = call.options(num_gpus=1, max_retries=-1, **within(group)).remote(devices)
    assert get(call.options(num_gpus=4).remote(devices)) == "0,1,2,3"
    assert waiting_demand()

    remove_placement_group(group)

    assert not waiting_demand()
    for ref in (ready, task, call.options(num_gpus=1, **within(group)).remote(devices)):
        with pytest.raises(TaskPlacementGroupRemoved):
            get(ref)
    with pytest.raises(ActorPlacementGroupRemoved):
        get(method)


def test_removing_a_group_fails_its_running_task_with_no_retry(tmp_path):
    group, began, log = placement_group([{"CPU": 1}]), Gate(tmp_path / "began"), tmp_path / "attempts"
    running = call.options(max_retries=-1, **within(group)).remote(fail_at_first, log, 1, lambda: stay(began))
    began.wait()

    remove_placement_group(group)

    with pytest.raises(TaskPlacementGroupRemoved):
        get(running)
    wait_until_whole()
    assert attempts(log) == 1


def test_no_call_reaches_an_actor_once_its_group_has_been_removed():
    for _ in range(20):  # The call races with the news of the actor's death.
        group = placement_group([{"CPU": 1}])
        actor = Host.options(num_cpus=1, **within(group)).remote()
        get(actor.call.remote(os.getpid))

        remove_placement_group(group)

        with pytest.raises(ActorPlacementGroupRemoved):
            get(actor.call.remote(os.getpid))


@pytest.mark.parametrize("stage", ["waits for a GPU", "waits for an argument", "is in its constructor"])
def test_killing_an_unborn_actor_fails_its_calls_and_keeps_nothing(tmp_path, stage):
    began, never = Gate(tmp_path / "began"), call.options(num_gpus=5).remote(devices)
    if stage == "is in its constructor":
        actor = Host.options(num_gpus=4, max_restarts=-1).remote(lambda: stay(began))
        began.wait()
    else:
        actor = Host.options(num_gpus=5).remote(never if stage == "waits for an argument" else None)
    waiting = actor.call.remote(devices)

    aliquot.kill(actor)
    aliquot.cancel(never)

    assert not waiting_demand()
    with pytest.raises(ActorDiedError):
        get(waiting)
    with pytest.raises(TaskCancelledError):
        get(never)
    assert get(call.options(num_gpus=4, num_cpus=4).remote(devices)) == "0,1,2,3"


def test_the_waiting_tasks_of_a_dead_caller_leave_no_demand():
    caller = Host.remote()
    get(caller.call.remote(lambda: [call.options(num_gpus=5).remote(devices) for _ in range(10)] and None))
    eventually(waiting_demand)

    aliquot.kill(caller)

    eventually(lambda: not waiting_demand())


def test_cancelling_a_call_that_waits_for_its_argument_lets_the_actors_later_calls_run():
    actor, never = Host.remote(), call.options(num_gpus=5).remote(devices)
    stuck, later = actor.call.remote(abs, never), actor.call.remote(abs, -1)

    aliquot.cancel(stuck)

    assert get(later) == 1
    with pytest.raises(TaskCancelledError):
        get(stuck)
    aliquot.cancel(never)
