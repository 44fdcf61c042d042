"""Improve on a packing with HiGHS: round the bulk of the demand, and branch on the last of it."""

from aliquot.autoscaler._packing.branching import BranchAndBound, Effort
from aliquot.autoscaler._packing.diving import dive
from aliquot.autoscaler._packing.greedy import best_fit_decreasing, downsize
from aliquot.autoscaler._packing.master import USUAL_PENALTY, Master
from aliquot.autoscaler._packing.problem import Packing, Problem

_MOST_BRANCHED = 100  # Requests.
# By the most requests. Branching saves about one node, which in a larger plan is not worth the time.
_EFFORTS = {50: Effort(300_000_000, (12, 60, 400)), 500: Effort(60_000_000, (12, 48))}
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
    fixed = dive(master, until_left=_MOST_BRANCHED if effort else 0)
    rest = master.problem
    tail = best_fit_decreasing(rest) if fixed else greedy
    if effort and 0 < sum(rest.counts) <= _MOST_BRANCHED:
        scout = Master(rest, [*master.loads, *tail], penalty)
        rounded = dive(scout, until_left=0) + best_fit_decreasing(scout.problem)
        tail = BranchAndBound(master, effort).improve(min(tail, rounded, key=rest.score))
    return downsize(problem, fixed + tail)
