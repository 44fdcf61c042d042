"""The packer against a search of every assignment, and against the ledger."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest

from aliquot._core import WHOLE, Ledger
from aliquot.autoscaler._encoding import _Encoder, _Piece
from aliquot.autoscaler._packing import best_packing, pack
from aliquot.autoscaler._packing.coarsen import coarsen
from aliquot.autoscaler._packing.cuts import Cuts
from aliquot.autoscaler._packing.greedy import best_fit_decreasing
from aliquot.autoscaler._planner import offers_for
from tests.autoscaler.world import group, node, node_type, plan, request

SHARES = [0, 0.2, 0.25, 0.3, 0.45, 0.5, 0.6, 0.7, 1, 1, 2]


def problem_of(offers, requests):
    """The problem that the planner solves for an empty cluster. Its items are the requests, in order."""
    pieces = Counter({_Piece((request,)): count for request, count in requests.items()})
    return _Encoder(pieces, ()).problem((), offers)


def random_case(seed, size):
    rng = random.Random(seed)
    types = [
        node_type(
            f"g{gpus}", cost=gpus + rng.choice([0.1, 0.5, 1]), CPU=rng.choice([6, 8, 12]) * gpus, GPU=gpus
        )
        for gpus in (1, 2, 4)
    ]
    kinds = [request(CPU=rng.randint(1, 9), GPU=rng.choice(SHARES)) for _ in range(min(size, 20))]
    return types, rng.choices(kinds, k=size)


def ledger_holds(kind, requests):
    ledger = Ledger()
    ledger.add_node(kind.resources)
    return bool(ledger.reserve([ledger.shape(dict(each.amounts)) for each in requests], "STRICT_PACK"))


def least_cost(types, requests):
    @cache
    def one_node(subset):
        held = [each for bit, each in enumerate(requests) if subset >> bit & 1]
        return min((kind.cost for kind in types if ledger_holds(kind, held)), default=float("inf"))

    @cache
    def best(left):
        subsets = (
            subset for subset in range(1, left + 1) if subset & left == subset and subset & left & -left
        )
        return min((one_node(subset) + best(left ^ subset) for subset in subsets), default=0)

    return best(2 ** len(requests) - 1)


@pytest.mark.parametrize("seed", range(20))
def test_a_small_plan_costs_the_least_possible(seed):
    types, requests = random_case(seed, 8)

    assert plan(types, waiting=requests).cost == pytest.approx(least_cost(types, requests))


def best_on_offer(types, requests):
    """The fewest requests left out within the types' limits, and the least cost of that."""
    holds = cache(
        lambda kind, subset: ledger_holds(
            types[kind], [r for at, r in enumerate(requests) if subset >> at & 1]
        )
    )
    nodes = [at for at, kind in enumerate(types) for _ in range(kind.max_workers)]

    @cache
    def best(first, left):
        if first == len(nodes):
            return left.bit_count(), 0
        loads = (load for load in range(1, left + 1) if load & left == load and holds(nodes[first], load))
        bought = (best(first + 1, left ^ load) for load in loads)
        return min([best(first + 1, left), *((out, cost + types[nodes[first]].cost) for out, cost in bought)])

    return best(0, 2 ** len(requests) - 1)


