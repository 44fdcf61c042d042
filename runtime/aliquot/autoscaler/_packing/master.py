"""Column generation: a linear program chooses among loads, and its dual prices suggest better ones."""

import math
from collections.abc import Iterable, Sequence

import highspy
import numpy as np

from aliquot._core import LoadSearch
from aliquot.autoscaler._packing.cuts import Cuts
from aliquot.autoscaler._packing.problem import Load, Packing, Problem, clipped

TOLERANCE = 1e-6
USUAL_PENALTY = 30.0
_FRESH_STARTS = 24  # Shared among the kinds of bin, beside the loads in use.
_WORK_PER_ROW = 2500  # In one round of the linear program, by the search's measure.
_NEW_PER_ROUND = 120
_LOADS_PER_ROW = 6
_OVERFLOW_PENALTIES = 100


class Master:
    """One row per kind of request and of bin, and one column per load.

    Before those come the totals: the bins of each kind in use, then the requests of each kind left out. A
    last, far dearer way to leave requests out keeps the program feasible under any bounds on the totals.
    """

    def __init__(self, problem: Problem, start: Iterable[Load], penalty: float = USUAL_PENALTY) -> None:
        """`penalty` is the cost of leaving a request out, in costs of the dearest bin."""
        self.problem, self.penalty = problem, penalty
        self._solver_work = 0
        self.totals = self._usage = self._duals = np.zeros(0)
        self.objective = 0.0
        self.scale = max(kind.cost for kind in problem.bins) or 1.0
        self.loads: dict[Load, None] = {}
        items, bins = range(len(problem.items)), range(len(problem.bins))
        guests = [[at for at in items if kind in problem.items[at].hosts] for kind in bins]
        by_size = {kind.free.size: kind.free for kind in problem.bins}
        sized = {size: [item.on(free) for item in problem.items] for size, free in by_size.items()}
        self._search = LoadSearch(sized, [kind.free for kind in problem.bins], guests)
        self._highs = highs = highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("presolve", "off")
        highs.setOptionValue("simplex_strategy", 4)  # Primal: new columns keep the basis feasible.
        for _ in (*items, *bins):
            highs.addRow(0, highspy.kHighsInf, 0, np.empty(0, np.int32), np.empty(0))
        self._add_columns([(problem.bins[at].cost, [(len(items) + at, 1)]) for at in bins])
        for each in (penalty, penalty * _OVERFLOW_PENALTIES):
            self._add_columns([(each * self.scale, [(at, 1)]) for at in items])
        self._first_load = len(bins) + 2 * len(items)
        self.add(start)
        self.restrict(problem)

    def add(self, loads: Iterable[Load]) -> None:
        fresh = [load for load in dict.fromkeys(loads) if load.contents and load not in self.loads]
        self.loads.update(dict.fromkeys(fresh))
        first_bin = len(self.problem.items)
        self._add_columns([(0.0, [*load.contents, (first_bin + load.bin, -1)]) for load in fresh])

    def restrict(self, rest: Problem) -> None:
        """Ask only for the rest, and replace each load that holds more than that by its useful part."""
        counts, self.problem = rest.counts, rest
        for at, count in enumerate(counts):
            self._highs.changeRowBounds(at, count, highspy.kHighsInf)
        self.bound([0] * (len(rest.bins) + len(counts)), [*(kind.limit for kind in rest.bins), *counts])
        in_use = self.usage()
        self._remove([any(count > counts[at] for at, count in load.contents) for load in self.loads])
        self.add(clipped(load, counts) for load in in_use)

    def bound(self, least: Sequence[int], most: Sequence[int]) -> None:
        """Keep the totals within these."""
        self._bounds = least, most
        self._kinds = [at for at in range(len(self.problem.bins)) if most[at]]
        columns = np.arange(len(most), dtype=np.int32)
        self._highs.changeColsBounds(len(most), columns, np.array(least, float), np.array(most, float))

    def optimise(
        self, rounds: int, steps: Sequence[int], good_enough: float = 0.0, cuts: Cuts | None = None
    ) -> None:
        """Add better loads until the objective is `good_enough`, or none is found.

        A round tries searches of each number of `steps`, until one finds some. The longest adds to the
        `cuts`, and it ends early once they show that `good_enough` is out of reach.
        """
        self._solve()
        for _ in range(rounds):
            if self.objective <= good_enough:
                break
            better = next(filter(None, map(self._better_loads, steps[:-1])), None)
            if not better:
                better = self._better_loads(steps[-1], cuts)
                if not better or (cuts and cuts.least_cost(*self._bounds) * self.scale > good_enough):
                    self.add(better)
                    break
            self._forget_poor_loads()
            self.add(better)
            self._solve()

    def objective_of(self, packing: Packing) -> float:
        left_out, cost = self.problem.score(packing)
        return left_out * self.penalty * self.scale + cost

    @property
    def work(self) -> int:
        return self._search.work + self._solver_work

    @property
    def prices(self) -> list[float]:
        """What one more of each request would add to the objective, in costs of the dearest bin."""
        return self._duals[: len(self.problem.items)].tolist()

    def usage(self) -> dict[Load, float]:
        """How many of each load, in fractions, the solution takes."""
        loads = list(self.loads)
        return {loads[at]: self._usage[at] for at in np.flatnonzero(self._usage > TOLERANCE)}

    def _better_loads(self, steps: int, cuts: Cuts | None = None) -> list[Load]:
        counts = self.problem.counts
        rents = self._duals[len(counts) :].tolist()
        empty = [Load(kind, ()) for kind in self._kinds]
        starts = [*self.usage(), *empty * max(1, _FRESH_STARTS // max(1, len(empty)))]
        if cuts:
            starts += [Load(kind, ()) for kind in range(len(rents)) if kind not in self._kinds] * 2
        found = self._search.enrich(starts, self.prices, counts, steps)
        if cuts:
            dearest = list(rents)  # No load that the program has is worth more than its bin's rent.
            for price, kind, _ in found:
                dearest[kind] = max(dearest[kind], price)
            cuts.add(dearest, self.prices)
        gains = {
            Load(kind, contents): gain
            for price, kind, contents in found
            if (gain := (price - rents[kind]) / (rents[kind] + 1e-3)) > TOLERANCE and kind in self._kinds
        }
        better = [load for load in gains if load not in self.loads]
        return sorted(better, key=lambda load: -gains[load])[:_NEW_PER_ROUND]

    def _forget_poor_loads(self) -> None:
        """Each column slows every step of the simplex method."""
        kept = _LOADS_PER_ROW * len(self._duals)
        if len(self.loads) > 2 * kept:
            losses = np.array(self._highs.getSolution().col_dual[self._first_load :])
            self._remove((losses > max(np.sort(losses)[kept], TOLERANCE)).tolist())

    def _solve(self) -> None:
        self._highs.run()
        self._solver_work += _WORK_PER_ROW * self._highs.getNumRow()
        if self._highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            # Numerical trouble. With no loads and no prices to go on, callers keep what they have.
            self.objective, self._usage, self._duals = (
                math.inf,
                np.zeros(0),
                np.zeros(self._highs.getNumRow()),
            )
            return
        solution = self._highs.getSolution()
        values, self._duals = np.array(solution.col_value), np.array(solution.row_dual)
        self.totals = values[: len(self._duals)]
        self._usage = values[self._first_load :]
        self.objective = self._highs.getObjectiveValue() * self.scale

    def _remove(self, doomed: list[bool]) -> None:
        columns = np.flatnonzero(doomed).astype(np.int32) + self._first_load
        self._highs.deleteCols(len(columns), columns)
        self.loads = {load: None for load, goes in zip(self.loads, doomed, strict=True) if not goes}
        self._usage = np.zeros(0)

    def _add_columns(self, columns: list[tuple[float, list[tuple[int, int]]]]) -> None:
        if not columns:
            return
        costs = np.array([cost for cost, _ in columns]) / self.scale
        starts = np.cumsum([0, *(len(entries) for _, entries in columns[:-1])], dtype=np.int32)
        rows, values = np.array([entry for _, entries in columns for entry in entries]).T
        bounds = np.zeros(len(costs)), np.full(len(costs), highspy.kHighsInf)
        self._highs.addCols(
            len(costs), costs, *bounds, len(rows), starts, rows.astype(np.int32), values.astype(float)
        )
