"""What those projects build by hand on Ray, and can ask for here."""

import os
import threading

import pytest

from aliquot.util.scheduling_strategies import PlacementGroupSchedulingStrategy


def mask():
    return os.environ["CUDA_VISIBLE_DEVICES"]


def test_a_groups_devices_are_known_in_order_without_starting_a_process(ray, group):
    node = ray.get_runtime_context().get_node_id()

    assert [(place.node_id, list(place.gpu_ids)) for place in group.devices()] == [
        (node, ["4"]),
        (node, ["5"]),
    ]


def test_an_actor_can_see_its_groups_gpus_while_charged_for_one(ray, probe, group):
    first, second = (PlacementGroupSchedulingStrategy(group, index) for index in range(2))
    run = probe(num_gpus=1, scheduling_strategy=second, show_group_gpus=True)

    assert run(mask) == "4,5"
    assert run(lambda: (ray.get_gpu_ids(), ray.get_runtime_context().get_gpu_positions())) == (["5"], [1])
    assert probe(num_gpus=1, scheduling_strategy=first)(mask) == "4"


def test_an_actor_that_spans_bundles_is_charged_on_each(ray, probe, group):
    both = PlacementGroupSchedulingStrategy(group, bundle_indices=[0, 1])

    assert probe(num_cpus=0, num_gpus=1.0, scheduling_strategy=both)(mask) == "4,5"
    free = ray.available_resources()
    assert [free[f"GPU_group_{index}_{group.id.hex()}"] for index in range(2)] == [0.5, 0.5]


def test_a_handle_says_whether_its_actor_lives_and_when_it_dies(ray):
    actor = ray.remote(type("Engine", (), {"crash": lambda self: os._exit(3)})).remote()
    death = ray.util.actor_death(actor)
    assert ray.util.actor_is_alive(actor)
    assert ray.wait([death], timeout=0)[0] == []

    actor.crash.remote()

    assert "3" in ray.get(death)
    assert not ray.util.actor_is_alive(actor)


def test_an_error_that_does_not_pickle_keeps_its_type_and_message(ray):
    def fail():
        error = LookupError("no such sample")
        error.lock = threading.Lock()
        raise error

    with pytest.raises(LookupError, match="no such sample"):
        ray.get(ray.remote(fail).remote())
