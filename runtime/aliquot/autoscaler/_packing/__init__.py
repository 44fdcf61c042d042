"""Pack requests into the cheapest bins: best fit decreasing, improved by HiGHS where it is installed."""

from collections import Counter
from functools import lru_cache
from importlib.util import find_spec

from aliquot.autoscaler._packing.coarsen import coarsen
from aliquot.autoscaler._packing.greedy import best_fit_decreasing
from aliquot.autoscaler._packing.problem import Packing, Problem

_MOST_OWNED_KINDS = 24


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
    from aliquot.autoscaler._packing.solver import improve

    set_aside = _rarer_owned_bins(problem) | _useless_bins(problem, greedy) | _outdone_bins(problem, greedy)
    kept = Counter({load: copies for load, copies in greedy.items() if load.bin in set_aside})
    rest = problem.after(kept)
    bins = (
        kind._replace(cost=0.0, limit=0) if at in set_aside else kind for at, kind in enumerate(rest.bins)
    )
    return kept + improve(rest._replace(bins=tuple(bins)), greedy - kept)


def _rarer_owned_bins(problem: Problem) -> set[int]:
    """On a large cluster, where each node has something else left, most keep their greedy loads."""
    owned = [at for at, kind in enumerate(problem.bins) if not kind.cost]
    return set(sorted(owned, key=lambda at: -problem.bins[at].limit)[_MOST_OWNED_KINDS:])


def _useless_bins(problem: Problem, greedy: Packing) -> set[int]:
    """No better packing has one of these. A very dear one would drown the other prices in rounding."""
    left_out, cost = problem.score(greedy)
    hosts = frozenset().union(*(item.hosts for item in problem.items))
    return {
        at
        for at, kind in enumerate(problem.bins)
        if not kind.limit or at not in hosts or (not left_out and kind.cost > 2 * cost)
    }


def _outdone_bins(problem: Problem, greedy: Packing) -> set[int]:
    """Those for sale that a cheaper kind, of which there are enough, can always replace."""
    guests = [
        {at for at, item in enumerate(problem.items) if kind in item.hosts}
        for kind in range(len(problem.bins))
    ]
    plentiful = [
        at for at, kind in enumerate(problem.bins) if kind.cost and kind.limit >= sum(problem.counts)
    ]

    def outdoes(one: int, other: int) -> bool:
        ours, theirs = problem.bins[one], problem.bins[other]
        amounts = zip(
            *((*free.amounts, free.whole, free.size) for free in (ours.free, theirs.free)), strict=True
        )
        return ours.cost < theirs.cost and guests[one] >= guests[other] and all(a >= b for a, b in amounts)

    unused = set(range(len(problem.bins))) - {load.bin for load in greedy}
    return {at for at in unused if any(outdoes(one, at) for one in plentiful)}
