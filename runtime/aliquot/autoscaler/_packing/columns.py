"""Column generation: a linear program chooses among loads, and its dual prices suggest better ones."""

from collections import Counter
from collections.abc import Sequence

import highspy
import numpy as np

from aliquot.autoscaler._packing.greedy import best_fit_decreasing
from aliquot.autoscaler._packing.pricing import Filler, Floats
from aliquot.autoscaler._packing.problem import Load, Packing, Problem, load_of

_FIRST_ROUNDS = 20
_ROUNDS_AFTER_LEAP = 8  # When most requests were just fixed, the loads found so far suit the rest poorly.
_ROUNDS_AFTER_STEP = 2
_NEW_PER_ROUND = 100
_MAX_DIVES = 24


def pack_by_columns(problem: Problem, start: Packing) -> Packing:
    """Solve the linear program, then fix its loads a few at a time and solve again for the rest."""
    master = _Master(problem)
    master.add(list(start))
    fixed: Packing = Counter()
    rest = problem
    rounds = _FIRST_ROUNDS
    for _ in range(_MAX_DIVES):
        chosen = _round(rest, master.improve(rest, rounds))
        fixed += chosen
        before, rest = sum(rest.counts), rest.after(chosen)
        rounds = _ROUNDS_AFTER_LEAP if 3 * sum(rest.counts) < before else _ROUNDS_AFTER_STEP
        if not chosen or not any(rest.counts):
            break
    return fixed + best_fit_decreasing(rest)


def _round(rest: Problem, usage: dict[Load, float]) -> Packing:
    """The whole part of the solution or, if it has none, the quarter of it that is closest to whole."""
    whole = {load: int(copies + 1e-6) for load, copies in usage.items() if copies > 1 - 1e-6}
    quota = sum(whole.values()) or max(1, int(sum(usage.values()) / 4))
    counts, limits = list(rest.counts), [kind.limit for kind in rest.bins]
    chosen: Packing = Counter()
    for load in sorted(whole or usage, key=lambda load: -usage[load]):
        wanted = min(whole.get(load, 1), quota, limits[load.bin])
        while wanted and load.contents:
            copies = min(wanted, *(counts[item] // count for item, count in load.contents))
            for item, count in load.contents:
                counts[item] -= count * copies
            chosen[load] += copies
            limits[load.bin] -= copies
            quota -= copies
            # The solution may cover a request more often than it is made. Those bins are still needed.
            wanted, load = wanted - copies if whole else 0, _clipped(load, counts)
    return +chosen


class _Master:
    """One row per kind of request and of bin; one column per request left out, then one per load."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._filler = Filler(problem)
        self._scale = max(kind.cost for kind in problem.bins) or 1.0
        self._costs = np.array([kind.cost for kind in problem.bins]) / self._scale
        self._loads: dict[Load, None] = {}
        self._highs = highs = highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("presolve", "off")
        highs.setOptionValue("simplex_strategy", 4)  # Primal: new columns keep the basis feasible.
        for _ in range(len(problem.items) + len(problem.bins)):
            highs.addRow(0, highspy.kHighsInf, 0, np.empty(0, np.int32), np.empty(0))
        self._add_columns([(problem.penalty / self._scale, {at: 1}) for at in range(len(problem.items))])

    def add(self, loads: list[Load]) -> None:
        fresh = [load for load in dict.fromkeys(loads) if load.contents and load not in self._loads]
        self._loads.update(dict.fromkeys(fresh))
        first_bin = len(self._problem.items)
        self._add_columns(
            [(self._costs[load.bin], {**dict(load.contents), first_bin + load.bin: 1}) for load in fresh]
        )

    def improve(self, rest: Problem, rounds: int) -> dict[Load, float]:
        """Return how many of each load, in fractions, hold the rest most cheaply."""
        self._restrict(rest)
        counts = np.array(rest.counts)
        kinds = np.flatnonzero([kind.limit for kind in rest.bins])
        for _ in range(rounds if len(kinds) else 0):
            usage, duals = self._solve()
            prices, rents = duals[: len(counts)], self._costs - duals[len(counts) :]
            bins, taken = self._filler.fill(prices, counts, kinds, list(usage))
            gains = (taken @ prices - rents[bins]) / (rents[bins] + 1e-3)
            best = [at for at in np.argsort(-gains, kind="stable")[:_NEW_PER_ROUND] if gains[at] > 1e-6]
            if not best:
                break
            self.add([load_of(int(bins[at]), taken[at].tolist()) for at in best])
        return self._solve()[0]

    def _restrict(self, rest: Problem) -> None:
        """Ask only for the rest, and replace each load that holds more than that by its useful part."""
        for at, count in enumerate(rest.counts):
            self._highs.changeRowBounds(at, count, highspy.kHighsInf)
        for at, kind in enumerate(rest.bins, len(rest.counts)):
            self._highs.changeRowBounds(at, -highspy.kHighsInf, kind.limit)
        counts = rest.counts
        stale = {
            at: load
            for at, load in enumerate(self._loads, len(counts))
            if any(count > counts[item] for item, count in load.contents)
        }
        if not stale:
            return
        usage = self._highs.getSolution().col_value
        self._highs.deleteCols(len(stale), np.array(list(stale), np.int32))
        for load in stale.values():
            del self._loads[load]
        self.add([_clipped(load, counts) for at, load in stale.items() if usage[at] > 1e-6])

    def _solve(self) -> tuple[dict[Load, float], Floats]:
        self._highs.run()
        solution = self._highs.getSolution()
        usage = zip(self._loads, solution.col_value[len(self._problem.items) :], strict=True)
        return {load: copies for load, copies in usage if copies > 1e-6}, np.array(solution.row_dual)

    def _add_columns(self, columns: list[tuple[float, dict[int, int]]]) -> None:
        for cost, entries in columns:
            rows, values = np.array(list(entries), np.int32), np.array(list(entries.values()), float)
            self._highs.addCol(cost, 0, highspy.kHighsInf, len(rows), rows, values)


def _clipped(load: Load, counts: Sequence[int]) -> Load:
    return Load(load.bin, tuple((at, min(count, counts[at])) for at, count in load.contents if counts[at]))
