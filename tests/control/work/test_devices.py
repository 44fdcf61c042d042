import pytest

from aliquot._control.state.records import ActorState, GroupState
from aliquot._core import WHOLE, FrameError
from aliquot._wire import messages, queries
from aliquot._wire.payloads import failure_text
from aliquot._wire.specs import Needs
from tests.control.cards import GIB, actor_of, add_node, card, cause, group_of, places, rig_with, shares
from tests.control.harness import amounts

XID = "it has fallen off the bus (Xid 79)"


def fail(rig, device, node="home"):
    rig.report(node, messages.DeviceFailed(device, XID))


def restartable(rig, needs):
    actor = rig.create_actor(needs)
    actor.spec = actor.spec._replace(max_restarts=-1)
    return actor


def inside(group, *bundles, **wanted):
    return Needs(amounts(**wanted), group=group.spec.id, bundles=bundles)


# Requests in bytes.


def test_bytes_become_a_share_of_the_chosen_card_rounded_up():
    rig = rig_with(card(24), card(80))

    small, large = actor_of(rig, 8), actor_of(rig, 30)

    assert (shares(rig, small), shares(rig, large)) == ({0: 0.3334}, {1: 0.375})
    assert [order.gpu_memory for order in rig.all(messages.StartWorker)] == [8 * GIB, 30 * GIB]


def test_bytes_and_fractions_never_overbook_a_card_together():
    rig = rig_with(card(40))
    fraction = rig.create_actor(GPU=0.6)

    waiting = actor_of(rig, 20)

    assert waiting.worker is None
    assert cause(rig, waiting).startswith("needs 20 GiB of GPU memory on one device; GPU 0 has 16 GiB free")
    rig.end_actor(fraction)
    assert shares(rig, waiting) == {0: 0.5}


@pytest.mark.parametrize(
    ("cards", "lack"),
    [([card(24), card(24)], "the most on one device is 24 GiB"), ([card()], "the size of no GPU is known")],
)
def test_bytes_that_no_card_has_are_warned_of(cards, lack):
    rig = rig_with(*cards)

    actor_of(rig, 30)
    rig.wait(5)

    (warning,) = rig.warnings()
    assert f"needs 30 GiB of GPU memory on one device, but {lack}" in warning


def test_bundles_in_bytes_hold_work_in_bytes():
    rig = rig_with(card(24), card(80))
    group = group_of(rig, 60, 20, 20)

    actors = [actor_of(rig, gib, group=group.spec.id, bundles=(at,)) for at, gib in enumerate((60, 20, 20))]

    assert sorted(sum(shares(rig, actor).values()) for actor in actors) == [0.25, 0.75, 0.8334]


def test_a_waiting_group_in_bytes_is_explained_in_bytes():
    rig = rig_with(card(80))
    actor_of(rig, 40)

    assert cause(rig, group_of(rig, 30, 30)).startswith("needs 60 GiB of GPU memory for its 2 bundles")


def test_bytes_beyond_a_bundles_fraction_are_refused_with_both_figures():
    rig = rig_with(card(40))
    group = rig.create_group({"GPU": 0.25})

    actor = actor_of(rig, 20, group=group.spec.id)

    assert "20 GiB of GPU memory" in failure_text(actor.death)
    assert "0.25 of GPU 0, which is 10 GiB" in failure_text(actor.death)


def test_one_victim_makes_room_for_as_many_requests_as_its_bytes_hold():
    rig = rig_with(card(40), card(40), card(40))
    for _ in range(3):
        actor_of(rig, 40, preemptible=True, grace_period=9.0)

    for _ in range(3):
        actor_of(rig, 20, priority=1)

    assert len(rig.all(messages.Preempt)) == 2


def test_an_accelerator_type_is_matched_by_device():
    rig = rig_with(card(24, "L4"), card(80, "H100"))

    first, second = (rig.create_actor(GPU=1, **{"accelerator_type:H100": 0.001}) for _ in range(2))

    assert shares(rig, first) == {1: 1}
    assert cause(rig, second).startswith("needs 1 GPU of the type H100; GPU 1 has 0 free")


# Neighbours.


def test_several_gpus_are_joined_by_nvlink_or_else_on_one_numa_node():
    rig = rig_with(card(numa=0), card(island=1, numa=1), card(numa=1), card(island=1, numa=0), card(numa=0))

    linked, near = rig.create_actor(GPU=2), rig.create_actor(GPU=2)

    assert (list(shares(rig, linked)), list(shares(rig, near))) == ([1, 3], [0, 4])


