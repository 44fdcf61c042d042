import pytest

from aliquot._core import MAX_AMOUNT, MAX_BUNDLES, WHOLE, LedgerError
from tests.core.books import Books

GPU = {"GPU": 1}
CPU = {"CPU": 1}
either_size = pytest.mark.parametrize("size", [4, 40])


def test_a_group_reserves_all_its_bundles_or_none():
    books = Books({"CPU": 4, "GPU": 2})

    assert books.reserve([{"GPU": 0.6, "CPU": 1}] * 3) == 0
    assert books.free() == {"CPU": 4, "GPU": 2}


def test_work_in_a_bundle_runs_on_that_bundles_device():
    books = Books({"GPU": 4})
    group = books.reserve([GPU] * 4)

    seen = [books.gpus_of(books.grant(group, index, GPU=0.5)) for index in [0, 1, 2, 3] * 2]

    assert seen == [[0], [1], [2], [3]] * 2


@pytest.mark.parametrize("strategy", ["PACK", "SPREAD"])
def test_equal_bundles_are_numbered_node_by_node_ascending_by_device(strategy):
    books = Books({"GPU": 2}, {"GPU": 3})
    books.grant(GPU=0.5, nodes=[1])
    group = books.reserve([GPU] * 4, strategy)

    assert books.bundle_nodes(group, 4) == [0, 0, 1, 1]
    assert books.bundle_gpus(group, 4) == [[0], [1], [1], [2]]


def test_unequal_bundles_take_whole_devices_in_their_own_order():
    books = Books({"CPU": 8, "GPU": 4})
    group = books.reserve([GPU, {"GPU": 2}, {"GPU": 1, "CPU": 8}])

    assert books.bundle_gpus(group, 3) == [[0], [1, 2], [3]]


@either_size
def test_wildcard_and_indexed_grants_draw_on_one_ledger(size):
    books = Books({"GPU": size})
    group = books.reserve([GPU] * size)
    grants = [books.grant(group, 1, GPU=1)] + [books.grant(group, GPU=1) for _ in range(size - 1)]

    assert sorted(books.gpus_of(grant) for grant in grants) == [[device] for device in range(size)]
    assert books.grant(group, GPU=0.1) == books.grant(group, 2, GPU=0.1) == books.grant(GPU=0.1) == 0
    books.release(grants[2])
    assert books.gpus_of(books.grant(group, GPU=1)) == [2]


def test_a_wildcard_request_must_fit_one_bundle():
    books = Books({"CPU": 2, "GPU": 1})
    group = books.reserve([GPU, CPU, CPU])

    for amounts in ({"CPU": 2}, {"CPU": 1, "GPU": 1}):
        assert books.grant(group, **amounts) == 0
        assert not books.could_ever_fit(books.shape(**amounts), group)


@either_size
def test_a_wildcard_fraction_takes_the_fullest_bundle(size):
    books = Books({"GPU": size})
    group = books.reserve([GPU] * size)
    books.grant(group, 2, GPU=0.5)

    assert books.grant_bundle(books.grant(group, GPU=0.5)) == 2


@either_size
def test_wildcard_cpu_work_leaves_the_cpus_of_gpu_bundles_for_last(size):
    books = Books({"CPU": size + 1, "GPU": size})
    group = books.reserve([CPU | GPU] * size + [CPU])

    assert books.grant_bundle(books.grant(group, CPU=1)) == size


@either_size
def test_an_indexed_request_swaps_with_an_identical_bundle_that_has_room(size):
    books = Books({"GPU": size})
    group = books.reserve([GPU] * size)
    wildcard = books.grant(group, GPU=1)

    indexed = books.grant(group, 0, GPU=1)

    assert (books.grant_bundle(indexed), books.gpus_of(indexed)) == (0, [1])
    assert (books.grant_bundle(wildcard), books.gpus_of(wildcard)) == (1, [0])
    assert books.bundle_gpus(group, 2) == [[1], [0]]


