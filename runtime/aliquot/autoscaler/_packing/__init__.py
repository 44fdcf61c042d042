"""Pack requests into the cheapest bins: best fit decreasing, improved by HiGHS where it is installed."""

from collections import Counter
from functools import lru_cache
from importlib.util import find_spec

from aliquot.autoscaler._packing.coarsen import coarsen
from aliquot.autoscaler._packing.greedy import best_fit_decreasing, downsize
from aliquot.autoscaler._packing.problem import Packing, Problem

_EXACT_REQUESTS = 50
_TAIL_REQUESTS = 24
_TAIL_MATTERS_UP_TO = 2000  # Requests. Beyond, a node more or less is a small part of the cost.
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
    from aliquot.autoscaler._packing.columns import pack_by_columns
    from aliquot.autoscaler._packing.exact import pack_exactly

    best = min(greedy, downsize(problem, pack_by_columns(problem, greedy)), key=problem.score)
    requests = sum(problem.counts)
    if _TAIL_REQUESTS < requests <= _TAIL_MATTERS_UP_TO and not problem.score(best)[0]:
        tail = _last_loads(best)
        best = (best - tail) + pack_exactly(problem.after(best - tail), tail, thorough=False)
    if requests <= _EXACT_REQUESTS:
        best = pack_exactly(problem, best, thorough=True)
    return downsize(problem, best)


def _last_loads(packing: Packing) -> Packing:
    """The loads that were made last, from leftovers, are the ones that waste room."""
    tail: Packing = Counter()
    requests = 0
    for load in reversed(list(packing.elements())):
        if requests >= _TAIL_REQUESTS:
            break
        tail[load] += 1
        requests += sum(count for _, count in load.contents)
    return tail
