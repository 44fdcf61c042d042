"""Round the linear program's solution: fix its loads a few at a time, and solve again for the rest."""

from collections import Counter

from aliquot.autoscaler._packing.master import TOLERANCE, Master
from aliquot.autoscaler._packing.problem import Load, Packing, Problem, clipped

_FIRST_ROUNDS = 40
_ROUNDS_AFTER_LEAP = 8  # When most requests were just fixed, the loads found so far suit the rest poorly.
_ROUNDS_AFTER_STEP = 2
_MAX_DIVES = 24


def dive(master: Master, steps: tuple[int, ...]) -> Packing:
    """Return the loads in the order that they were fixed. What is left remains the master's problem."""
    fixed: Packing = Counter()
    rounds = _FIRST_ROUNDS
    for _ in range(_MAX_DIVES):
        before = sum(master.problem.counts)
        if not before:
            break
        master.optimise(rounds, steps)
        usage = master.usage()
        if not (chosen := whole_part(master.problem, usage) or _best_quarter(master.problem, usage)):
            break
        fixed += chosen
        master.restrict(master.problem.after(chosen))
        rounds = _ROUNDS_AFTER_LEAP if 3 * sum(master.problem.counts) < before else _ROUNDS_AFTER_STEP
    return fixed


def most_used(usage: dict[Load, float]) -> list[Load]:
    return sorted(usage, key=lambda load: -usage[load])


def _best_quarter(rest: Problem, usage: dict[Load, float]) -> Packing:
    """Of the loads that are closest to whole, those that do not compete for a request."""
    chosen: Packing = Counter()
    quota = max(1, int(sum(usage.values()) / 4))
    for load in most_used(usage):
        if rest.bins[load.bin].limit and clipped(load, rest.counts) == load:
            chosen[load] = 1
            rest = rest.after(Counter([load]))
            if len(chosen) == quota:
                break
    return chosen


def whole_part(rest: Problem, usage: dict[Load, float]) -> Packing:
    """The solution may cover a request more often than it is made. Later loads then hold less."""
    counts = list(rest.counts)
    chosen: Packing = Counter()
    for load in most_used(usage):
        wanted = int(usage[load] + TOLERANCE)
        while wanted and (load := clipped(load, counts)).contents:
            copies = min(wanted, *(counts[item] // count for item, count in load.contents))
            for item, count in load.contents:
                counts[item] -= count * copies
            chosen[load] += copies
            wanted -= copies
    return chosen
