"""Bound the work when nearly every request is different, by rounding similar ones up to one size."""

import math
from collections import defaultdict

from aliquot.autoscaler._packing.problem import Item, Problem

_MAX_KINDS = 150
_STEPS = [0.01 * 1.5**power for power in range(12)]  # Logarithmic grids, from 1% to over 100% apart.


def coarsen(problem: Problem) -> tuple[Problem, list[list[int]]]:
    """Return a problem whose packings also hold the original, and the items behind each of its items.

    Items that no bin can take are dropped.
    """
    hosts_left = {at for at, kind in enumerate(problem.bins) if kind.limit}
    placeable = [index for index, item in enumerate(problem.items) if not item.hosts.isdisjoint(hosts_left)]
    members = [[index] for index in placeable]
    many = 2 * sum(problem.counts) / _MAX_KINDS  # One rare request must not round up a common one.
    common = [[index] for index in placeable if problem.counts[index] >= many]
    rare = [index for index in placeable if problem.counts[index] < many]
    for step in _STEPS:
        if len(members) <= _MAX_KINDS:
            break
        members = common + _cells(problem, rare, step)
    items = tuple(_largest([problem.items[index] for index in indices]) for indices in members)
    counts = tuple(sum(problem.counts[index] for index in indices) for indices in members)
    return Problem(items, counts, problem.bins), members


def _cells(problem: Problem, indices: list[int], step: float) -> list[list[int]]:
    """Only items with the same hosts share a cell: what fits each of them then fits their maximum."""
    cells = defaultdict(list)
    for index in indices:
        item = problem.items[index]
        sizes = tuple(
            [int(math.log1p(size) / step) for size in (*item.amounts, *item.shares[:1], *item.memory[:1])]
        )
        parts = item.shares, item.memory
        shares = parts if sum(map(len, parts)) > 1 else bool(item.memory)
        cells[item.hosts, item.whole, shares, sizes].append(index)
    return list(cells.values())


def _largest(items: list[Item]) -> Item:
    amounts = tuple(map(max, zip(*(item.amounts for item in items), strict=True)))
    shares, memory = max(item.shares for item in items), max(item.memory for item in items)
    return items[0]._replace(amounts=amounts, shares=shares, memory=memory)
