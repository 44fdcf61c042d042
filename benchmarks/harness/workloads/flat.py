"""The rows of scaling.py that time one operation at two sizes. Row `name@size` is in microseconds each."""

import importlib
import itertools
from collections.abc import Callable
from typing import Any

from harness.timing import Plan

plan = Plan.from_argv()
rt = importlib.import_module(plan.runtime)
groups = importlib.import_module(f"{plan.runtime}.util.placement_group")
strategies = importlib.import_module(f"{plan.runtime}.util.scheduling_strategies")


@rt.remote
def echo(value: int) -> int:
    return value


@rt.remote(num_cpus=0)
class Echo:
    def echo(self, value: int) -> int:
        return value


def queued_task(size: int) -> float:
    def step() -> None:
        assert rt.get([echo.remote(value) for value in range(size)]) == list(range(size))

    return plan.rate(step, size)


def call_among_actors(size: int) -> float:
    actors = [Echo.remote() for _ in range(size)]
    assert rt.get([actor.echo.remote(7) for actor in actors]) == [7] * size
    in_turn = itertools.cycle(actors)

    def step() -> None:
        assert rt.get(next(in_turn).echo.remote(7)) == 7

    return plan.rate(step)


def reserved_bundle(size: int) -> float:
    def step() -> None:
        group = groups.placement_group([{"slot": 1}] * size)
        assert group.wait(60)
        groups.remove_placement_group(group)

    return plan.rate(step, size)


def task_among_bundles(size: int) -> float:
    group = groups.placement_group([{"slot": 1}] * size)
    assert group.wait(60)
    anywhere = strategies.PlacementGroupSchedulingStrategy(group)
    task = echo.options(num_cpus=0, resources={"slot": 1}, scheduling_strategy=anywhere)

    def step() -> None:
        assert rt.get(task.remote(7)) == 7

    return plan.rate(step)


def finished(size: int) -> list[Any]:
    references = [echo.remote(value) for value in range(size)]
    rt.wait(references, num_returns=size)
    return references


def reference_in_get(size: int) -> float:
    references, expected = finished(size), list(range(size))

    def step() -> None:
        assert rt.get(references) == expected

    return plan.rate(step, size)


def reference_in_wait(size: int) -> float:
    references = finished(size)

    def step() -> None:
        ready, pending = rt.wait(references, num_returns=size)
        assert len(ready) == size and not pending

    return plan.rate(step, size)


def sized(row: str) -> Callable[[], float]:
    def microseconds() -> float:
        name, size = row.split("@")
        rt.init(num_cpus=plan.cores, resources={"slot": 100_000}, include_dashboard=False)
        try:
            return 1e6 / globals()[name](int(size))
        finally:
            rt.shutdown()

    microseconds.__name__ = row
    return microseconds


plan.measure(map(sized, plan.rows))
