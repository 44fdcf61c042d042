"""Optuna's samplers that try each point of a finite space once. They learn nothing from results."""

import copy
import functools
import itertools
import random
import warnings
from collections.abc import Iterator
from typing import Any

from aliquot.tune._common.optuna import load_optuna, new_study
from aliquot.tune.search._searcher import Problem, Search
from aliquot.tune.search._space import Draws, Variant, resolve, variables
from aliquot.tune.search.sample import Categorical, Domain, Float, Function, Integer


def is_exhaustive(sampler: Any) -> bool:
    samplers = load_optuna("OptunaSearch").samplers
    return isinstance(sampler, samplers.GridSampler | samplers.BruteForceSampler)


class Exhaustive(Search):
    """Each point is told to the study at once, so that running trials never make the sampler repeat one."""

    def __init__(self, sampler: Any, points: list[Draws], problem: Problem) -> None:
        self._problem, self._points = problem, points
        self._study = new_study("min", sampler=copy.deepcopy(sampler))
        self._study.stop = self._note_exhaustion  # Optuna's own raises outside `optimize`.
        self._exhausted = False
        is_grid = isinstance(sampler, load_optuna("OptunaSearch").samplers.GridSampler)
        self._suggest = _grid_value if is_grid else _any_value
        self._computed = {path for path, each in variables(problem.space) if isinstance(each, Function)}

    def __iter__(self) -> Iterator[tuple[int, Variant]]:
        samples, earlier = self._problem.num_samples, self._problem.earlier
        indices = itertools.count() if samples == -1 else range(max(samples, len(self._points)))
        return zip((index for index in indices if index not in earlier), self._untried(), strict=False)

    def _untried(self) -> Iterator[Variant]:
        space, earlier = self._problem.space, self._problem.earlier
        tried = {self._key(trial._draws) for trial in earlier.values()}
        rng = random.Random(self._problem.seed)
        for index, point in enumerate(self._points):
            if index not in earlier:
                variant = resolve(space, point, lambda _, domain: domain._draw(rng))
                tried.add(self._key(variant.draws))
                yield variant
        while not self._exhausted:
            asked = self._study.ask()
            variant = resolve(space, {}, functools.partial(self._suggest, asked))
            self._study.tell(asked, 0.0)
            if (key := self._key(variant.draws)) not in tried:
                tried.add(key)
                yield variant

    def _key(self, draws: Draws) -> frozenset[tuple[str, str]]:
        return frozenset((path, repr(value)) for path, value in draws.items() if path not in self._computed)

    def _note_exhaustion(self) -> None:
        self._exhausted = True


def _grid_value(asked: Any, path: str, domain: Domain) -> Any:
    """A grid names the values themselves, where every other sampler is asked for a position."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about storing the study, and about ranges.
            if isinstance(domain, Categorical):
                return domain.categories.index(asked.suggest_categorical(path, domain.categories))
            assert isinstance(domain, Float | Integer)
            suggest = asked.suggest_float if isinstance(domain, Float) else asked.suggest_int
            value = suggest(path, domain.lower, domain.upper)
    except ValueError as error:
        raise ValueError(f"The GridSampler's grid does not match the space at {path!r}: {error}") from None
    if not domain.lower <= value <= domain.upper:
        raise ValueError(
            f"The GridSampler's grid gives {path!r} the value {value!r}, but the space has it from "
            f"{domain.lower} to {domain.upper}. Widen the space."
        )
    return value


def _any_value(asked: Any, path: str, domain: Domain) -> Any:
    if isinstance(domain, Categorical):
        return asked.suggest_categorical(path, range(len(domain.categories)))
    if not isinstance(domain, Float | Integer) or domain.q is None:
        raise ValueError(
            f"BruteForceSampler cannot try every value of {path!r}. Use tune.quniform or tune.choice."
        )
    first, last = (round(domain._snap(end) / domain.q) for end in (domain.lower, domain.upper))  # type: ignore[arg-type]
    return domain._snap(asked.suggest_int(path, first, last) * domain.q)
