"""Search that learns from finished trials, by Optuna's samplers."""

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Any

from aliquot.tune._common.checks import (
    check_count,
    check_instance,
    check_objective,
    check_points,
    objective_of,
    refuse,
)
from aliquot.tune._common.optuna import load_optuna, new_study
from aliquot.tune.experiment import Trial
from aliquot.tune.search._exhaustive import Exhaustive, is_exhaustive
from aliquot.tune.search._searcher import Problem, Search, Searcher
from aliquot.tune.search._space import Draws, Variant, draws_of, is_grid, resolve, variables
from aliquot.tune.search.sample import Categorical, Domain, Float, Function, Integer, Normal

__all__ = ["OptunaSearch"]


@dataclass
class OptunaSearch(Searcher):
    """Choose each config from the results so far.

    Args:
        metric: What to optimise, by default the sweep's.
        mode: "min" or "max", by default the sweep's.
        points_to_evaluate: Configs, or parts of them, to try first. Each counts as a sample.
        sampler: Any Optuna sampler. The default is TPE. `GridSampler` and `BruteForceSampler` try each
            point once, and the sweep ends when they have, or after `num_samples` trials.
        seed: A seed for the default sampler.
    """

    space: InitVar[Any] = None
    metric: str | None = None
    mode: str | None = None
    points_to_evaluate: Sequence[dict[str, Any]] | None = None
    sampler: Any = None
    _: KW_ONLY
    seed: int | None = None
    study_name: InitVar[Any] = None
    storage: InitVar[Any] = None
    evaluated_rewards: InitVar[Any] = None

    def __post_init__(self, space: Any, study_name: Any, storage: Any, rewards: Any) -> None:
        optuna = load_optuna("OptunaSearch")
        refuse("OptunaSearch", space=space, study_name=study_name, storage=storage, evaluated_rewards=rewards)
        check_objective(self.metric, self.mode)
        check_points(self.points_to_evaluate)
        check_count("seed", self.seed or 0, 0)
        check_instance("sampler", self.sampler, optuna.samplers.BaseSampler, "an Optuna sampler")
        if self.sampler is not None and self.seed is not None:
            raise ValueError("seed is for the default sampler. Give your sampler its own: Sampler(seed=...).")

    def _begin(self, problem: Problem) -> Search:
        for path, variable in variables(problem.space):
            if is_grid(variable):
                raise ValueError(f"OptunaSearch cannot run the grid_search at {path!r}. Use tune.choice.")
            if isinstance(variable, Normal):
                raise ValueError(f"OptunaSearch needs bounds, which {path!r} lacks. Use tune.uniform.")
        points = [draws_of(problem.space, point) for point in self.points_to_evaluate or ()]
        if is_exhaustive(self.sampler):
            return Exhaustive(self.sampler, points, problem)
        return _Study(self, points, problem)

    def _sampler_for(self, problem: Problem) -> Any:
        """A restored sweep gets another seed, or it would draw its first configs over again."""
        if self.sampler is None:
            seed = (problem.seed if self.seed is None else self.seed) + len(problem.earlier)
            return load_optuna("OptunaSearch").samplers.TPESampler(seed=seed % 2**32)
        sampler = copy.deepcopy(self.sampler)
        if problem.earlier:
            sampler.reseed_rng()
        return sampler


class _Study(Search):
    learns = True

    def __init__(self, settings: OptunaSearch, points: list[Draws], problem: Problem) -> None:
        self._problem = problem
        self._metric, mode = objective_of(settings, problem.metric, problem.mode)
        self._study = new_study(mode, sampler=settings._sampler_for(problem))
        self._points = dict(enumerate(points))
        self._asked: dict[int, Any] = {}
        if problem.num_samples != -1:
            self.total = max(problem.num_samples, len(self._points))
        for index, trial in problem.earlier.items():
            self._ask(index, trial._draws)
            if trial.is_finished():
                self.finished(trial)

    def __iter__(self) -> Iterator[tuple[int, Variant]]:
        for index in itertools.islice(itertools.count(), self.total):
            if index not in self._problem.earlier:
                yield index, self._ask(index, self._points.get(index, {}))

    def _ask(self, index: int, fixed: Draws) -> Variant:
        space = self._problem.space
        called = {
            path: fixed[path] for path, v in variables(space) if isinstance(v, Function) and path in fixed
        }
        if fixed:
            self._study.enqueue_trial({path: value for path, value in fixed.items() if path not in called})
        self._asked[index] = asked = self._study.ask()
        return resolve(space, called, functools.partial(_suggest, asked))

    def finished(self, trial: Trial) -> None:
        asked, values = self._asked.pop(trial._index), trial._values(self._metric)
        if trial.status == Trial.ERROR or not values or math.isnan(values[-1]):
            # TPE ranks a pruned trial last. It ignores a failed one, and would return to that spot for ever.
            self._study.tell(asked, state=load_optuna("OptunaSearch").trial.TrialState.PRUNED)
        else:
            self._study.tell(asked, values[-1])


def _suggest(asked: Any, path: str, domain: Domain) -> Any:
    if isinstance(domain, Categorical):
        return asked.suggest_categorical(path, range(len(domain.categories)))
    if isinstance(domain, Float):
        return domain._snap(asked.suggest_float(path, domain.lower, domain.upper, log=domain.log))
    if isinstance(domain, Integer):
        return domain._snap(asked.suggest_int(path, domain.lower, domain.upper, log=domain.log))
    raise ValueError(f"OptunaSearch needs bounds, which {path!r} lacks. Use tune.uniform.")
