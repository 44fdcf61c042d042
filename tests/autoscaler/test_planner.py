from dataclasses import replace

import pytest

from aliquot._gpu_memory import request_for
from aliquot.autoscaler import _packing, sdk
from aliquot.autoscaler._reasons import describe_unmet
from aliquot.autoscaler._state import Card, Request
from tests.autoscaler.world import group, node, node_type, plan, request

ONE_GPU = node_type("one", CPU=8, GPU=1)
FOUR_GPUS = node_type("four", cost=3.5, CPU=32, GPU=4)


@pytest.fixture(autouse=True, params=["highs", "fallback"])
def solver(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(_packing, "find_spec", lambda name: None)
    _packing.pack.cache_clear()
    yield
    _packing.pack.cache_clear()


def test_three_requests_of_0_6_need_three_gpus():
    assert sdk.plan([{"GPU": 0.6}] * 3, {"one": {"resources": {"GPU": 1}}}) == {"one": 3}
    assert sdk.plan([{"GPU": 0.6}] * 3, {"two": {"resources": {"GPU": 2}}}) == {"two": 2}


@pytest.mark.parametrize("shares", [3, 7, 10])
def test_n_shares_of_one_nth_need_one_gpu(shares):
    assert sdk.plan([{"GPU": 1 / shares}] * shares, {"one": {"resources": {"GPU": 1}}}) == {"one": 1}


def test_no_bundles_need_no_nodes():
    assert sdk.plan([], {"one": {"resources": {"GPU": 1}}}) == {}


def test_two_gpus_with_0_4_free_each_take_two_0_4s_but_not_a_0_6():
    shared = [node(GPU=2, devices=[0.4, 0.4])]

    assert plan([ONE_GPU], shared, waiting=[request(GPU=0.4)] * 2).launch == {}
    assert plan([ONE_GPU], shared, waiting=[request(GPU=0.6)]).launch == {"one": 1}


def test_a_whole_gpu_needs_an_untouched_device():
    assert plan([ONE_GPU], [node(GPU=2, devices=[0.9, 0.9])], waiting=[request(GPU=1)]).launch == {"one": 1}


@pytest.mark.parametrize(("gpus", "launch"), [(3, {"one": 3}), (4, {"four": 1}), (9, {"four": 2, "one": 1})])
def test_the_cheapest_mix_of_types_is_chosen(gpus, launch):
    assert plan([ONE_GPU, FOUR_GPUS], waiting=[request(GPU=1)] * gpus).launch == launch


def test_at_one_price_cpu_work_gets_the_node_without_gpus():
    assert plan([ONE_GPU, node_type("plain", CPU=8)], waiting=[request(CPU=8)]).launch == {"plain": 1}


def test_a_type_at_its_limit_gives_way_to_a_dearer_one():
    types = [node_type("spot", cost=0.3, most=3, GPU=1), node_type("demand", GPU=1)]
    busy = node({"aliquot/node-type": "spot"}, GPU=1, devices=[0])

    assert plan(types, [busy], waiting=[request(GPU=1)] * 5).launch == {"demand": 3, "spot": 2}


def test_bundles_past_the_limit_are_left_out_with_a_warning():
    with pytest.warns(UserWarning, match=r"leaves out 3 bundle\(s\), such as \{'GPU': 1.0\}"):
        assert sdk.plan([{"GPU": 1}] * 5, {"one": {"resources": {"GPU": 1}, "max_workers": 2}}) == {"one": 2}


def test_work_that_no_type_holds_launches_nothing_and_blocks_nothing():
    result = plan([ONE_GPU], waiting=[request(GPU=2), request(GPU=1)])

    assert (result.launch, result.unmet) == ({"one": 1}, {request(GPU=2): 1})


def test_min_workers_are_launched_and_then_used():
    types = [node_type("kept", cost=9, least=2, GPU=1), ONE_GPU]

    assert plan(types).launch == {"kept": 2}
    assert plan(types, waiting=[request(GPU=1)] * 3).launch == {"kept": 2, "one": 1}


def test_a_selector_rules_out_nodes_and_types():
    types = [ONE_GPU, node_type("east", cost=2, labels={"zone": "east"}, GPU=1)]
    west = node({"zone": "west"}, GPU=1)

    assert plan(types, [west], waiting=[request({"zone": "east"}, GPU=1)]).launch == {"east": 1}
    assert plan(types, [west], waiting=[request({"zone": "!east"}, GPU=1)] * 2).launch == {"one": 1}


def test_strict_pack_needs_one_node_for_all_its_bundles():
    bundles = [request(GPU=0.6)] * 3

    assert plan([ONE_GPU, FOUR_GPUS], groups=[group("PACK", *bundles)]).launch == {"one": 3}
    assert plan([ONE_GPU, FOUR_GPUS], groups=[group("STRICT_PACK", *bundles)]).launch == {"four": 1}


def test_strict_spread_needs_a_node_per_bundle_and_groups_share_those_nodes():
    spread = group("STRICT_SPREAD", request(CPU=1), request(CPU=1), request(CPU=2))

    assert plan([ONE_GPU], groups=[spread]).launch == {"one": 3}
    assert plan([ONE_GPU], groups=[spread] * 4).launch == {"one": 3}
    assert plan([ONE_GPU], [node(CPU=64)], groups=[spread]).launch == {"one": 2}


def test_a_group_is_tried_on_the_devices_as_they_are():
    shared = [node(GPU=3, devices=[0.7, 0.7, 0])]

    assert plan([ONE_GPU], shared, groups=[group("PACK", request(GPU=0.7), request(GPU=0.7))]).launch == {}
    assert plan([ONE_GPU], shared, groups=[group("PACK", request(GPU=0.8))]).launch == {"one": 1}


def test_no_node_is_launched_for_part_of_a_group():
    too_large, small = group("PACK", *[request(GPU=1)] * 4), group("PACK", *[request(GPU=1)] * 2)

    result = plan([node_type("one", most=3, GPU=1)], groups=[too_large, small, small])

    assert (result.launch, result.unmet) == ({"one": 2}, {too_large: 1, small: 1})


def test_a_floor_counts_busy_nodes_and_room_on_top_does_not():
    full = [node(GPU=2, devices=[0, 0])]

    assert plan([ONE_GPU], full, floor=[request(GPU=1)] * 3).launch == {"one": 1}
    assert plan([ONE_GPU], full, on_top=[request(GPU=1)] * 3).launch == {"one": 3}


def test_the_floor_and_waiting_work_need_not_fit_at_once():
    two, three = [request(GPU=1)] * 2, [request(GPU=1)] * 3

    assert plan([ONE_GPU], waiting=two, floor=three).launch == {"one": 3}
    assert plan([ONE_GPU], waiting=two, on_top=three).launch == {"one": 5}


def test_a_node_for_the_floor_also_serves_waiting_work():
    types = [ONE_GPU, node_type("plain", cost=0.1, CPU=8)]

    assert plan(types, waiting=[request(CPU=1)], floor=[request(GPU=1)]).launch == {"one": 1}


def test_a_billion_equal_requests_are_planned_as_one_kind():
    result = plan([node_type("one", most=1000, CPU=8)], waiting={request(CPU=0.5): 10**9})

    assert (result.launch, result.unmet.total()) == ({"one": 1000}, 10**9 - 16_000)


def test_memory_is_counted_to_the_byte():
    types = {"big": {"resources": {"memory": 2**41}}}

    assert sdk.plan([{"memory": 2**40}] * 2, types) == {"big": 1}
    assert sdk.plan([{"memory": 2**40}, {"memory": 2**40 + 1}], types) == {"big": 2}


@pytest.mark.parametrize(
    ("bundles", "node_types", "message"),
    [
        ({"GPU": 1}, {}, "bundles must be a list"),
        ([{"GPU": 1.5}], {}, r"bundles\[0\]\['GPU'\]"),
        ([{"CPU": 1}, {"CPU": True}], {}, r"bundles\[1\]\['CPU'\]"),
        ([{"CPU": 1}, {"CPU": -1}], {}, r"bundles\[1\]\['CPU'\]"),
        ([], {"a": {"resources": {"GPU": 0.5}}}, r"node_types\.a\.resources\.GPU: expected a whole number"),
        ([], {"a": {"resources": {"GPU": 1}, "costs": 2}}, r"node_types\.a\.costs: .* Did you mean 'cost'"),
        ([], {"a": {"resources": {"GPU": 1}, "cost": 10**400}}, "a number above 0"),
        ([], {"a": {"resources": {"GPU": 1}, "cost": float("nan")}}, "a number above 0"),
    ],
)
def test_a_wrong_argument_is_named(bundles, node_types, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sdk.plan(bundles, node_types)


GIB = 1 << 30
SIZED = {
    "small": {"resources": {"GPU": 1}, "gpu_memory": "24GiB", "cost": 1.0},
    "large": {"resources": {"GPU": 1}, "gpu_memory": "80GiB", "cost": 3.5},
}


def in_bytes(gib):
    return Request.of(request_for(gib * GIB))


@pytest.mark.parametrize(
    ("sizes", "launch"),
    [
        ([24], {"small": 1}),
        ([12, 12], {"small": 1}),
        ([13] * 6, {"large": 1}),
        ([60, 20, 10], {"large": 1, "small": 1}),
    ],
)
def test_bytes_get_the_cheapest_cards_that_hold_them(sizes, launch):
    assert sdk.plan([{"gpu_memory": f"{size}GiB"} for size in sizes], SIZED) == launch


def test_bytes_and_fractions_are_planned_on_one_card_together():
    assert sdk.plan([{"gpu_memory": "40GiB"}, {"GPU": 0.5}], SIZED) == {"large": 1}
    assert sdk.plan([{"gpu_memory": "41GiB"}, {"GPU": 0.5}], SIZED) == {"large": 1, "small": 1}


def test_a_custom_resource_named_gpu_memory_keeps_its_meaning():
    kinds = {"own": {"resources": {"gpu_memory": 80 * GIB}}}

    assert sdk.plan([{"gpu_memory": 50 * GIB}] * 2, kinds) == {"own": 2}


def test_a_strictly_packed_group_in_bytes_gets_one_node_whose_cards_hold_it():
    kinds = [replace(FOUR_GPUS, name=f"{gib}", gpu_memory=gib * GIB, cost=gib) for gib in (24, 40, 80)]

    assert plan(kinds, groups=[group("STRICT_PACK", *[in_bytes(20)] * 5)]).launch == {"40": 1}


def test_a_free_card_of_the_wrong_size_or_model_does_not_stop_a_launch():
    model = "accelerator_type:H100"
    kind = replace(node_type("h100", GPU=1, **{model: 1}), gpu_memory=80 * GIB)
    mixed = replace(
        node(GPU=2, devices=[1, 0], **{model: 1}), cards=(Card(24 * GIB), Card(80 * GIB, (model,)))
    )

    assert plan([kind], [mixed], waiting=[in_bytes(20)]).launch == {}
    assert plan([kind], [mixed], waiting=[in_bytes(30)]).launch == {"h100": 1}
    assert plan([kind], [mixed], waiting=[request(GPU=1, **{model: 0.001})]).launch == {"h100": 1}


def test_a_type_without_a_size_is_not_launched_for_bytes_and_the_reason_says_so():
    result = plan([ONE_GPU], waiting=[in_bytes(20)])

    (reason,) = describe_unmet(result, [ONE_GPU], ())
    assert not result.launch and "{'gpu_memory': '20 GiB'}" in reason and "their gpu_memory" in reason


def test_many_different_sizes_in_bytes_are_rounded_up_never_down():
    sizes = [12 * GIB + (step << 20) for step in range(1, 200)]

    assert sdk.plan([{"gpu_memory": size} for size in sizes], {"small": SIZED["small"]}) == {"small": 199}
