"""Branch and bound, for a few dozen requests: which bins to use, and which requests to leave out.

Where the linear program says that whole numbers of bins suffice, fixing one load after another nearly always
shows how.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from aliquot.autoscaler._packing.cuts import Cuts
from aliquot.autoscaler._packing.diving import most_used, whole_part
from aliquot.autoscaler._packing.master import TOLERANCE, Master
from aliquot.autoscaler._packing.problem import Load, Packing, Problem, clipped

_ROUNDS = 60
_TRIES = 16  # Dead ends, before a choice of bins is given up.


class Effort(NamedTuple):
    work: int  # In all, as the master counts it.
    steps: tuple[int, ...]  # Of its searches. One that misses a load can rule out the best branch.
    uses_cuts: bool = False  # Only with long searches: a cut carries such a miss into every branch.


class _Branch(NamedTuple):
    """Bounds on the master's totals."""

    least: tuple[int, ...]
    most: tuple[int, ...]

    def at_least(self, at: int, count: int) -> "_Branch":
        return self._replace(least=(*self.least[:at], count, *self.least[at + 1 :]))

    def at_most(self, at: int, count: int) -> "_Branch":
        return self._replace(most=(*self.most[:at], count, *self.most[at + 1 :]))


class BranchAndBound:
    def __init__(self, master: Master, effort: Effort) -> None:
        self._master, self._effort = master, effort
        self._work_left, self._tries = effort.work, 0

    def improve(self, best: Packing) -> Packing:
        """Return the best packing of the master's problem that is found. It is never worse than `best`."""
        master, problem = self._master, self._master.problem
        saving = _least_saving(master)
        root = _root(problem, left_out=problem.score(best)[0])
        cuts = Cuts(_costs(master), problem.counts) if self._effort.uses_cuts else None
        if cuts is None:
            master.bound(*root)
            master.optimise(_ROUNDS, self._effort.steps)
        branches, ages = [(0, 0, root)], itertools.count()  # The cheapest first, and of those the newest.
        target = master.objective_of(best) - saving
        while branches and self._work_left > 0:
            branch = heapq.heappop(branches)[2]
            if cuts and cuts.least_cost(*branch) * master.scale > target:
                continue
            if not self._reaches(master, branch, target, cuts):
                continue
            if not (children := _halves(master, branch)):
                totals, self._tries = [round(total) for total in master.totals], _TRIES
                found = self._fill(_with_totals(problem, totals), master.loads)
                if found is not None and master.objective_of(found) <= target:
                    best, children = found, [branch]  # It may hold better ones yet.
                    target = master.objective_of(best) - saving
                else:
                    children = list(_more_than(branch, totals))
            for child in children:
                heapq.heappush(branches, (math.ceil(master.objective / saving), -next(ages), child))
        return best

    def _reaches(self, master: Master, branch: _Branch, target: float, cuts: Cuts | None = None) -> bool:
        master.bound(*branch)
        before = master.work
        master.optimise(_ROUNDS, self._effort.steps, target, cuts)
        self._work_left -= master.work - before
        return master.objective <= target

    def _fill(self, problem: Problem, known: Iterable[Load]) -> Packing | None:
        """Put every request into the bins: fix what the program favours, or else its second choice."""
        if not any(problem.counts):
            return Counter()
        master = Master(
            problem, (clipped(load, problem.counts) for load in known if problem.bins[load.bin].limit)
        )
        totals = (*(kind.limit for kind in problem.bins), *[0] * len(problem.counts))
        price = sum(kind.cost * kind.limit for kind in problem.bins) + TOLERANCE * master.scale
        if not self._reaches(master, _Branch(totals, totals), price):
            self._tries -= 1
            return None
        usage = master.usage()
        choices = [whole_part(problem, usage), *(Counter([load]) for load in most_used(usage))]
        for choice in [choice for choice in choices if choice][:2]:
            if self._tries <= 0 or self._work_left <= 0:
                break
            if (rest := self._fill(problem.after(choice), master.loads)) is not None:
                return choice + rest
        return None


def _with_totals(problem: Problem, totals: list[int]) -> Problem:
    bins = tuple(kind._replace(limit=total) for kind, total in zip(problem.bins, totals, strict=False))
    counts = tuple(
        count - left_out for count, left_out in zip(problem.counts, totals[len(bins) :], strict=True)
    )
    return Problem(problem.items, counts, bins)


def _root(problem: Problem, left_out: int) -> _Branch:
    requests = sum(problem.counts)
    bins = [min(kind.limit, requests) for kind in problem.bins]
    owned = [0 if kind.cost else count for kind, count in zip(problem.bins, bins, strict=True)]
    most_left_out = [min(count, left_out) for count in problem.counts]
    return _Branch((*owned, *[0] * len(most_left_out)), (*bins, *most_left_out))


def _least_saving(master: Master) -> float:
    """Costs differ by a multiple of the prices' common divisor, so a bound any closer rules a branch out."""
    costs = [Fraction(f"{kind.cost:.9g}") for kind in master.problem.bins]
    denominator = math.lcm(*(cost.denominator for cost in costs))
    divisor = math.gcd(*(int(cost * denominator) for cost in costs)) / denominator or 1.0
    return max(divisor * 0.999, TOLERANCE * master.scale)


def _costs(master: Master) -> list[float]:
    """Of each of the totals, in costs of the dearest bin."""
    problem = master.problem
    return [*(kind.cost / master.scale for kind in problem.bins), *[master.penalty] * len(problem.counts)]


def _halves(master: Master, branch: _Branch) -> list[_Branch]:
    """Split at the dearest total that is not whole. The half to be searched first comes last."""
    totals = master.totals
    stakes = np.array(_costs(master)) * (np.abs(totals - totals.round()) > TOLERANCE)
    at = int(stakes.argmax())
    if not stakes[at]:
        return []
    halves = [branch.at_least(at, math.ceil(totals[at])), branch.at_most(at, math.floor(totals[at]))]
    return halves if totals[at] % 1 < 0.5 else halves[::-1]


def _more_than(branch: _Branch, totals: list[int]) -> Iterator[_Branch]:
    """These totals did not do, so smaller ones will not."""
    for at, total in enumerate(totals):
        if total < branch.most[at]:
            yield branch.at_least(at, total + 1)
            branch = branch.at_most(at, total)
