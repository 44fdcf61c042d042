"""Grid and random search."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from aliquot.tune._common.checks import check_count, check_points
from aliquot.tune.search._searcher import Problem, Search, Searcher
from aliquot.tune.search._space import Draws, Variant, draws_of, grid_cells, resolve

__all__ = ["BasicVariantGenerator"]


@dataclass
class BasicVariantGenerator(Searcher):
    """The default search: the whole grid, once for each sample, with the other variables drawn at random.

    Args:
        points_to_evaluate: Configs, or parts of them, to try first. Each counts as a sample.
        max_concurrent: A limit on the trials that run at once, or 0.
        constant_grid_search: Whether all cells of one sample's grid share their random values.
        random_state: A seed.
    """

    points_to_evaluate: Sequence[dict[str, Any]] | None = None
    max_concurrent: int = 0
    constant_grid_search: bool = False
    random_state: int | None = None

    def __post_init__(self) -> None:
        check_points(self.points_to_evaluate)
        check_count("max_concurrent", self.max_concurrent, 0)
        check_count("random_state", self.random_state or 0, 0)

    def _begin(self, problem: Problem) -> Search:
        return _GridAndRandom(self, problem)


class _GridAndRandom(Search):
    def __init__(self, settings: BasicVariantGenerator, problem: Problem) -> None:
        self._problem = problem
        self._constant = settings.constant_grid_search
        self._seed = problem.seed if settings.random_state is None else settings.random_state
        self._points = [draws_of(problem.space, point) for point in settings.points_to_evaluate or ()]
        self._grid = list(grid_cells(problem.space))
        self.max_concurrent = settings.max_concurrent
        if problem.num_samples != -1:
            free_samples = max(problem.num_samples - len(self._points), 0)
            self.total = sum(len(self._cells_at(point)) for point in self._points) + free_samples * len(
                self._grid
            )

    def _cells_at(self, point: Draws) -> list[Draws]:
        agreeing = (
            cell for cell in self._grid if all(cell.get(path, at) == at for path, at in point.items())
        )
        return [{**cell, **point} for cell in agreeing]

    def __iter__(self) -> Iterator[tuple[int, Variant]]:
        samples = itertools.chain(map(self._cells_at, self._points), itertools.repeat(self._grid))
        cells = ((sample, cell) for sample, grid in enumerate(samples) for cell in grid)
        shared: dict[int, Draws] = {}
        for index, (sample, cell) in enumerate(itertools.islice(cells, self.total)):
            if index in self._problem.earlier:
                draws = self._problem.earlier[index]._draws
            else:
                variant = self._variant(index, {**shared.get(sample, {}), **cell})
                yield index, variant
                draws = variant.draws
            if self._constant:
                shared = {sample: {path: value for path, value in draws.items() if path not in cell}}

    def _variant(self, index: int, given: Draws) -> Variant:
        rng = random.Random(f"{self._seed}/{index}")  # A restored sweep needs no generator's state.
        return resolve(self._problem.space, given, lambda _, domain: domain._draw(rng))
