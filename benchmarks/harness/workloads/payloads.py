"""The values and the actors of payloads.py, for any runtime."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from harness.timing import Plan

STORE = 1_000_000_000
STAGES, READERS, SAMPLERS, PARTS = 3, 8, 2, 16
PIPELINE_ITEMS, FAN_OUT_ITEMS, SHUFFLE_ITEMS, FRESH_ITEMS = 1_000, 125_000, 512_000, 4_000_000


class Sample(NamedTuple):
    """A value for a round trip. `last` reads an item at its far end."""

    make: Callable[[], Any]
    last: Callable[[Any], object]


def _array(size: int) -> Sample:
    return Sample(lambda: np.arange(size / 8), lambda array: array[-1])


def _rollouts() -> list[dict[str, Any]]:
    return [
        {"text": f"{n} word" * 100, "tokens": list(range(256)), "logprobs": np.ones(256, "f4"), "reward": n}
        for n in range(64)
    ]


def _columns() -> dict[str, np.ndarray]:
    return {f"column{n}": np.arange(100_000.0) for n in range(10)}


def _data_frame() -> Any:
    import pandas

    return pandas.DataFrame(_columns())


def _arrow_table() -> Any:
    import pyarrow

    return pyarrow.table(_columns())


SAMPLES = {
    "array_8kb": _array(8_000),
    "array_64kb": _array(64_000),
    "array_128kb": _array(128_000),
    "array_1mb": _array(1_000_000),
    "array_32mb": _array(32_000_000),
    "rollouts": Sample(_rollouts, lambda batch: batch[-1]["reward"]),
    "data_frame": Sample(_data_frame, lambda frame: frame.iat[-1, -1]),
    "arrow_table": Sample(_arrow_table, lambda table: table[-1][-1].as_py()),
}


def round_trips(plan: Plan, echo: Callable[[Any], Any], sample: Sample) -> float:
    value = sample.make()
    expected = sample.last(value)

    def step() -> None:
        assert sample.last(echo(value)) == expected

    return plan.rate(step)


def measure_samples(plan: Plan, rate: Callable[[Sample], float]) -> None:
    for row, sample in SAMPLES.items():
        plan.measure_as(row, partial(rate, sample))


def weight_syncs(plan: Plan, sync: Callable[[int], list[float]]) -> float:
    """`sync` publishes a version, and returns the one that each sampler has then."""
    versions = iter(range(1, 1 << 24))

    def step() -> None:
        assert sync(version := next(versions)) == [version] * SAMPLERS

    return plan.rate(step)


def pipelines(plan: Plan, through_stages: Callable[[np.ndarray], np.ndarray]) -> float:
    def step() -> None:
        assert through_stages(np.zeros(PIPELINE_ITEMS))[-1] == STAGES

    return plan.rate(step)


def fan_outs(plan: Plan, read_by_all: Callable[[np.ndarray], list[float]]) -> float:
    def step() -> None:
        assert read_by_all(np.ones(FAN_OUT_ITEMS)) == [1] * READERS

    return plan.rate(step)


def cut() -> list[np.ndarray]:
    return np.split(np.ones(SHUFFLE_ITEMS), PARTS)


def total(*parts: np.ndarray) -> float:
    return sum(float(part.sum()) for part in parts)


class Stage:
    def echo(self, value: Any) -> Any:
        return value

    def add_one(self, array: np.ndarray) -> np.ndarray:
        return array + 1

    def last(self, array: np.ndarray) -> float:
        return float(array[-1])

    def fill(self, allocate: Callable[[int], np.ndarray], number: float) -> np.ndarray:
        array = allocate(FRESH_ITEMS)
        array.fill(number)
        return array

    def count(self, items: int) -> Iterator[int]:
        yield from (item for item in range(items))  # Ray calls `send`, which only a generator has.


class Model:
    """200 tensors, of 52 MB in all."""

    def __init__(self) -> None:
        import torch

        self.weights = {f"layer{n}": torch.zeros(256, 256) for n in range(200)}

    def publish(self, version: int) -> dict[str, Any]:
        self.weights["layer199"][-1, -1] = version
        return self.weights

    def load(self, weights: dict[str, Any]) -> float:
        for name, tensor in weights.items():
            self.weights[name].copy_(tensor)
        return float(self.weights["layer199"][-1, -1])
