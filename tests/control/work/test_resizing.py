import pytest

from aliquot._control.state.records import ActorState, GroupState
from aliquot._control.views.reasons import Reasons
from aliquot._core import WHOLE
from aliquot._wire import messages, queries
from aliquot._wire.payloads import failure_text
from aliquot._wire.specs import GroupSpec, Needs
from tests.control.cards import cause, places
from tests.control.harness import Rig, amounts

ONE = {"GPU": 1}


def add(rig, group, *bundles, request=None):
    added = tuple(amounts(**each) for each in bundles)
    return rig.ask(queries.AddBundles(group.spec.id, request or rig.new_id(), added, ()))


def remove(rig, group, *indices):
    return rig.ask(queries.RemoveBundles(group.spec.id, indices))


def inside(group, *bundles, **wanted):
    return Needs(amounts(**wanted), group=group.spec.id, bundles=bundles)


def test_new_bundles_come_all_or_none_while_the_old_ones_serve():
    rig = Rig(GPU=3)
    group, outsider = rig.create_group(ONE), rig.create_actor(GPU=1)
    before = places(rig, group)

    assert add(rig, group, ONE, ONE) == 1
    old, new = (rig.create_actor(inside(group, index, GPU=1)) for index in (0, 2))
    assert places(rig, group) == before and old.state is ActorState.ALIVE
    assert "needs 2 GPUs for its 2 new bundles; only 1 of 3 is free" in cause(rig, new)
    rig.end_actor(outsider)

    assert group.state is GroupState.CREATED and new.state is ActorState.ALIVE
    assert places(rig, group)[0] == before[0] and not old.worker.ending


def test_bundles_that_can_never_come_name_the_way_back():
    rig = Rig(GPU=1)
    group = rig.create_group(ONE)

    add(rig, group, ONE)

    assert "remove_bundles()" in Reasons(rig.state).of(group).fix


def test_work_that_lacks_only_cpus_is_told_nothing_of_gpus():
    rig = Rig(GPU=1, CPU=1)
    group = rig.create_group(ONE, {"CPU": 1})
    remove(rig, group, 1)

    actor = rig.create_actor(inside(group, CPU=1))

    assert failure_text(actor.death).endswith("holds that.")


def test_a_repeated_request_adds_nothing():
    rig = Rig(GPU=4)
    group = rig.create_group(ONE)

    assert [add(rig, group, ONE, request=7) for _ in range(2)] == [1, 1]
    assert group.indices == [0, 1]


def test_a_removed_bundle_keeps_its_device_until_its_process_is_gone():
    rig = Rig(GPU=2)
    group = rig.create_group(ONE, ONE)
    leaving, staying = (rig.create_actor(inside(group, index, GPU=1)) for index in range(2))
    worker, waiting, kept = leaving.worker, rig.create_actor(GPU=1), places(rig, group)[1]

    assert remove(rig, group, 0) == ""
    assert "its bundle 0 was removed" in failure_text(leaving.death) and waiting.worker is None
    assert "exiting" in cause(rig, waiting)
    rig.exit(worker.id)

    assert waiting.state is staying.state is ActorState.ALIVE
    assert places(rig, group) == {1: kept}


@pytest.mark.parametrize("wanted", [ONE, {}])
def test_work_for_a_removed_bundle_fails_at_once(wanted):
    rig = Rig(GPU=2)
    group = rig.create_group(ONE, ONE)
    remove(rig, group, 1)

    actor = rig.create_actor(inside(group, 1, **wanted))

    assert "bundle 1 was removed" in failure_text(actor.death)


def test_waiting_work_that_only_a_removed_bundle_could_hold_fails():
    rig = Rig(GPU=1, CPU=1)
    group = rig.create_group(ONE, {"CPU": 1})
    _, waiting = (rig.create_actor(inside(group, GPU=1)) for _ in range(2))

    remove(rig, group, 0)

    assert "no bundle of the placement group" in failure_text(waiting.death)


def test_giving_up_the_bundles_that_do_not_fit_makes_a_group_ready():
    rig = Rig(GPU=1)
    group = rig.create_group(ONE, ONE)

    remove(rig, group, 0)
    assert group.state is GroupState.CREATED
    add(rig, group, ONE)
    assert group.state is GroupState.RESCHEDULING
    remove(rig, group, 2)

    assert group.state is GroupState.CREATED and list(places(rig, group)) == [1]


def test_a_group_keeps_at_least_one_bundle():
    rig = Rig(GPU=1)
    group = rig.create_group(ONE)

    assert "none left" in remove(rig, group, 0) and "no bundle 1" in remove(rig, group, 1)
    assert group.indices == [0]


def test_strict_strategies_bind_new_bundles_too():
    rig = Rig(GPU=1, CPU=2)
    packed = rig.create_group(ONE, strategy="STRICT_PACK")
    spread = rig.create_group({"CPU": 1}, strategy="STRICT_SPREAD")
    rig.add_node("large", GPU=4, CPU=2)

    add(rig, packed, ONE)
    add(rig, spread, {"CPU": 1})

    assert [node for node, _ in places(rig, spread).values()] == ["home", "large"]
    assert "STRICT_PACK keeps it on a node that has less" in cause(rig, packed)
    (demand,) = rig.ask(queries.Demand())["groups"]
    assert (demand["bundles"], demand["selectors"]) == ([{"GPU": WHOLE}], [{"ray.io/node-id": "in(home)"}])


def test_a_lost_bundle_does_not_wait_for_new_ones():
    rig = Rig(CPU=1)
    rig.add_node("first", GPU=1)
    group = rig.create_group(ONE)
    add(rig, group, {"GPU": 8})

    rig.report("first", messages.NodeLost("it vanished"))
    rig.add_node("second", GPU=1)

    assert places(rig, group) == {0: ("second", [0])}


def test_new_bundles_do_not_take_the_room_that_a_group_of_higher_priority_counts_on():
    rig = Rig(GPU=3)
    growing = rig.create_group(ONE)
    victim = rig.create_actor(Needs(amounts(GPU=1), preemptible=True, grace_period=9.0))
    spec = GroupSpec(rig.new_id(), (amounts(GPU=1),) * 2, "PACK", (), "", False, priority=1)
    rig.tell(messages.CreateGroup(0, spec))

    add(rig, growing, ONE)
    rig.exit(victim.worker.id)

    assert rig.state.groups[spec.id].state is GroupState.CREATED and list(places(rig, growing)) == [0]
