"""The least that each row of payloads.py must do, with no runtime at all."""

import os
import pickle
from functools import partial
from typing import Any

import numpy as np

from harness.timing import Plan
from harness.workloads import payloads, sockets
from harness.workloads.payloads import PARTS, SAMPLERS, SAMPLES, STAGES

plan = Plan.from_argv()
os.environ["OMP_NUM_THREADS"] = "1"


def two_copies(size: int) -> float:
    """There and back, into memory that has been written before."""
    source, there, back = (np.full(size, number, "u1") for number in (1, 2, 3))

    def step() -> None:
        np.copyto(there, source)
        np.copyto(back, there)

    rate = plan.rate(step)
    assert back[-1] == 1
    return rate


def rollouts() -> float:
    def one_way(value: Any) -> Any:
        return pickle.loads(pickle.dumps(value, 5))

    return payloads.round_trips(plan, lambda batch: one_way(one_way(batch)), SAMPLES["rollouts"])


def weight_sync() -> float:
    trainer, between, *samplers = [payloads.Model() for _ in range(2 + SAMPLERS)]

    def sync(version: int) -> list[float]:
        between.load(trainer.publish(version))
        return [sampler.load(between.weights) for sampler in samplers]

    return payloads.weight_syncs(plan, sync)


def pipeline() -> float:
    return sockets.round_trips_per_second(plan, 8 * payloads.PIPELINE_ITEMS) / STAGES


def fan_out() -> float:
    stored = np.ones(payloads.FAN_OUT_ITEMS)
    copies = plan.rate(lambda: np.copyto(stored, np.ones(payloads.FAN_OUT_ITEMS)))
    return 1 / (1 / copies + 1 / chain())


def fresh_32mb() -> float:
    return plan.rate(partial(np.ones(payloads.FRESH_ITEMS).fill, 2))


def shuffle() -> float:
    def step() -> None:
        rows = [payloads.cut() for _ in range(PARTS)]
        totals = [payloads.total(*column) for column in zip(*rows, strict=True)]
        assert sum(totals) == PARTS * payloads.SHUFFLE_ITEMS

    return plan.rate(step)


def chain() -> float:
    return sockets.round_trips_per_second(plan, 8)


for row, size in {"array_8kb": 8_000, "array_64kb": 64_000, "array_128kb": 128_000}.items():
    plan.measure_as(row, partial(sockets.round_trips_per_second, plan, size))
for row, megabytes in {"array_1mb": 1, "array_32mb": 32, "data_frame": 8, "arrow_table": 8}.items():
    plan.measure_as(row, partial(two_copies, megabytes * 1_000_000))
plan.measure([rollouts, pipeline, fan_out, fresh_32mb, shuffle, chain, weight_sync])