def test_a_packed_group_takes_linked_gpus_on_the_node_that_has_them():
    rig = rig_with(card(numa=0), card(numa=1))
    add_node(rig, "linked", card(island=0), card(island=1), card(island=0), card(island=1))

    group = rig.create_group({"GPU": 1}, {"GPU": 1})

    assert sorted(places(rig, group).values()) == [("linked", [0]), ("linked", [2])]


# Failures.


def test_a_failed_device_ends_only_its_own_work_and_gives_the_cause():
    rig = rig_with(card(), card())
    victim, neighbour = rig.create_actor(GPU=1), rig.create_actor(GPU=0.5)

    fail(rig, 0)
    rig.exit(victim.worker.id)

    assert f"GPU 0 of home failed ({XID})" in failure_text(victim.death)
    assert neighbour.state is ActorState.ALIVE and not neighbour.worker.ending
    assert rig.ask(queries.Nodes())[0]["total"] == {"GPU": WHOLE}


def test_a_task_on_a_failed_device_may_be_retried():
    rig = rig_with(card(), card())
    (leased,) = rig.leases(rig.submit(GPU=1))

    fail(rig, 0)
    rig.exit(leased.worker)

    (notice,) = rig.all(messages.WorkerGone)
    assert notice.retriable and XID in failure_text(notice.failure)


def test_an_actor_restarts_on_a_healthy_device():
    rig = rig_with(card(), card())
    actor = restartable(rig, Needs(amounts(GPU=1)))

    fail(rig, 0)
    rig.exit(actor.worker.id)

    assert shares(rig, actor) == {1: 1}


def test_status_and_explain_name_a_failed_device():
    rig = rig_with(card(), card())
    fail(rig, 1)
    fail(rig, 1)

    waiting = rig.create_actor(GPU=2)

    (node,) = rig.ask(queries.Status({}))["nodes"]
    assert [(gpu["free"], gpu["failure"]) for gpu in node["gpus"]] == [(1, None), (0, XID)]
    assert node["total"] == node["available"] == {"GPU": 1}
    assert cause(rig, waiting).endswith(f"no node has more than 1 GPU; GPU 1 of home failed ({XID})")


def test_a_bundle_gets_another_device_of_its_node_before_waiting_work_does():
    rig = rig_with(card(), card(), card())
    group = rig.create_group({"GPU": 2})
    outsider, waiting = rig.create_actor(GPU=1), rig.create_actor(GPU=1)
    first, second = (restartable(rig, inside(group, 0, GPU=1)) for _ in range(2))

    fail(rig, 0)
    rig.exit(first.worker.id)
    assert "waits for bundle 0" in cause(rig, first) and XID in cause(rig, first)
    rig.end_actor(outsider)

    assert (shares(rig, first), shares(rig, second), waiting.worker) == ({2: 1}, {1: 1}, None)


def test_a_bundle_with_no_device_left_moves_and_its_neighbours_stay():
    rig = rig_with(card(), card(), CPU=2)
    group = rig.create_group({"GPU": 1, "CPU": 1}, {"GPU": 1, "CPU": 1})
    actors = [restartable(rig, inside(group, index, GPU=1)) for index in range(2)]
    (device,), kept = shares(rig, actors[0]), places(rig, group)[1]

    fail(rig, device)
    rig.exit(actors[0].worker.id)
    assert group.state is GroupState.RESCHEDULING and XID in cause(rig, actors[0])
    assert rig.ask(queries.Demand())["groups"][0]["bundles"] == [{"CPU": WHOLE, "GPU": WHOLE}]
    add_node(rig, "spare", card(), CPU=1)

    assert places(rig, group) == {0: ("spare", [0]), 1: kept}
    assert (actors[0].worker.node.spec.id, actors[1].restarts) == ("spare", 0)


def test_a_worker_that_was_kept_for_its_gpu_gets_no_task_once_its_node_is_drained():
    rig = rig_with(CPU=1)
    add_node(rig, "leaving", card())
    lane = rig.submit(GPU=1)
    (leased,) = rig.leases(lane)
    rig.finish(leased)

    rig.controller.handle(rig.now, "leaving", 0, messages.Stopping(5.0))
    rig.want(lane, 1)

    assert not rig.leases(lane)


def test_the_failure_of_a_device_that_a_node_lacks_is_refused():
    with pytest.raises(FrameError):
        fail(rig_with(card()), 1)
