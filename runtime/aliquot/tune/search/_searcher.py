"""What the driver asks of a search algorithm."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from aliquot.tune._common.checks import check_count, check_instance, refuse
from aliquot.tune.experiment import Trial
from aliquot.tune.search._space import Variant


@dataclass(frozen=True)
class Problem:
    space: dict[str, Any]
    num_samples: int
    metric: str | None
    mode: str | None
    seed: int
    earlier: Mapping[int, Trial]  # A restored sweep's trials, by index.


class Search:
    """One sweep's search. Iterating gives each new trial's index and variant."""

    learns = False  # Whether a variant is the better for being asked for late.
    max_concurrent = 0
    total: int | None = None

    def __iter__(self) -> Iterator[tuple[int, Variant]]:
        raise NotImplementedError

    def finished(self, trial: Trial) -> None:
        """Learn from a trial that has ended for good."""


class Searcher:
    """A search algorithm's settings. They hold no state, so one can serve many sweeps."""

    metric: str | None = None
    mode: str | None = None

    def _begin(self, problem: Problem) -> Search:
        raise TypeError(
            f"{type(self).__name__} is not one of aliquot's searchers. "
            "For another algorithm, pass an Optuna sampler: OptunaSearch(sampler=...)."
        )


class ConcurrencyLimiter(Searcher):
    """Run at most `max_concurrent` of a searcher's trials at once, as `max_concurrent_trials` does."""

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        refuse("ConcurrencyLimiter", batch=batch)
        check_instance("searcher", searcher, Searcher, "an OptunaSearch or BasicVariantGenerator")
        check_count("max_concurrent", max_concurrent, 1)
        self.searcher, self.max_concurrent = searcher, max_concurrent
        self.metric, self.mode = searcher.metric, searcher.mode

    def _begin(self, problem: Problem) -> Search:
        search = self.searcher._begin(problem)
        search.max_concurrent = min(self.max_concurrent, search.max_concurrent or self.max_concurrent)
        return search
