"""Every row of payloads.py, written once for Ray and aliquot."""

import importlib
import statistics
import time
from typing import Any

import numpy as np

from harness.timing import Plan
from harness.workloads import payloads
from harness.workloads.payloads import PARTS, READERS, SAMPLERS, STAGES, STORE

plan = Plan.from_argv()
rt = importlib.import_module(plan.runtime)
rt.init(num_cpus=plan.cores, num_gpus=0, include_dashboard=False, object_store_memory=STORE)
Stage, Model = (rt.remote(num_cpus=0)(cls) for cls in (payloads.Stage, payloads.Model))


def round_trips(sample: payloads.Sample) -> float:
    actor = Stage.remote()
    return payloads.round_trips(plan, lambda value: rt.get(actor.echo.remote(value)), sample)


def weight_sync() -> float:
    trainer, *samplers = [Model.remote() for _ in range(1 + SAMPLERS)]

    def sync(version: int) -> Any:
        weights = trainer.publish.remote(version)
        return rt.get([sampler.load.remote(weights) for sampler in samplers])

    return payloads.weight_syncs(plan, sync)


def pipeline() -> float:
    stages = [Stage.remote() for _ in range(STAGES)]

    def through_stages(value: Any) -> Any:
        for stage in stages:
            value = stage.add_one.remote(value)
        return rt.get(value)

    return payloads.pipelines(plan, through_stages)


def fan_out() -> float:
    readers = [Stage.remote() for _ in range(READERS)]

    def read_by_all(array: np.ndarray) -> Any:
        stored = rt.put(array)
        return rt.get([reader.last.remote(stored) for reader in readers])

    return payloads.fan_outs(plan, read_by_all)


def fresh_32mb() -> float:
    actor, numbers = Stage.remote(), iter(range(1 << 24))
    allocate = getattr(rt.util, "empty_in_store", np.empty)

    def step() -> None:
        assert rt.get(actor.fill.remote(allocate, number := next(numbers)))[-1] == number

    return plan.rate(step)


def shuffle() -> float:
    cut, total = rt.remote(num_returns=PARTS)(payloads.cut), rt.remote(payloads.total)

    def step() -> None:
        rows = [cut.remote() for _ in range(PARTS)]
        totals = rt.get([total.remote(*column) for column in zip(*rows, strict=True)])
        assert sum(totals) == PARTS * payloads.SHUFFLE_ITEMS

    return plan.rate(step)


def chain() -> float:
    add_one = rt.remote(lambda number: number + 1)

    def step() -> None:
        number = 0
        for _ in range(200):
            number = add_one.remote(number)
        assert rt.get(number) == 200

    return plan.rate(step, 200)


def nested() -> float:
    leaf = rt.remote(lambda: 1)
    branch = rt.remote(lambda: sum(rt.get([leaf.remote() for _ in range(25)])))

    def step() -> None:
        assert rt.get([branch.remote() for _ in range(4)]) == [25] * 4

    return plan.rate(step)


def stream() -> float:
    actor = Stage.remote()

    def step() -> None:
        assert [rt.get(item) for item in actor.count.remote(1000)] == list(range(1000))

    return plan.rate(step, 1000)


def torch_actor() -> float:
    @rt.remote(num_cpus=0)
    class Learner:
        def ready(self) -> float:
            import torch

            return torch.ones(1).item()

    def seconds_to_first_answer() -> float:
        began = time.perf_counter()
        actor = Learner.remote()
        assert rt.get(actor.ready.remote()) == 1
        took = time.perf_counter() - began
        rt.kill(actor)
        return took

    return 1 / statistics.median(seconds_to_first_answer() for _ in range(5))


for _ in range(2 * STORE // 100_000_000):  # Ray is slow until it has touched its whole store.
    rt.put(np.ones(100_000_000, "u1"))
payloads.measure_samples(plan, round_trips)
plan.measure([pipeline, fan_out, fresh_32mb, shuffle, chain, nested, stream, weight_sync, torch_actor])
rt.shutdown()
