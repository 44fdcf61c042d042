import pytest

from aliquot._core import MAX_AMOUNT, MAX_NODE_CPUS, MAX_NODE_GPUS, WHOLE, Ledger, LedgerError, NodeSet
from tests.core.books import Books

# Small pools are scanned and large ones ranked, so rules about choice are tried on both.
either_size = pytest.mark.parametrize("size", [4, 40])


def test_two_gpus_with_0_4_free_each_do_not_fit_0_6():
    books = Books({"GPU": 2})
    books.grant(GPU=0.6)
    books.grant(GPU=0.6)

    assert books.free() == {"GPU": 0.8}
    assert books.grant(GPU=0.6) == 0


def test_a_fraction_takes_the_fullest_device_that_fits_and_ties_go_to_the_first():
    books = Books({"GPU": 3})

    seen = [books.gpus_of(books.grant(GPU=share)) for share in (0.5, 0.7, 0.3, 0.3, 0.3)]

    assert seen == [[0], [1], [1], [0], [2]]


def test_a_whole_request_takes_untouched_devices():
    books = Books({"GPU": 4})
    first = books.grant(GPU=1)
    books.grant(GPU=0.0001)
    books.release(first)

    assert books.grant(GPU=4) == 0
    assert books.grant_devices(books.grant(GPU=2)) == [(0, WHOLE), (2, WHOLE)]


def test_a_request_takes_all_its_resources_or_none():
    books = Books({"CPU": 2, "GPU": 1, "memory": 100, "disk": 1})

    assert books.grant(CPU=1, GPU=1, memory=50, disk=2) == 0
    assert books.grant(CPU=1, tape=1) == 0
    grant = books.grant(CPU=1, memory=100, disk=0)

    assert books.grant_amounts(grant) == {"CPU": WHOLE, "memory": 100 * WHOLE}
    assert books.free() == {"CPU": 1, "GPU": 1, "memory": 0, "disk": 1}


@pytest.mark.parametrize("method", ["release", "lend", "reclaim", "grant_node", "grant_devices"])
def test_a_stale_grant_is_an_error_however_many_came_after_it(method):
    books = Books({"CPU": 100})
    stale = books.grant(CPU=1)
    books.release(stale)
    for _ in range(100):
        books.grant(CPU=1)
        for number in (stale, 0, -1, 2**40):
            with pytest.raises(LedgerError, match=f"Grant {number} is not held"):
                getattr(books, method)(number)

    assert books.free() == {"CPU": 0}


def test_numbers_are_never_reused():
    books = Books({"CPU": 2})
    books.grant(CPU=1)
    numbers = []
    for _ in range(100):
        numbers.append(books.grant(CPU=1))
        books.release(numbers[-1])
    books.remove_node(books.add_node())

    assert numbers == sorted(set(numbers))
    assert books.add_node() == 2


def test_a_blocked_grant_lends_its_cpus_and_never_its_gpus():
    books = Books({"CPU": 1, "GPU": 1})
    parent = books.grant(CPU=1, GPU=1)
    books.lend(parent)
    books.lend(parent)

    assert books.free() == {"CPU": 1, "GPU": 0}
    books.release(parent)
    assert books.free() == {"CPU": 1, "GPU": 1}


def test_a_cpu_debt_holds_back_only_work_that_needs_cpus():
    books = Books({"CPU": 2, "GPU": 1})
    parent = books.grant(CPU=2)
    books.lend(parent)
    children = [books.grant(CPU=1), books.grant(CPU=1)]
    books.reclaim(parent)

    assert books.free()["CPU"] == 0
    assert books.grant() and books.grant(GPU=1)
    for child in children:
        books.release(child)
        assert books.grant(CPU=0.5) == 0
    books.release(parent)
    assert books.free()["CPU"] == 2


@either_size
@pytest.mark.parametrize("amounts", [{}, {"CPU": 1}])
def test_work_without_gpus_goes_to_the_least_loaded_node(size, amounts):
    books = Books(*[{"CPU": 4}] * size)

    assert [books.grant_node(books.grant(**amounts)) for _ in range(2 * size)] == [*range(size)] * 2


@either_size
def test_work_without_gpus_keeps_off_gpu_nodes_while_another_fits(size):
    books = Books(*[{"CPU": 64, "GPU": 1}] * size, {"CPU": 2})

    assert [books.grant_node(books.grant(CPU=1)) for _ in range(3)] == [size, size, 0]
    assert books.grant_node(books.grant()) == size


@either_size
def test_the_preferred_node_is_taken_while_it_has_room(size):
    books = Books(*[{"CPU": 2}] * size)

    assert [books.grant_node(books.grant(CPU=1, prefer=2)) for _ in range(3)] == [2, 2, 0]
    assert books.grant_node(books.grant(CPU=1, prefer=999)) == 1


