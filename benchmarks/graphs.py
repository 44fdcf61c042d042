"""Runs per second through a pipeline of three actors, as ordinary calls and as a compiled graph.

python benchmarks/graphs.py aliquot
python benchmarks/graphs.py ray    # with a Python that has Ray
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

VALUES: dict[str, Any] = {"a number": 0, "8 kB": np.zeros(1_000), "1 MB": np.zeros(125_000)}
ROWS = [*((name, 1) for name in VALUES), ("a number", 8), ("8 kB", 8)]
ROUNDS = 5


class Stage:
    def add_one(self, value: Any) -> Any:
        return value + 1


def runs_per_second(
    start: Callable[[], Any], get: Callable[[Any], Any], at_once: int, seconds: float
) -> float:
    """The median of several rounds, after one run that checks the result."""
    assert np.all(get(start()) == 3)
    rates = []
    for _ in range(ROUNDS):
        runs, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds / ROUNDS:
            for result in [start() for _ in range(at_once)]:
                get(result)
            runs += at_once
        rates.append(runs / elapsed)
    return statistics.median(rates)


def through(stages: list[Any], how: str, value: Any) -> Any:
    for stage in stages:
        value = getattr(stage.add_one, how)(value)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runtime", choices=["aliquot", "ray"])
    parser.add_argument("--seconds", type=float, default=2.0, help="for each figure")
    options = parser.parse_args()
    runtime, dag = (importlib.import_module(options.runtime + part) for part in ("", ".dag"))
    runtime.init(include_dashboard=False)
    stages = [runtime.remote(num_cpus=0)(Stage).remote() for _ in range(3)]

    def measure(start: Callable[[Any], Any]) -> list[float]:
        return [
            runs_per_second(partial(start, VALUES[name]), runtime.get, at_once, options.seconds)
            for name, at_once in ROWS
        ]

    plain = measure(partial(through, stages, "remote"))
    with dag.InputNode() as given:
        graph = through(stages, "bind", given).experimental_compile()
    compiled = measure(graph.execute)

    print(f"{'':24}{'compiled':>10}{'ordinary':>10}")
    for (name, at_once), first, second in zip(ROWS, compiled, plain, strict=True):
        print(f"{f'{name}, {at_once} at a time':24}{first:10,.0f}{second:10,.0f}", flush=True)
    graph.teardown(kill_actors=True)


if __name__ == "__main__":
    main()