def test_a_bundle_that_was_seen_never_swaps():
    books = Books({"GPU": 4})
    granted, shown = books.reserve([GPU] * 2), books.reserve([GPU] * 2)
    books.release(books.grant(granted, 1, GPU=1))
    books.pin(shown)

    for group in (granted, shown):
        assert books.grant_bundle(books.grant(group, GPU=1)) == 0
        assert books.grant(group, 0, GPU=1) == 0


@pytest.mark.parametrize(
    ("second", "nodes", "swaps"),
    [(GPU | CPU, None, False), (GPU, [[0], [0, 1]], False), (GPU, [[0, 1], [1, 0]], True)],
)
def test_only_bundles_with_equal_amounts_and_node_sets_swap(second, nodes, swaps):
    books = Books({"CPU": 1, "GPU": 2})
    group = books.reserve([GPU, second], nodes=nodes)
    books.grant(group, GPU=1)

    assert bool(books.grant(group, 0, GPU=1)) == swaps


def test_a_default_cpu_is_not_demanded_of_a_bundle_that_has_none():
    books = Books({"CPU": 1, "GPU": 2}, GPU)
    group = books.reserve([GPU, GPU | CPU])
    grants = [books.grant(group, index, GPU=0.5, CPU=1, default_cpu=True) for index in (0, 1)]

    assert [books.grant_amounts(grant).get("CPU") for grant in grants] == [None, WHOLE]
    assert books.grant(group, 0, GPU=0.5, CPU=1) == 0
    assert books.grant(GPU=1, CPU=1, default_cpu=True) == 0


def test_a_group_in_use_cannot_be_given_back():
    books = Books({"CPU": 2})
    group = books.reserve([CPU] * 2)
    grant = books.grant(group)
    inner = books.reserve([CPU], within=group)

    for give_back in (lambda: books.release(grant), lambda: books.unreserve(inner)):
        with pytest.raises(LedgerError, match="still has"):
            books.unreserve(group)
        give_back()
    books.unreserve(group)

    assert books.free() == {"CPU": 2}
    with pytest.raises(LedgerError, match="is not reserved"):
        books.unreserve(group)


def test_groups_nest_to_any_depth_and_keep_their_devices():
    books = Books({"GPU": 8})
    books.grant(GPU=1)
    group = 0
    for gpus in (4, 2, 1, 0.5):
        books.grant(group, GPU=0.5)
        group = books.reserve([{"GPU": gpus}], within=group)

    assert books.grant_devices(books.grant(group, GPU=0.5)) == [(4, 5_000)]
    assert books.grant(group, GPU=0.1) == 0


def test_strategies_inside_a_group_speak_of_real_nodes():
    books = Books({"GPU": 2}, {"GPU": 2})
    outer = books.reserve([GPU] * 4)

    assert books.reserve([GPU] * 3, "STRICT_SPREAD", outer) == 0
    assert books.reserve([GPU] * 3, "STRICT_PACK", outer) == 0
    assert books.bundle_gpus(books.reserve([GPU] * 2, "STRICT_PACK", outer), 2) == [[0], [1]]


def test_an_inner_group_stays_on_its_device_when_outer_bundles_swap():
    books = Books({"GPU": 2})
    outer = books.reserve([GPU] * 2)
    inner = books.reserve([GPU], within=outer)

    assert books.gpus_of(books.grant(outer, 0, GPU=1)) == [1]
    assert books.bundle_gpus(inner, 1) == [[0]]
    books.unreserve(inner)
    assert [books.free(index, outer) for index in (0, 1)] == [{"GPU": 0}, {"GPU": 1}]


def test_a_lost_bundle_takes_no_grants_until_it_is_placed_again():
    books = Books(GPU, GPU)
    group = books.reserve([GPU] * 2)

    assert books.remove_node(0) == [group]
    assert books.bundle_nodes(group, 2) == [-1, 1]
    assert books.grant(group, 0) == 0
    assert books.could_ever_fit(books.shape(GPU=1), group, 0)
    assert not books.repair(group)
    books.add_node(GPU=1)
    assert books.repair(group)
    assert books.grant_node(books.grant(group, 0, GPU=1)) == 2


