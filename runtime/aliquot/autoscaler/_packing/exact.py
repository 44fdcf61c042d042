"""The problem as an integer program, for a few dozen requests.

Devices have no variables of their own, since equal devices make a search try every permutation. A variable
counts the devices of a node that are divided in one way.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise

import highspy
import numpy as np

from aliquot._core import WHOLE
from aliquot.autoscaler._packing.problem import Load, Packing, Problem, load_of, take

_TOLERANCE = 1e-6
_MAX_SINGLE_BINS = 32
_MAX_DIVISIONS = 10_000  # Ways to divide one device.
_MAX_VARIABLES = 4000
_MAX_SEARCH_NODES = 300
_LAST_RESORT_S = 120.0  # Effort is counted in search nodes, so that a plan does not depend on the clock.


class _TooLarge(Exception):
    pass


def pack_exactly(problem: Problem, start: Packing, thorough: bool) -> Packing:
    """Return the best packing that a bounded search finds. It is never worse than `start`.

    Pooling all bins of a kind gives a lower bound and a mix of bins. That mix nearly always holds the
    requests unpooled too, which proves it the cheapest. If not, a `thorough` search tries other mixes.
    """
    best = start
    with suppress(_TooLarge):
        floor, mix = _pooled(problem, problem.objective(start))
        best = _search(problem, best, mix, floor)
        if thorough:
            best = _search(problem, best, _wider(problem, best, mix), floor)
    return best


def _pooled(problem: Problem, ceiling: float) -> tuple[float, list[int]]:
    model = _Model(problem)
    used = [model.add_bins(at, _most_bins(problem, at, ceiling)) for at in range(len(problem.bins))]
    values, floor = model.solve(0.0, ceiling)
    return floor, [round(values[variable]) if values else 0 for variable in used]


def _wider(problem: Problem, best: Packing, mix: list[int]) -> list[int]:
    """Every bin that a cheaper packing could use or, if those are many, one more of each than so far."""
    every = [_most_bins(problem, at, problem.objective(best)) for at in range(len(mix))]
    if sum(every) <= _MAX_SINGLE_BINS:
        return every
    return [min(most, count + 1) for most, count in zip(every, mix, strict=True)]


def _search(problem: Problem, best: Packing, mix: list[int], floor: float) -> Packing:
    ceiling = problem.objective(best)
    if ceiling * (1 - _TOLERANCE) <= floor:
        return best
    model = _Model(problem)
    for at, count in enumerate(mix):
        model.add_single_bins(at, count)
    values, _ = model.solve(floor, ceiling)
    return min(best, model.packing(values), key=problem.score) if values else best


def _most_bins(problem: Problem, at: int, ceiling: float) -> int:
    kind = problem.bins[at]
    guests = sum(count for item, count in zip(problem.items, problem.counts, strict=True) if at in item.hosts)
    return min(kind.limit, guests, math.floor(ceiling / kind.cost - 1e-9) if kind.cost else guests)


class _Model:
    def __init__(self, problem: Problem) -> None:
        self._scale = max(kind.cost for kind in problem.bins) or 1.0
        self._problem = problem
        self._costs: list[float] = []
        self._uppers: list[int] = []
        self._rows: list[tuple[dict[int, float], float]] = []  # The terms sum to at most the bound.
        self._bins: list[tuple[int, dict[int, int]]] = []  # Each bin's kind, and its variable per item.
        self._divisions: dict[tuple[int, int], list[Counter[int]]] = {}
        self._left_out = [self._variable(count, problem.penalty) for count in problem.counts]

    def add_single_bins(self, at: int, count: int) -> None:
        used = [self.add_bins(at, 1) for _ in range(count)]
        for earlier, later in pairwise(used):
            self._rows.append(({later: 1, earlier: -1}, 0))

    def add_bins(self, at: int, most: int) -> int:
        """Add up to `most` bins that share their room. Return the variable that counts them."""
        items, room = self._problem.items, self._problem.bins[at].room
        used = self._variable(most, self._problem.bins[at].cost)
        held = {}
        for index, (item, count) in enumerate(zip(items, self._problem.counts, strict=True)):
            if count and at in item.hosts:
                held[index] = self._variable(count)
                self._rows.append(({held[index]: 1, used: -take(room, item, count)[0]}, 0))
        for resource, have in enumerate(room.amounts):
            if have:
                terms = {variable: items[index].amounts[resource] / have for index, variable in held.items()}
                self._rows.append(({**terms, used: -1}, 0))
        self._add_devices(at, used, most, held)
        self._bins.append((at, held))
        return used

    def _add_devices(self, at: int, used: int, most: int, held: dict[int, int]) -> None:
        items, room = self._problem.items, self._problem.bins[at].room
        slots: dict[int, dict[int, float]] = defaultdict(dict)
        wanted: Counter[int] = Counter()
        for index, variable in held.items():
            for share, count in Counter(items[index].shares).items():
                slots[share][variable] = count
                wanted[share] += count * self._problem.counts[index]
        for free, devices in {WHOLE: room.whole, **Counter(room.partial)}.items():
            terms: dict[int, float] = {used: -devices}
            if free == WHOLE:
                terms.update({variable: items[index].whole for index, variable in held.items()})
            for division in self._ways_to_divide(at, free, wanted) if devices else ():
                variable = self._variable(devices * most)
                terms[variable] = 1
                for share, count in division.items():
                    slots[share][variable] = -count
            self._rows.append((terms, 0))
        self._rows.extend((terms, 0) for terms in slots.values())

    def _ways_to_divide(self, at: int, free: int, wanted: Counter[int]) -> list[Counter[int]]:
        if (at, free) not in self._divisions:
            ways = list(islice(_divisions(free, sorted(wanted.items(), reverse=True)), _MAX_DIVISIONS))
            if len(ways) == _MAX_DIVISIONS:
                raise _TooLarge
            self._divisions[at, free] = [way for way, rest in ways if way and _is_full(way, rest, wanted)]
        return self._divisions[at, free]

    def _variable(self, upper: int, cost: float = 0.0) -> int:
        if len(self._costs) == _MAX_VARIABLES:
            raise _TooLarge
        self._costs.append(cost / self._scale)
        self._uppers.append(upper)
        return len(self._costs) - 1

    def solve(self, floor: float, ceiling: float) -> tuple[list[float] | None, float]:
        """Search below `ceiling`, and stop at `floor`. Return the best values, if any, and a lower bound."""
        highs = highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("mip_rel_gap", 1e-7)
        highs.setOptionValue("mip_max_nodes", _MAX_SEARCH_NODES)
        highs.setOptionValue("time_limit", _LAST_RESORT_S)
        highs.setOptionValue("objective_target", floor / self._scale * (1 + _TOLERANCE))
        highs.setOptionValue("objective_bound", ceiling / self._scale * (1 - _TOLERANCE))
        size = len(self._costs)
        everything = np.arange(size, dtype=np.int32)
        highs.addVars(size, np.zeros(size), np.array(self._uppers, float))
        highs.changeColsCost(size, everything, np.array(self._costs))
        highs.changeColsIntegrality(size, everything, np.ones(size, np.uint8))
        for terms, bound in self._rows:
            _add_row(highs, terms, -highspy.kHighsInf, bound)
        for index, count in enumerate(self._problem.counts):
            places = [self._left_out[index], *(held[index] for _, held in self._bins if index in held)]
            _add_row(highs, dict.fromkeys(places, 1), count, count)
        highs.run()
        if highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
            return None, ceiling
        info = highs.getInfo()
        found = info.primal_solution_status == highspy.kSolutionStatusFeasible
        return highs.getSolution().col_value if found else None, info.mip_dual_bound * self._scale

    def packing(self, values: list[float]) -> Packing:
        indices = range(len(self._problem.items))
        loads = (
            load_of(at, (round(values[held[index]]) if index in held else 0 for index in indices))
            for at, held in self._bins
        )
        return Counter(load for load in loads if load.contents and self._within_amounts(load))

    def _within_amounts(self, load: Load) -> bool:
        """The solver works in floats, whose tolerance could let a few bytes too many in."""
        return all(
            sum(self._problem.items[index].amounts[resource] * count for index, count in load.contents)
            <= have
            for resource, have in enumerate(self._problem.bins[load.bin].room.amounts)
        )


def _add_row(highs: highspy.Highs, terms: dict[int, float], lower: float, upper: float) -> None:
    highs.addRow(
        lower, upper, len(terms), np.array(list(terms), np.int32), np.array(list(terms.values()), float)
    )


def _divisions(free: int, wanted: list[tuple[int, int]]) -> Iterator[tuple[Counter[int], int]]:
    """Each way to put the (share, count) pairs on a device, with what it leaves. The last fills it up."""
    if not wanted:
        yield Counter(), free
        return
    (share, available), smaller = wanted[0], wanted[1:]
    most = min(available, free // share)
    for count in range(most, -1, -1) if smaller else [most]:
        for way, rest in _divisions(free - count * share, smaller):
            if count:
                way[share] = count
            yield way, rest


def _is_full(way: Counter[int], rest: int, wanted: Counter[int]) -> bool:
    return not any(share <= rest and way[share] < count for share, count in wanted.items())
