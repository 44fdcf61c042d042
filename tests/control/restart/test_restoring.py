"""What a new head has from the journal alone, before any node has reported."""

from collections import defaultdict

import pytest

from aliquot._control.restart.journalled import JournalledController
from aliquot._control.state.records import GroupState
from aliquot._core import CLUSTER, WHOLE, decode_message, encode_message
from aliquot._wire import messages, queries
from aliquot._wire.specs import Epoch, Needs
from tests.control.cards import actor_of, add_node, card, group_of, places, shares
from tests.control.harness import Rig, amounts

ONE = {"GPU": 1}


@pytest.fixture
def rig():
    rig = Rig(JournalledController(Epoch("", 1, ""), {}))
    add_node(rig, "home", card(24), card(80), card(80))
    rig.add_driver()
    return rig


def restarted(rig):
    stored = defaultdict(dict)
    for (kind, key), row in rig.controller.take_writes().items():
        if row is not None:
            stored[kind][key] = decode_message(encode_message(row))
    successor = Rig(JournalledController(Epoch("", 2, ""), stored))
    successor.settle()
    return successor


def devices(rig):
    return rig.state.ledger.devices(CLUSTER, rig.state.nodes["home"].number)


def test_shares_that_were_asked_for_in_bytes_stay_on_their_cards(rig):
    small, large, group = actor_of(rig, 8), actor_of(rig, 30), group_of(rig, 60)

    after = restarted(rig)

    assert [shares(after, after.state.actors[each.spec.id]) for each in (small, large)] == [
        {0: 0.3334},
        {1: 0.375},
    ]
    assert places(after, after.state.groups[group.spec.id]) == {0: ("home", [2])}
    assert devices(after) == devices(rig)


def test_a_failed_gpu_stays_out_and_the_actor_that_is_ending_on_it_stays_known(rig):
    actor = rig.create_actor(GPU=2)
    failed = min(shares(rig, actor))
    rig.report("home", messages.DeviceFailed(failed, "it has fallen off the bus"))

    after = restarted(rig)

    assert devices(after) == [(at, 0, 0) if at == failed else (at, WHOLE, WHOLE) for at in range(3)]
    assert after.state.actors[actor.spec.id].worker.ending


def test_a_bundle_that_lacks_a_gpu_is_not_moved_before_its_node_has_reported_its_tasks(rig):
    group = rig.create_group({"GPU": 3})
    rig.report("home", messages.DeviceFailed(0, "it has fallen off the bus"))

    after = restarted(rig)
    add_node(after, "spare", card(), card(), card())

    assert places(after, after.state.groups[group.spec.id]) == {0: ("home", [1, 2])}


def test_a_resized_group_keeps_its_indices_and_waits_on_for_its_new_bundles(rig):
    group = rig.create_group(ONE, ONE)
    leaving = rig.create_actor(Needs(amounts(GPU=1), group=group.spec.id, bundles=(0,)))
    rig.ask(queries.RemoveBundles(group.spec.id, (0,)))
    rig.ask(queries.AddBundles(group.spec.id, 7, (amounts(GPU=4),), ()))

    after = restarted(rig)

    restored = after.state.groups[group.spec.id]
    assert (restored.indices, restored.state) == ([1, 2], GroupState.RESCHEDULING)
    assert places(after, restored) == places(rig, group)
    assert after.state.actors[leaving.spec.id].worker.ending
    add_node(after, "spare", *[card()] * 4)
    assert restored.state is GroupState.CREATED


def test_an_actor_keeps_its_priority_and_can_still_be_preempted(rig):
    actor = rig.create_actor(Needs(amounts(GPU=1), priority=-3, preemptible=True, grace_period=9.0))

    after = restarted(rig)

    assert after.state.cluster.preemptible == {-3: {after.state.actors[actor.spec.id].worker: 9.0}}
