import pytest

from aliquot._control.state.records import ActorState, GroupState
from aliquot._control.views.reasons import Reasons
from aliquot._wire import messages
from aliquot._wire.specs import GroupSpec, Needs
from tests.control.harness import Rig, amounts


def ranked(priority, group=None, **wanted):
    return Needs(amounts(**wanted), group=group.spec.id if group else 0, priority=priority)


def spot(priority=0, **wanted):
    return ranked(priority, **wanted)._replace(preemptible=True, grace_period=7.0)


def create_group(rig, bundles, **terms):
    spec = GroupSpec(rig.new_id(), tuple(amounts(**each) for each in bundles), "PACK", (), "", False, **terms)
    rig.tell(messages.CreateGroup(0, spec))
    return rig.state.groups[spec.id]


def preempted(rig):
    return [client for client, message in rig.sent if type(message) is messages.Preempt]


def asked_to_make_way(rig):
    return [message.lease for message in rig.all(messages.EndLease)]


def test_higher_priority_goes_first_and_equals_go_in_order():
    rig = Rig(GPU=1)
    running = rig.create_actor(GPU=1)
    waiting = [rig.create_actor(ranked(priority, GPU=1)) for priority in (0, -1, 5, 0, 5)]

    served = []
    for _ in waiting:
        rig.end_actor(running)
        (running,) = (actor for actor in waiting if actor.worker)
        served.append(waiting.index(running))

    assert served == [2, 4, 0, 3, 1]


def test_a_group_of_higher_priority_is_reserved_before_an_older_equal_one():
    rig = Rig(GPU=1)
    holder = rig.create_actor(GPU=1)
    older, higher = create_group(rig, [{"GPU": 1}]), create_group(rig, [{"GPU": 1}], priority=1)

    rig.end_actor(holder)

    assert (older.state, higher.state) == (GroupState.PENDING, GroupState.CREATED)


@pytest.mark.parametrize(("priority", "makes_way"), [(2, False), (3, True), (4, True)])
def test_a_lease_makes_way_for_its_equals_and_betters_alone(priority, makes_way):
    rig = Rig(CPU=1)
    (lease,) = rig.leases(rig.submit(50, needs=ranked(3, CPU=1)))

    rig.submit(1, needs=ranked(priority, CPU=1))

    assert asked_to_make_way(rig) == [lease.lease] * makes_way


def test_lanes_of_equal_priority_take_turns():
    rig = Rig(CPU=1)
    lanes = [rig.submit(50, needs=ranked(3, CPU=1)) for _ in range(2)]

    turns = []
    for _ in range(6):
        (lane,) = (lane for lane in lanes if rig.leases(lane))
        turns.append(lanes.index(lane))
        rig.finish(*rig.leases(lane))

    assert turns.count(0) - turns.count(1) in (0, 2)
    assert turns[2:] == turns[2:4] * 2


def test_a_share_passes_on_only_when_its_preempted_holder_is_gone_and_costs_it_no_restart():
    rig = Rig(GPU=1)
    low = rig.create_actor(spot(GPU=1))
    process = low.worker.id
    high = rig.create_actor(ranked(1, GPU=1))

    assert rig.all(messages.KillWorker) == [messages.KillWorker(process, 7.0)]
    assert high.worker is None
    assert "was preempted, and ends within its grace period" in Reasons(rig.state).of(high).fix

    rig.exit(process)
    assert (high.state, low.state) == (ActorState.ALIVE, ActorState.RESTARTING)
    assert Reasons(rig.state).of(low).cause.startswith("was preempted 1 time, and needs 1 GPU")

    rig.end_actor(high)
    assert (low.state, low.restarts) == (ActorState.ALIVE, 0)


@pytest.mark.parametrize("holder", [ranked(0, GPU=1), spot(1, GPU=1), spot(2, GPU=1)])
def test_only_preemptible_work_of_lower_priority_is_preempted(holder):
    rig = Rig(GPU=1)
    rig.create_actor(holder)

    rig.create_actor(ranked(1, GPU=1))

    assert not preempted(rig)