def test_an_inner_group_is_repaired_only_once_its_parent_has_room():
    books = Books(GPU, GPU)
    outer = books.reserve([GPU])
    inner = books.reserve([GPU], within=outer)

    assert books.remove_node(0) == [outer, inner]
    assert [books.repair(group) for group in (inner, outer, inner)] == [False, True, True]
    assert books.bundle_node(inner, 0) == 1


def test_repair_keeps_to_the_strategy_and_the_node_sets():
    books = Books(*[{"CPU": 2}] * 4)
    group = books.reserve([CPU] * 2, "STRICT_SPREAD", nodes=[[0, 1]] * 2)
    books.remove_node(0)

    assert not books.repair(group)
    assert books.repair(group, [None, None])
    assert books.bundle_nodes(group, 2) == [2, 1]


def test_could_reserve_imagines_releases_and_changes_nothing():
    books = Books({"GPU": 2})
    first, second = books.grant(GPU=1), books.grant(GPU=1)
    two = books.shapes([GPU] * 2)

    answers = [
        books.could_reserve(two, "PACK", ending=e) for e in ([], [first, first], [first, second], None)
    ]

    assert answers == [False, False, True, True]
    assert not books.could_reserve(two, "STRICT_SPREAD", ending=None)
    assert books.free() == {"GPU": 0}


def test_sums_past_64_bits_do_not_wrap():
    largest = {"memory": MAX_AMOUNT}
    books = Books(*[largest] * 30)

    assert books.reserve([largest] * 31) == 0
    assert books.bundle_nodes(books.reserve([largest] * 30), 30) == list(range(30))


def test_the_largest_group_is_reserved_and_a_larger_or_empty_one_refused():
    books = Books({"CPU": MAX_BUNDLES})
    one = books.shape(CPU=1)

    for count in (0, MAX_BUNDLES + 1):
        with pytest.raises(ValueError, match=f"from 1 to 100,000 bundles, but this one has {count:,}"):
            books.ledger.reserve([one] * count, "PACK")
    group = books.ledger.reserve([one] * MAX_BUNDLES, "PACK")
    assert books.grant(group, MAX_BUNDLES - 1, CPU=1)


def test_an_unknown_strategy_group_or_bundle_is_named():
    books = Books({"CPU": 2})
    group = books.reserve([CPU])

    with pytest.raises(ValueError, match=r"'pack'.*PACK, SPREAD"):
        books.reserve([CPU], "pack")
    with pytest.raises(ValueError, match="1 bundles but 2 node sets"):
        books.reserve([CPU], nodes=[[0], [0]])
    with pytest.raises(LedgerError, match="Group 7 is not reserved"):
        books.grant(7)
    for index in (1, -2):
        with pytest.raises(LedgerError, match=f"no bundle {index}"):
            books.grant(group, index)


def test_a_small_packed_group_in_a_large_cluster_takes_the_fullest_node_that_holds_it():
    books = Books(*[{"CPU": 8, "GPU": 4}] * 20)
    books.grant(nodes={7}, GPU=1)
    books.grant(nodes={9}, GPU=2)

    assert books.bundle_nodes(books.reserve([{"GPU": 1}, {"GPU": 2}]), 2) == [7, 7]
    assert books.bundle_nodes(books.reserve([{"GPU": 0.6}] * 3), 3) == [0, 0, 0]
    assert len(set(books.bundle_nodes(books.reserve([{"GPU": 3}] * 2), 2))) == 2


def test_the_supply_of_a_large_cluster_may_pass_64_bits():
    books = Books(*[{"memory": 10**14}] * 20)

    assert books.supply(0, "memory", False) == (10**18, 20 * 10**18)
