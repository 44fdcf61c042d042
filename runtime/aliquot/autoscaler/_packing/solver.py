"""Improve on a packing with HiGHS: round the bulk of the demand, and branch on the last of it."""

from aliquot.autoscaler._packing.branching import BranchAndBound, Effort
from aliquot.autoscaler._packing.diving import dive
from aliquot.autoscaler._packing.greedy import best_fit_decreasing, downsize
from aliquot.autoscaler._packing.master import USUAL_PENALTY, Master
from aliquot.autoscaler._packing.problem import Packing, Problem, clipped

_MOST_BRANCHED = 100  # Requests.
# By the most requests. Care saves about one node, which in a larger plan is not worth the time.
_EFFORTS = {
    50: Effort(60_000_000, (12, 200), uses_cuts=True),
    500: Effort(60_000_000, (12, 48)),
    5000: Effort(15_000_000, (12, 48)),
}
_CAREFUL_STEPS, _HASTY_STEPS = (12, 48, 200), (12,)  # While rounding.
# Where limits bind, room for one more request can push many others onto new nodes.
_SCARCE_PENALTY = 10_000.0


def improve(problem: Problem, greedy: Packing) -> Packing:
    """The result is never worse than `greedy`."""
    if not problem.score(greedy)[0]:
        found = _solve(problem, greedy, USUAL_PENALTY)
        if not problem.score(found)[0]:
            return min(greedy, found, key=problem.score)
    return min(greedy, _solve(problem, greedy, _SCARCE_PENALTY), key=problem.score)


def _solve(problem: Problem, greedy: Packing, penalty: float) -> Packing:
    master, requests = Master(problem, greedy, penalty), sum(problem.counts)
    effort = next((effort for most, effort in _EFFORTS.items() if requests <= most), None)
    rounded = dive(master, _CAREFUL_STEPS if effort else _HASTY_STEPS)
    best = downsize(problem, rounded + best_fit_decreasing(master.problem))
    if requests <= _MOST_BRANCHED:
        best = min(greedy, best, key=problem.score)
    kept = _all_but_the_last(best, _MOST_BRANCHED - problem.score(best)[0])
    rest = problem.after(kept)
    if effort is None or sum(rest.counts) > _MOST_BRANCHED:
        return best
    known = (clipped(load, rest.counts) for load in (*best, *greedy))
    return downsize(problem, kept + BranchAndBound(Master(rest, known, penalty), effort).improve(best - kept))


def _all_but_the_last(packing: Packing, requests: int) -> Packing:
    """Leave out loads with at most so many requests: those made last, from leftovers, which waste room."""
    kept = packing.copy()
    for load in reversed(packing):
        size = sum(count for _, count in load.contents)
        copies = min(packing[load], max(0, requests) // size)
        kept[load] -= copies
        requests -= copies * size
    return +kept