def test_nothing_is_preempted_until_that_would_make_room():
    rig = Rig(GPU=2)
    steady, low = rig.create_actor(GPU=1), rig.create_actor(spot(GPU=1))
    rig.create_actor(ranked(1, GPU=2))
    assert not preempted(rig)

    rig.end_actor(steady)

    assert preempted(rig) == [low.worker.id]


def test_the_lowest_priority_goes_first_then_the_newest_and_none_needlessly():
    rig = Rig(GPU=4, CPU=1)
    older, lowest, newer, _ = (rig.create_actor(spot(priority, GPU=1)) for priority in (1, 0, 1, 2))
    rig.create_actor(spot(-5, CPU=1))

    rig.create_actor(ranked(9, GPU=2))

    assert preempted(rig) == [lowest.worker.id, newer.worker.id]
    assert not older.worker.ending


@pytest.mark.parametrize(("each_holds", "victims"), [(1, 3), (4, 1)])
def test_room_is_made_for_all_waiting_tasks_at_once(each_holds, victims):
    rig = Rig(GPU=8)
    for _ in range(8 // each_holds):
        rig.create_actor(spot(GPU=each_holds))

    lane = rig.submit(3, needs=ranked(1, GPU=1))
    assert len(preempted(rig)) == victims

    for worker in preempted(rig):
        rig.exit(worker)
    assert (len(rig.leases(lane)), len(preempted(rig))) == (3, victims)


def test_a_victim_does_not_get_its_share_back_while_the_others_are_leaving():
    rig = Rig(GPU=2, CPU=1)
    rig.submit(5, needs=ranked(9, CPU=1))  # It is the one for which the scheduler holds room back.
    first, second = (rig.create_actor(spot(GPU=1)) for _ in range(2))
    high = rig.create_actor(ranked(1, GPU=2))

    rig.exit(first.worker.id)
    assert first.worker is None
    rig.exit(second.worker.id)

    assert high.state is ActorState.ALIVE


def test_a_task_does_not_preempt_the_work_that_it_came_from():
    rig = Rig(GPU=1)
    parent = rig.create_actor(spot(GPU=1))

    rig.submit(1, parent.worker.id, ranked(1, GPU=1))

    assert not preempted(rig)


def test_a_preempted_group_empties_gives_way_and_comes_back_with_its_actors():
    rig = Rig(GPU=2)
    low = create_group(rig, [{"GPU": 1}] * 2, preemptible=True, grace_period=3.0)
    members = [rig.create_actor(ranked(0, low, GPU=1)) for _ in range(2)]
    high = create_group(rig, [{"GPU": 1}], priority=1)
    assert rig.all(messages.Preempt) == [messages.Preempt(3.0)] * 2

    rig.exit(members[0].worker.id)
    assert (high.state, members[0].worker) == (GroupState.PENDING, None)
    assert "which is being preempted" in Reasons(rig.state).of(members[0]).cause
    rig.exit(members[1].worker.id)
    assert (high.state, low.state) == (GroupState.CREATED, GroupState.RESCHEDULING)

    rig.remove_group(high)
    assert [actor.state for actor in members] == [ActorState.ALIVE] * 2


def test_a_group_preempts_only_what_its_bundles_need():
    rig = Rig(GPU=4)
    actors = [rig.create_actor(spot(GPU=1)) for _ in range(4)]

    group = create_group(rig, [{"GPU": 1}] * 2, priority=1)
    for worker in preempted(rig):
        rig.exit(worker)

    assert group.state is GroupState.CREATED
    assert [actor.preemptions for actor in actors] == [0, 0, 1, 1]


def test_explain_names_the_request_of_higher_priority_that_is_ahead():
    rig = Rig(GPU=1)
    rig.create_actor(GPU=1)
    low, high = rig.create_actor(GPU=1), rig.create_actor(ranked(4, GPU=1))

    reasons = Reasons(rig.state)

    assert reasons.of(low).cause.endswith(
        "with priority 0, it is behind the actor Actor, which has priority 4"
    )
    assert reasons.of(high).fix.endswith("Priority takes a share only from work that is preemptible.")
