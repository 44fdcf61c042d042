"""The autoscaler's model of a node, against the ledger, and the search that runs on it."""

import random

import pytest

from aliquot._core import WHOLE, Ledger, LoadSearch, take_from_capacity

EMPTY_NODE = (24 * WHOLE,), 4, ()


def random_items(rng):
    gpus = [rng.choice([0, 1000, 2500, 3000, 4700, 6000, WHOLE, 2 * WHOLE]) for _ in range(12)]
    return [((rng.randint(1, 6) * WHOLE,), gpu // WHOLE, (gpu,) * (0 < gpu < WHOLE), None) for gpu in gpus]


def amounts_of(item):
    (cpu,), whole, shares, _ = item
    return {"CPU": cpu, "GPU": whole * WHOLE + sum(shares)}


def ledger_with_the_node():
    ledger = Ledger()
    ledger.add_node({"CPU": 24 * WHOLE, "GPU": 4 * WHOLE})
    return ledger


@pytest.mark.parametrize("seed", range(30))
def test_a_node_takes_as_many_requests_as_the_ledger_grants(seed):
    rng, ledger, free = random.Random(seed), ledger_with_the_node(), EMPTY_NODE
    for item in random_items(rng):
        most = rng.randint(0, 3)

        count, *free = take_from_capacity(free, item, most)

        assert count == sum(bool(ledger.grant(ledger.shape(amounts_of(item)))) for _ in range(most))


def test_an_item_whose_last_share_finds_no_device_takes_nothing():
    free = (), 1, (5000,)

    assert take_from_capacity(free, ((), 0, (6000, 5000, 5000), None), 1) == (0, *free)
    assert take_from_capacity(free, ((), 0, (6000, 5000, 4000), None), 2) == (1, (), 0, (0, 0))


@pytest.mark.parametrize(
    ("free", "item"),
    [
        (((-1,), 0, ()), ((0,), 0, (), None)),
        (((1,), 1, ()), ((1,), 0, (0,), None)),
        (((1,), 1, ()), ((1,), -1, (), None)),
        (((), 1, ()), ((1,), 0, (), None)),
    ],
)
def test_a_node_or_request_that_makes_no_sense_is_refused(free, item):
    with pytest.raises(ValueError):
        take_from_capacity(free, item, 2)
    with pytest.raises(ValueError):
        LoadSearch({0: [item]}, [(*free, 0)], [[]])


def test_amounts_and_counts_whose_product_passes_64_bits_are_exact():
    assert take_from_capacity(((10**18,), 0, ()), ((3 * 10**17,), 0, (), None), 10**9) == (
        3,
        (10**17,),
        0,
        (),
    )
    assert take_from_capacity(((10**18,), 0, ()), ((10**20,), 0, (), None), 1)[0] == 0


@pytest.mark.parametrize("seed", range(10))
def test_an_enriched_load_fits_keeps_to_its_guests_and_counts_and_is_priced_rightly(seed):
    rng = random.Random(seed)
    items, guests = random_items(rng), range(1, 12)
    prices, counts = [rng.random() for _ in items], [rng.randint(0, 3) for _ in items]

    found = LoadSearch({0: items}, [(*EMPTY_NODE, 0)], [guests]).enrich(
        [(0, ()), (0, ((1, 9),))], prices, counts, 50
    )

    for price, _, contents in found:
        ledger = ledger_with_the_node()
        shapes = [ledger.shape(amounts_of(items[at])) for at, count in contents for _ in range(count)]
        assert ledger.reserve(shapes, "STRICT_PACK")
        assert all(at in guests and count <= counts[at] for at, count in contents)
        assert price == pytest.approx(sum(prices[at] * count for at, count in contents))