@either_size
def test_gpu_work_fills_a_used_node_before_a_fresh_one(size):
    books = Books(*[{"CPU": 8, "GPU": 2}] * size)
    books.grant(GPU=0.5, nodes=[3])

    assert [books.grant_node(books.grant(GPU=share, prefer=1)) for share in (0.5, 1, 1)] == [3, 3, 0]


@either_size
def test_a_node_set_or_a_nodes_own_resource_confines_a_request(size):
    books = Books(*[{"CPU": 1, f"node:{n}": 1} for n in range(size)])

    assert books.grant_node(books.grant(CPU=1, **{"node:2": 0.001})) == 2
    assert books.grant(CPU=1, nodes=[2, 999]) == 0
    assert books.grant(nodes=[]) == 0
    assert books.grant_node(books.grant(CPU=1, nodes=range(2, size), prefer=0)) == 3


def test_more_shapes_than_the_search_remembers_are_still_placed_rightly():
    books = Books(*[{"memory": 100 * n} for n in range(1, 51)])

    for size in range(5_000, 0, -1):
        grant = books.grant(memory=size)
        assert books.grant_node(grant) == (size - 1) // 100
        books.release(grant)


def test_a_node_with_grants_cannot_be_removed():
    books = Books({"CPU": 1})
    grant = books.grant()

    with pytest.raises(LedgerError, match="Node 0 still has 1 grants"):
        books.remove_node(0)
    books.release(grant)
    assert books.remove_node(0) == []
    assert books.grant() == 0
    with pytest.raises(LedgerError, match="Node 0 is not in the ledger"):
        books.free(0)


def test_could_ever_fit_looks_at_whole_nodes():
    books = Books({"CPU": 4}, {"CPU": 1, "GPU": 2})
    books.grant(GPU=2)

    assert books.could_ever_fit(books.shape(GPU=2, CPU=1))
    assert not books.could_ever_fit(books.shape(GPU=1, CPU=2))
    assert not books.could_ever_fit(books.shape(GPU=1), nodes=NodeSet([0]))


def test_fit_after_names_only_the_grants_that_are_in_the_way():
    books = Books({"CPU": 4, "GPU": 2})
    cpu = books.grant(CPU=1)
    a, b, c, d = (books.grant(GPU=0.5) for _ in range(4))
    whole = books.shape(GPU=1)

    assert books.fit_after(whole, 0, -1, None, [cpu, a, c, d, b]) == [c, d]
    assert books.fit_after(whole, 0, -1, None, [a, a, c]) is None
    assert books.fit_after(books.shape(CPU=3), 0, -1, None, [cpu]) == []


def test_holding_back_takes_what_is_free_of_the_awaited_device_only():
    books = Books({"CPU": 4, "GPU": 2})
    books.grant(GPU=0.6)
    ending = books.grant(GPU=0.7, CPU=3)

    held = books.hold_back(books.shape(GPU=1, CPU=2), 0, -1, None, [ending])

    assert books.grant_amounts(held) == {"CPU": WHOLE, "GPU": 3_000}
    assert books.devices(0, 0) == [(0, WHOLE, 4_000), (1, WHOLE, 0)]
    assert books.hold_back(books.shape(GPU=2), 0, -1, None, [ending]) == 0


@pytest.mark.parametrize(
    ("amounts", "error", "message"),
    [
        ({"CPU": -1}, ValueError, "CPU is -1"),
        ({"memory": MAX_AMOUNT * WHOLE + 1}, ValueError, "must be from 0 to"),
        ({"GPU": 15_000}, ValueError, "GPU is 1.5"),
        ({"CPU": 0.5}, TypeError, "to_units"),
        ({7: 1}, TypeError, "must be a string"),
        ({"CPU": (MAX_NODE_CPUS + 1) * WHOLE}, ValueError, "at most 10,000,000 CPUs"),
        ({"GPU": (MAX_NODE_GPUS + 1) * WHOLE}, ValueError, "at most 65,536 GPUs"),
    ],
)
def test_a_malformed_node_is_refused_and_takes_no_number(amounts, error, message):
    ledger = Ledger()

    with pytest.raises(error, match=message):
        ledger.add_node(amounts)
    assert ledger.add_node({}) == 0


def test_a_shape_serves_only_the_ledger_that_compiled_it():
    for shape in (Ledger().shape({"disk": 1}), None):
        with pytest.raises(ValueError, match="not compiled by this ledger"):
            Books({"tape": 1}).ledger.grant(shape)