@pytest.mark.parametrize("seed", range(20))
def test_under_limits_the_fewest_requests_are_left_out_at_the_least_cost(seed):
    types, requests = random_case(seed, 9)
    types = [
        replace(kind, max_workers=random.Random(seed + at).randint(0, 2 - at // 2))
        for at, kind in enumerate(types)
    ]

    assert plan(types, waiting=requests).score == pytest.approx(best_on_offer(types, requests))


@pytest.mark.parametrize("seed", range(4))
def test_nodes_cut_into_requests_without_waste_are_bought_again_exactly(seed):
    rng, requests = random.Random(seed), []
    for _ in range(4):
        tenths = [part for _ in range(4) for cut in [rng.randint(2, 8)] for part in (cut, 10 - cut)]
        cuts = [0, *sorted(rng.sample(range(1, 32), 7)), 32]
        requests += [
            request(CPU=end - start, GPU=part / 10)
            for part, (start, end) in zip(tenths, pairwise(cuts), strict=True)
        ]
    types = [node_type("four", cost=4, CPU=32, GPU=4), node_type("one", cost=1.25, CPU=32, GPU=1)]

    assert plan(types, waiting=requests).launch == {"four": 4}


@pytest.mark.parametrize("packer", [best_fit_decreasing, best_packing])
@pytest.mark.parametrize("size", [15, 600, 5000])
def test_the_ledger_holds_every_planned_load(packer, size):
    types, requests = random_case(size, size)
    missing = Counter(requests)
    kinds, problem = list(missing), problem_of(offers_for(types, {}), missing)

    for load, copies in packer(problem).items():
        held = [kinds[index] for index, count in load.contents for _ in range(count)]
        assert ledger_holds(types[load.bin], held)
        missing -= Counter(held * copies)

    assert not missing


@pytest.mark.parametrize("devices", [3, 300])
def test_the_solver_finds_the_packing_that_best_fit_misses(devices):
    requests = [request(GPU=share) for share in (0.4, 0.3, 0.3)] * devices

    assert plan([node_type("one", GPU=1)], waiting=requests).launch == {"one": devices}


def test_nodes_that_hold_the_demand_only_when_packed_well_are_enough():
    requests = [request(GPU=share) for share in (0.4, 0.3, 0.3)] * 4

    assert plan([node_type("one", GPU=1)], [node(GPU=4)], floor=requests).launch == {}


@pytest.mark.parametrize("seed", range(8))
def test_the_ledger_places_a_group_on_the_nodes_planned_for_it(seed):
    types, requests = random_case(seed, 60)
    bundles = sorted(requests[:3] * 20)
    ledger = Ledger()

    launch = plan(types, groups=[group("PACK", *bundles)]).launch

    for kind in types:
        for _ in range(launch.get(kind.name, 0)):
            ledger.add_node(kind.resources)
    assert ledger.reserve([ledger.shape(dict(each.amounts)) for each in bundles], "PACK")


def test_the_order_of_requests_and_types_leaves_no_trace():
    types, requests = random_case(1, 700)

    first = plan(types, waiting=requests)
    pack.cache_clear()

    assert plan(types[::-1], waiting=requests[::-1]) == first


def test_thousands_of_different_requests_are_rounded_up_never_down():
    rng = random.Random(0)
    requests = Counter(request(CPU=rng.uniform(1, 4), GPU=rng.uniform(0.05, 0.95)) for _ in range(2000))
    problem = problem_of(offers_for([node_type("eight", CPU=64, GPU=8)], {}), requests)

    coarse, members = coarsen(problem)

    assert len(coarse.items) <= 150 and sum(coarse.counts) == 2000
    for large, indices in zip(coarse.items, members, strict=True):
        assert all(problem.items[at].amounts <= large.amounts for at in indices)
        assert all(problem.items[at].gpu <= large.gpu < WHOLE for at in indices)


def test_one_rare_request_does_not_round_up_a_common_one():
    requests = (
        [request(CPU=8)] * 1000 + [request(CPU=8.01)] + [request(CPU=n / 10_000) for n in range(1, 300)]
    )

    assert plan([node_type("plain", CPU=16)], waiting=requests).launch == {"plain": 501}


@pytest.mark.parametrize("small", [24, 32])
def test_a_request_is_not_left_out_to_save_the_nodes_for_those_that_it_displaces(small):
    types = [node_type("big", most=1, CPU=96, GPU=8), node_type("small", most=100, CPU=4, GPU=1)]

    result = plan(types, waiting=[request(CPU=96)] + [request(CPU=3, GPU=0.25)] * small)

    assert result.launch == {"big": 1, "small": small}


@pytest.mark.parametrize("most", [0, None])
def test_a_very_dear_type_does_not_hide_small_savings_among_the_others(most):
    types = [node_type("large", CPU=8, GPU=4), node_type("small", cost=0.003, most=2, CPU=4, GPU=2)]
    sizes = (7, 0), (4, 0.7), (3, 0.3), (4, 0), (7, 2), (0.5, 0), (0.5, 0.4)
    requests = [request(CPU=cpus, GPU=gpus) for cpus, gpus in sizes]

    result = plan([*types, node_type("dear", cost=1e9, most=most, CPU=1)], waiting=requests)

    assert result.launch == {"large": 3, "small": 1}


def test_the_leftovers_of_many_different_nodes_are_used_first():
    nodes = [node(CPU=8, GPU=1, devices=[0.3 + index / 1000]) for index in range(100)]

    assert plan([node_type("one", GPU=1)], nodes, waiting=[request(GPU=0.3)] * 106).launch == {"one": 2}


@pytest.mark.parametrize(("most", "launch"), [(None, {"cheap": 3}), (1, {"cheap": 1, "dear": 2})])
def test_a_dearer_and_smaller_type_is_bought_only_when_the_other_runs_out(most, launch):
    types = [node_type("cheap", most=most, CPU=8, GPU=1), node_type("dear", cost=1.5, CPU=4, GPU=1)]

    assert plan(types, waiting=[request(CPU=1, GPU=share) for share in (0.4, 0.3, 0.3)] * 3).launch == launch


def test_a_cut_rules_out_too_few_bins_in_any_branch():
    cuts = Cuts(costs=[1, 3, 100], counts=[10])  # Two kinds of bin, and leaving a request out.
    cuts.add(dearest_loads=[2, 5], prices=[1])

    assert cuts.least_cost([0, 0, 0], [9, 9, 0]) == pytest.approx(5)
    assert cuts.least_cost([0, 0, 0], [0, 9, 0]) == pytest.approx(6)
    assert cuts.least_cost([0, 0, 0], [2, 1, 0]) == float("inf")
