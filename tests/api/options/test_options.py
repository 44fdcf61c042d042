import numpy as np
import pytest

from aliquot._api.options.checks import (
    amounts_of,
    check_actor_options,
    check_method_options,
    check_task_options,
)
from aliquot._api.startup_options import check_init_options
from aliquot.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)


@pytest.mark.parametrize(
    ("check", "written", "meant"),
    [
        (check_task_options, "num_gpu", "num_gpus"),
        (check_task_options, "NUM_CPUS", "num_cpus"),
        (check_task_options, "max_retry", "max_retries"),
        (check_actor_options, "max_concurency", "max_concurrency"),
        (check_method_options, "num_return", "num_returns"),
        (check_init_options, "object_store_mem", "object_store_memory"),
    ],
)
def test_a_misspelt_option_gets_the_nearest_right_name(check, written, meant):
    with pytest.raises(
        (TypeError, ValueError), match=f"'{written}' is not an option.*Did you mean '{meant}'"
    ):
        check({written: None})


def test_an_actor_option_on_a_task_says_so_and_names_its_counterpart():
    with pytest.raises(ValueError, match=r"option of actors, not of remote functions\. Use max_retries"):
        check_task_options({"max_restarts": 1})


def test_unset_options_are_left_out():
    given = {"resources": None, "placement_group": "default", "num_cpus": 0}

    assert check_actor_options(given) == {"num_cpus": 0}


@pytest.mark.parametrize(
    ("check", "name", "value"),
    [
        (check_task_options, "num_gpus", 1.5),
        (check_task_options, "num_cpus", -1),
        (check_task_options, "num_cpus", "1"),
        (check_task_options, "memory", float("nan")),
        (check_task_options, "resources", {"GPU": 1}),
        (check_task_options, "resources", ["disk"]),
        (check_task_options, "num_returns", -1),
        (check_task_options, "num_returns", "several"),
        (check_task_options, "max_retries", -2),
        (check_task_options, "max_retries", True),
        (check_task_options, "max_calls", 1.0),
        (check_task_options, "retry_exceptions", ValueError),
        (check_task_options, "scheduling_strategy", "PACK"),
        (check_task_options, "fallback_strategy", [{"num_gpus": 1}]),
        (check_task_options, "placement_group", "mine"),
        (check_actor_options, "name", ""),
        (check_actor_options, "lifetime", "forever"),
        (check_actor_options, "max_concurrency", 0),
        (check_actor_options, "concurrency_groups", {"io": 0}),
        (check_method_options, "tensor_transport", "nixl"),
        (check_init_options, "local_mode", True),
        (check_init_options, "_system_config", {"a": 1}),
    ],
)
def test_a_bad_or_unsupported_value_is_refused_by_name(check, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        check({name: value})


def test_numpy_integers_become_plain_ones():
    assert type(check_task_options({"num_returns": np.int64(2)})["num_returns"]) is int


def test_amounts_are_in_units_and_keep_their_zeros():
    options = {"num_cpus": 0, "num_gpus": 0.57, "resources": {"disk": 2}, "accelerator_type": "H100"}

    assert amounts_of(options) == {"CPU": 0, "GPU": 5700, "disk": 20_000, "accelerator_type:H100": 10}


def test_a_strategy_takes_one_way_of_naming_bundles():
    assert PlacementGroupSchedulingStrategy(None, bundle_index=2).placement_group_bundle_index == 2
    assert PlacementGroupSchedulingStrategy(None, bundle_indices=range(2)).bundle_indices == (0, 1)
    with pytest.raises(ValueError, match="only one of"):
        PlacementGroupSchedulingStrategy(None, 0, bundle_indices=[1])
    with pytest.raises(ValueError, match="each only once"):
        PlacementGroupSchedulingStrategy(None, bundle_indices=[1, 1])


def test_a_task_cannot_span_bundles():
    with pytest.raises(ValueError, match="Only an actor"):
        check_task_options(
            {"scheduling_strategy": PlacementGroupSchedulingStrategy(None, bundle_indices=[0, 1])}
        )


def test_node_affinity_needs_a_node_id():
    with pytest.raises(TypeError, match="NodeID"):
        NodeAffinitySchedulingStrategy({"NodeID": "ab"}, soft=False)
