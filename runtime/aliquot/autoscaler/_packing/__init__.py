"""Pack requests into the cheapest bins: best fit decreasing, improved by HiGHS where it is installed."""

from collections import Counter
from functools import lru_cache
from importlib.util import find_spec

from aliquot.autoscaler._packing.coarsen import coarsen
from aliquot.autoscaler._packing.greedy import best_fit_decreasing, downsize
from aliquot.autoscaler._packing.problem import Packing, Problem

_MOST_BRANCHED = 100  # Requests. A larger demand is cut down to this by rounding.
# The rounds and steps of branching, by the number of requests. Beyond, one node is a small part of the cost.
_EFFORTS = {50: (5000, (12, 60, 400)), 500: (300, (12, 48))}
_MAX_SOLVER_BINS = 24


@lru_cache(maxsize=32)  # The loop asks again every second, mostly about the same problems.
def pack(problem: Problem) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return how many of each bin to use, and how many of each request are left out."""
    coarse, members = coarsen(problem)
    rest = coarse.after(best_packing(coarse))
    used = [kind.limit - spare.limit for kind, spare in zip(problem.bins, rest.bins, strict=True)]
    left_out = list(problem.counts)
    for indices, count in zip(members, rest.counts, strict=True):
        for index in indices:
            left_out[index] = min(count, problem.counts[index])
            count -= left_out[index]
    return tuple(used), tuple(left_out)


def best_packing(problem: Problem) -> Packing:
    greedy = best_fit_decreasing(problem)
    if problem.score(greedy) == (0, 0) or find_spec("highspy") is None:
        return greedy
    kept, rest = _set_aside_odd_bins(problem, greedy)
    return kept + _improve(rest, greedy - kept)


def _set_aside_odd_bins(problem: Problem, greedy: Packing) -> tuple[Packing, Problem]:
    """On a large cluster, where each node has something else left, those nodes keep their greedy loads."""
    owned = [at for at, kind in enumerate(problem.bins) if not kind.cost]
    odd = set(sorted(owned, key=lambda at: -problem.bins[at].limit)[_MAX_SOLVER_BINS:])
    kept = Counter({load: copies for load, copies in greedy.items() if load.bin in odd})
    rest = problem.after(kept)
    bins = tuple(kind._replace(limit=0) if at in odd else kind for at, kind in enumerate(rest.bins))
    return kept, rest._replace(bins=bins)


def _improve(problem: Problem, greedy: Packing) -> Packing:
    from aliquot.autoscaler._packing.branching import BranchAndBound, Effort
    from aliquot.autoscaler._packing.diving import dive
    from aliquot.autoscaler._packing.master import Master

    master, requests = Master(problem, greedy), sum(problem.counts)
    effort = next((effort for most, effort in _EFFORTS.items() if requests <= most), None)
    fixed = dive(master, until_left=_MOST_BRANCHED if effort else 0)
    tail = best_fit_decreasing(master.problem) if fixed else greedy
    if effort and 0 < sum(master.problem.counts) <= _MOST_BRANCHED:
        scout = Master(master.problem, [*master.loads, *tail])
        rounded = dive(scout, until_left=0) + best_fit_decreasing(scout.problem)
        tail = min(tail, rounded, key=master.problem.score)
        tail = BranchAndBound(master, Effort(*effort)).improve(tail)
    return min(greedy, downsize(problem, fixed + tail), key=problem.score)
