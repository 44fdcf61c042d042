import random
from collections import Counter

import pytest

from tests.core.books import Books

CPU = {"CPU": 1}
GPU = {"GPU": 1}


def nodes_taken(books, bundles, strategy, nodes=None):
    group = books.reserve(bundles, strategy, nodes=nodes)
    return books.bundle_nodes(group, len(bundles)) if group else None


def cluster(*cpus):
    return Books(*[{"CPU": count} for count in cpus])


@pytest.mark.parametrize("strategy", ["PACK", "STRICT_PACK"])
def test_a_packed_group_takes_one_node_when_one_will_do(strategy):
    assert nodes_taken(cluster(2, 3, 2), [CPU] * 3, strategy) == [1, 1, 1]


def test_only_pack_overflows_and_it_takes_few_nodes():
    assert nodes_taken(cluster(1, 3, 1, 2), [CPU] * 5, "STRICT_PACK") is None
    assert nodes_taken(cluster(1, 3, 1, 2), [CPU] * 5, "PACK") == [1, 1, 1, 3, 3]


def test_only_spread_shares_nodes_and_it_does_so_evenly():
    assert nodes_taken(cluster(8, 1, 8), [CPU] * 7, "STRICT_SPREAD") is None
    assert Counter(nodes_taken(cluster(8, 1, 8), [CPU] * 7, "SPREAD")) == {0: 3, 1: 1, 2: 3}


def test_spread_gives_up_evenness_rather_than_the_group():
    bundles = [{"CPU": 3}] * 2 + [{"CPU": 2}] * 3

    assert Counter(nodes_taken(cluster(6, 6), bundles, "SPREAD")) == {0: 2, 1: 3}


@pytest.mark.parametrize("strategy", ["SPREAD", "STRICT_SPREAD"])
def test_spreading_moves_earlier_bundles_along_to_make_room(strategy):
    count = 50
    nodes = [[n, n + 1] for n in range(count - 1)] + [[0, 1_000]]

    assert nodes_taken(cluster(*[4] * count), [CPU] * count, strategy, nodes) == [*range(1, count), 0]


@pytest.mark.parametrize("strategy", ["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"])
def test_a_group_without_gpus_keeps_off_gpu_nodes(strategy):
    books = Books({"CPU": 8, "GPU": 1}, {"CPU": 2}, {"CPU": 2})

    assert 0 not in nodes_taken(books, [CPU] * 2, strategy)


def test_shares_that_decreasing_order_would_strand_are_still_placed():
    books = Books({"GPU": 2})
    group = books.reserve([{"GPU": share} for share in (0.5, 0.4, 0.3, 0.3, 0.3, 0.2)])

    assert books.bundle_gpus(group, 6) == [[0], [1], [0], [1], [1], [0]]


def shares_of_one_device(rng):
    while True:
        tenths = [rng.randint(2, 7) for _ in range(rng.randint(2, 5))]
        if sum(tenths) == 10:
            return [{"GPU": tenth / 10} for tenth in tenths]


def test_shares_that_exactly_fill_eight_gpus_are_placed_in_any_order():
    rng = random.Random(0)
    for _ in range(200):
        bundles = [share for _ in range(8) for share in shares_of_one_device(rng)]
        rng.shuffle(bundles)

        assert Books({"GPU": 8}).reserve(bundles), bundles


@pytest.mark.parametrize("strategy", ["PACK", "SPREAD"])
@pytest.mark.parametrize(
    ("nodes", "bundles"),
    [
        ([{"GPU": 8, "CPU": 32}], [{"CPU": 8}] * 3 + [{"GPU": 1, "CPU": 1}] * 8),
        ([{"GPU": 8, "CPU": 32}, {"CPU": 32}], [{"CPU": 16}] * 2 + [{"GPU": 1, "CPU": 4}] * 8),
        ([{"GPU": 8, "CPU": 32}], [{"CPU": 16}] + [{"GPU": 0.5, "CPU": 1}] * 16),
    ],
)
def test_cpu_bundles_leave_gpu_bundles_their_cpus_across_a_whole_cluster(nodes, bundles, strategy):
    assert Books(*nodes * 64).reserve(bundles * 64, strategy)


@pytest.mark.parametrize("strategy", ["PACK", "SPREAD", "STRICT_PACK"])
@pytest.mark.parametrize(
    "shares",
    [[0.6] * 300 + [0.7] * 213, [0.65] * 400 + [0.37] * 113 + [0.36] * 113],
    ids=["too many large shares", "hopeless only in combination"],
)
def test_a_hopeless_group_ends_its_search_and_takes_nothing(shares, strategy):
    books = Books(*[{"GPU": 8}] * 64)

    assert books.reserve([{"GPU": share} for share in shares], strategy) == 0
    assert books.reserve([{"GPU": 8}] * 64)
