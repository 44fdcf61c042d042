import pytest

from aliquot._wire import messages, queries
from tests.control.harness import DRIVER, Rig


def block_all(rig, lane):
    """Each task blocks as soon as it has a worker. Return their leases."""
    while running := [each for each in rig.leases(lane) if not rig.state.workers[each.worker].blocked]:
        rig.block(running[0])
    return rig.leases(lane)


@pytest.mark.parametrize(("seconds_each", "most"), [(0.1, 9), (3, 40)])
def test_tasks_that_wait_their_turn_at_an_actor_share_a_few_processes(seconds_each, most):
    rig = Rig(CPU=2)
    lane = rig.submit(100, CPU=1)

    for _ in range(100):
        block_all(rig, lane)
        rig.wait(seconds_each)
        rig.finish(rig.leases(lane)[0])
        assert len(rig.state.workers) <= most


def test_tasks_that_wait_for_each_other_all_start_in_the_end():
    rig = Rig(CPU=2)
    lane = rig.submit(64, CPU=1)

    assert len(block_all(rig, lane)) == 9
    (row,) = rig.ask(queries.Status({}))["waiting"]
    assert row["count"] == 55 and "blocked tasks" in row["cause"]
    while len(block_all(rig, lane)) < 64:
        rig.wait(1)
        assert rig.now < 12


def test_they_start_even_if_the_blocked_ones_poll_and_keep_children_busy():
    rig = Rig(CPU=2)
    lane = rig.submit(16, CPU=1)
    first = block_all(rig, lane)[0]
    rig.submit(client=first.worker, CPU=1)

    while len(block_all(rig, lane)) < 16:
        rig.block(first, False)
        rig.block(first)
        rig.wait(1)
        assert rig.now < 15


@pytest.mark.parametrize(("levels", "children"), [(8, 2), (3, 7)])
def test_recursion_runs_depth_first(levels, children):
    rig = Rig(CPU=2)
    rig.submit(CPU=1)
    unfinished, most, ended = {}, 0, 0
    while rig.state.leases:
        lease = next(lease for lease in rig.state.leases.values() if not lease.worker.blocked)
        leased, caller = (
            next(e for e in rig.leases(lease.lane.number) if e.lease == lease.id),
            lease.lane.client,
        )
        if lease.worker.depth <= levels and lease.worker not in unfinished:
            unfinished[lease.worker] = children
            rig.submit(children, leased.worker, CPU=1)
            rig.block(leased)
            most = max(most, len(rig.state.workers))
            continue
        unfinished.pop(lease.worker, None)
        rig.finish(leased)
        ended += 1
        if caller in unfinished:
            unfinished[caller] -= 1
            if not unfinished[caller]:
                rig.tell(messages.Blocked(caller.lease.id, False), caller.id)

    assert ended == sum(children**level for level in range(levels + 1))
    assert most <= 8 + 3 * levels
    assert not rig.state.clients[DRIVER].job.blocked_tasks


def test_one_jobs_blocked_tasks_do_not_defer_another_jobs():
    rig = Rig(CPU=2)
    block_all(rig, rig.submit(100, CPU=1))

    assert rig.leases(rig.submit(client=rig.add_driver(DRIVER + 1), CPU=1))


def test_tasks_that_ask_for_a_fraction_of_a_cpu_count_for_that_much():
    rig = Rig(CPU=1)

    assert len(block_all(rig, rig.submit(100, CPU=0.25))) == 19


@pytest.mark.parametrize("in_child_process", [False, True])
def test_a_task_that_keeps_the_cpus_that_its_calls_need_is_warned_of_once(in_child_process):
    rig = Rig(CPU=1)
    (parent,) = rig.leases(rig.submit(CPU=1))
    if in_child_process:
        rig.add_driver(77, parent=parent.worker)
    rig.submit(3, client=77 if in_child_process else parent.worker, CPU=1)

    rig.wait(8)
    assert not rig.warnings()
    rig.wait(30)

    (warning,) = rig.warnings()
    assert "waits for CPUs that its caller" in warning and "num_cpus=0" in warning


def test_calls_that_can_have_another_tasks_cpus_bring_no_warning():
    rig = Rig(CPU=2)
    parent, _ = rig.leases(rig.submit(2, CPU=1))
    rig.submit(client=parent.worker, CPU=1)

    rig.wait(30)

    assert not rig.warnings()
