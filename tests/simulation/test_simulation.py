import re
from functools import partial

import pytest

from aliquot._client.state import actor_lane, lanes, links, references, streams, task_lane
from aliquot._control import controller
from aliquot._control.work import actors, leases, objects, workers
from aliquot._wire import messages
from tests.simulation.violations import Violation
from tests.simulation.world import World


@pytest.mark.parametrize("first", range(0, 24, 6))
def test_every_promise_holds_in_seeded_histories(first):
    for seed in range(first, first + 6):
        assert World(seed).run().handled


def test_a_seed_replays_its_history_exactly():
    first, second = [], []
    World(7, first.append).run()
    World(7, second.append).run()

    assert len(first) > 100
    assert first == second


def hand_over_at_the_kill_and_not_at_the_exit(patch):
    kill = workers.kill

    def hasty(state, worker, *args, **kwargs):
        kill(state, worker, *args, **kwargs)
        if worker.actor is not None and worker.actor.death:
            workers.release(state, worker)

    patch.setattr(workers, "kill", hasty)


def restart_an_actor_in_any_bundle(patch):
    patch.setattr(actors, "_needs_for_restart", lambda state, actor, worker: actor.spec.needs)


def wake_nobody_when_a_share_comes_back(patch):
    release = workers.release

    def quiet(state, worker):
        pool = worker.pool
        release(state, worker)
        state.unsettled.pop(pool, None)

    patch.setattr(workers, "release", quiet)


def keep_the_demand_of_cancelled_tasks(patch):
    def deaf(state, client, message):
        if message.tasks:
            leases.on_want(state, client, message)

    patch.setitem(controller.FROM_CLIENTS, messages.Want, deaf)


def keep_what_a_freed_container_held(patch):
    patch.setattr(objects, "_unpinned", lambda state, ids: [])


def send_returned_calls_again_in_reverse(patch):
    requeue = lanes.CallLane.requeue
    patch.setattr(lanes.CallLane, "requeue", lambda lane, returned: requeue(lane, returned[::-1]))


def take_back_the_running_task_too(patch):
    take_back = links.WorkerLink.take_back
    patch.setattr(links.WorkerLink, "take_back", lambda link, lease, started: take_back(link, lease, 0))


def ignore_a_closed_lease(patch):
    patch.setattr(links.WorkerLink, "take_back", lambda link, lease, started: None)


def repeat_the_items_of_a_retried_stream(patch):
    add = streams.Stream.add
    patch.setattr(streams.Stream, "add", lambda stream, _, *item: add(stream, stream._received, *item))


def let_go_of_the_arguments_once_a_call_is_made(patch):
    enqueue = lanes.CallLane.enqueue

    def careless(lane, call):
        call.pins = None
        enqueue(lane, call)

    patch.setattr(lanes.CallLane, "enqueue", careless)


def drop_a_reference_once_however_often_it_came(patch):
    drop = references.References._drop

    def once(self, hold):
        hold.times = 1
        drop(self, hold)

    patch.setattr(references.References, "_drop", once)


def go_on_calling_an_actors_dead_worker(patch):
    patch.setattr(actor_lane.ActorLane, "leave", lambda lane, worker: None)


def ignore_the_request_for_a_recount(patch):
    patch.setattr(task_lane.TaskLane, "recount", lambda lane: None)


# A rare fault shows within a few seeds if programs do only what leads to it.
ACTIONS = {
    restart_an_actor_in_any_bundle: "create_group fill_group crash_actor kill_actor remove_group add_node",
    send_returned_calls_again_in_reverse: (
        "create_actor call_actor call_actor call_actor interrupt_calls crash_actor kill_actor finish_a_task"
    ),
    go_on_calling_an_actors_dead_worker: "create_actor call_actor crash_actor",
    drop_a_reference_once_however_often_it_came: "create_actor find_actor find_actor find_actor drop",
}


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (hand_over_at_the_kill_and_not_at_the_exit, "granted past 1|should have .* free|lacks"),
        (restart_an_actor_in_any_bundle, "a restart left the actor's bundle"),
        (wake_nobody_when_a_share_comes_back, "waits although it fits|keeps its bundles"),
        (keep_the_demand_of_cancelled_tasks, "the demand is|the controller knows of"),
        (keep_what_a_freed_container_held, "never freed"),
        (send_returned_calls_again_in_reverse, "out of order"),
        (take_back_the_running_task_too, "without a retry|two workers at once"),
        (ignore_a_closed_lease, "nothing will answer it|never began was charged|the controller knows of"),
        (repeat_the_items_of_a_retried_stream, "items came out of order"),
        (let_go_of_the_arguments_once_a_call_is_made, "freed before"),
        (drop_a_reference_once_however_often_it_came, "never freed"),
        (
            go_on_calling_an_actors_dead_worker,
            "not where it was said|nothing will answer|never comes to rest",
        ),
        (ignore_the_request_for_a_recount, "waits although it fits|the demand is|the controller knows of"),
    ],
)
def test_a_planted_fault_is_caught_and_its_seed_replays_it(monkeypatch, plant, complaint):
    plant(monkeypatch)
    world = partial(World, outages=False, actions=ACTIONS.get(plant, "").split())

    with pytest.raises(Violation, match=complaint) as caught:
        for seed in range(300):
            world(seed).run()
    with pytest.raises(Violation) as replayed:
        world(int(re.search(r"--seed (\d+)", str(caught.value))[1])).run()

    assert str(replayed.value) == str(caught.value)
