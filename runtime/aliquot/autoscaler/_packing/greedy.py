"""Best fit decreasing. Equal bins are filled together, so a million equal requests cost no more than one."""

from collections import Counter
from dataclasses import dataclass

from aliquot.autoscaler._packing.problem import Capacity, Item, Load, Packing, Problem, take


@dataclass
class _Row:
    """Some bins of one kind with the same contents."""

    bin: int
    copies: int
    free: Capacity
    contents: tuple[tuple[int, int], ...] = ()


def best_fit_decreasing(problem: Problem) -> Packing:
    """Fill the bins that cost nothing, and buy more when a request fits in none.

    It buys either for the request at hand, or in bulk, hoping that later requests will use the rest.
    """
    packing = _pack(problem, in_bulk=False)
    if not problem.score(packing)[1]:
        return packing
    return min(packing, _pack(problem, in_bulk=True), key=problem.score)


def _pack(problem: Problem, in_bulk: bool) -> Packing:
    rows = [_Row(at, kind.limit, kind.free) for at, kind in enumerate(problem.bins) if not kind.cost]
    for_sale = {at: kind.limit for at, kind in enumerate(problem.bins) if kind.cost}
    for index in _hardest_first(problem):
        item, left = problem.items[index], problem.counts[index]
        for row in _tightest_first(problem, rows, item):
            if not left:
                break
            left -= _fill(rows, row, index, item, left)
        while left and (offers := [at for at, limit in for_sale.items() if limit and at in item.hosts]):
            row = _best_buy(problem, item, left, {at: for_sale[at] for at in offers}, in_bulk)
            for_sale[row.bin] -= row.copies
            rows.append(row)
            left -= _fill(rows, row, index, item, left)
        rows = [row for row in rows if row.copies]
    packing: Packing = Counter()
    for row in rows:
        if row.contents:
            packing[Load(row.bin, tuple(sorted(row.contents)))] += row.copies
    return downsize(problem, packing)


def downsize(problem: Problem, packing: Packing) -> Packing:
    """Move each bought load to the cheapest bin that holds it. At one price, fewer GPUs are better."""
    bins = problem.bins
    ranked = [at for at, kind in enumerate(bins) if kind.cost]
    ranked.sort(key=lambda at: (bins[at].cost, bins[at].free.whole, bins[at].free.amounts))
    spare = [kind.limit for kind in problem.after(packing).bins]
    result = packing.copy()
    for load, copies in packing.items():
        for cheaper in ranked[: ranked.index(load.bin)] if bins[load.bin].cost else ():
            moved = min(copies, spare[cheaper])
            if moved and _holds(problem, cheaper, load):
                result.update({load: -moved, Load(cheaper, load.contents): moved})
                spare[cheaper] -= moved
                spare[load.bin] += moved
                copies -= moved
    return +result


def fraction_of(free: Capacity, item: Item) -> float:
    """The largest part of any one resource that the item takes."""
    pairs = zip((*item.amounts, item.on(free).gpu), (*free.amounts, free.gpu), strict=True)
    return max((need / have for need, have in pairs if have), default=0.0)


def _hardest_first(problem: Problem) -> list[int]:
    def difficulty(index: int) -> tuple[int, int, float]:
        item = problem.items[index]
        size = min((fraction_of(problem.bins[at].free, item) for at in item.hosts), default=0.0)
        gpu = (
            min((item.on(problem.bins[at].free).gpu for at in item.hosts), default=0)
            if item.memory
            else item.gpu
        )
        return gpu, -len(item.hosts), size

    return sorted((at for at, count in enumerate(problem.counts) if count), key=difficulty, reverse=True)


def _tightest_first(problem: Problem, rows: list[_Row], item: Item) -> list[_Row]:
    def slack(row: _Row) -> tuple[bool, float]:
        shares = item.on(row.free).shares
        opens_a_device = bool(shares) and shares[0] > max(row.free.partial, default=0)
        return opens_a_device, -fraction_of(row.free, item)

    gpu = item.gpu
    candidates = (row for row in rows if row.bin in item.hosts and row.free.gpu >= gpu)
    return sorted((row for row in candidates if take(row.free, item, 1)[0]), key=slack)


def _best_buy(problem: Problem, item: Item, wanted: int, offers: dict[int, int], in_bulk: bool) -> _Row:
    """As many bins as `wanted` fills, of the kind that is cheapest per request."""
    holds = {
        at: take(problem.bins[at].free, item, sum(problem.counts) if in_bulk else wanted)[0] for at in offers
    }
    best = min(offers, key=lambda at: (round(problem.bins[at].cost / holds[at], 12), -holds[at]))
    return _Row(best, min(offers[best], max(1, wanted // holds[best])), problem.bins[best].free)


def _fill(rows: list[_Row], row: _Row, index: int, item: Item, wanted: int) -> int:
    """Split off, as new rows, the bins of `row` that take the item. Return how many they took."""
    left = wanted
    while left and row.copies:
        each, free = take(row.free, item, left)
        copies = min(row.copies, left // each)
        rows.append(_Row(row.bin, copies, free, (*row.contents, (index, each))))
        row.copies -= copies
        left -= copies * each
    return wanted - left


def _holds(problem: Problem, bin_index: int, load: Load) -> bool:
    free = problem.bins[bin_index].free
    for index, count in sorted(load.contents, key=lambda pair: -problem.items[pair[0]].on(free).gpu):
        if bin_index not in problem.items[index].hosts:
            return False
        taken, free = take(free, problem.items[index], count)
        if taken < count:
            return False
    return True
