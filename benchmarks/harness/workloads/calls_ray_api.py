"""Every row of calls.py, written once for Ray and aliquot."""

import asyncio
import importlib
import os
import time
from collections.abc import Callable
from typing import Any

from harness.timing import STARTS_PROCESSES, Plan

BATCH = 1000
plan = Plan.from_argv()

began = time.perf_counter()
rt = importlib.import_module(plan.runtime)
groups = importlib.import_module(f"{plan.runtime}.util.placement_group")
strategies = importlib.import_module(f"{plan.runtime}.util.scheduling_strategies")
rt.init(num_cpus=plan.cores, num_gpus=4, include_dashboard=False, object_store_memory=1_500_000_000)


@rt.remote
def echo(value: int) -> int:
    return value


assert rt.get(echo.remote(1)) == 1
plan.record("cold_start", 1 / (time.perf_counter() - began))


@rt.remote(num_cpus=0)
class Echo:
    def echo(self, value: int) -> int:
        return value


@rt.remote(num_cpus=0)
class AsyncEcho:
    async def echo(self, value: int) -> int:
        return value


def one_at_a_time(call: Callable[[int], Any]) -> float:
    def step() -> None:
        assert rt.get(call(7)) == 7

    return plan.rate(step)


def in_batches(call: Callable[[int], Any]) -> float:
    def step() -> None:
        assert rt.get([call(value) for value in range(BATCH)]) == list(range(BATCH))

    return plan.rate(step, BATCH)


def task_sync() -> float:
    return one_at_a_time(echo.remote)


def task_batch() -> float:
    return in_batches(echo.remote)


def actor_sync() -> float:
    actor = Echo.remote()
    return one_at_a_time(actor.echo.remote)


def actor_batch() -> float:
    actor = Echo.remote()
    return in_batches(actor.echo.remote)


def async_actor_batch() -> float:
    actor = AsyncEcho.remote()
    return in_batches(actor.echo.remote)


def async_actor_await() -> float:
    actor = AsyncEcho.remote()

    async def calls() -> None:
        for value in range(200):
            assert await actor.echo.remote(value) == value

    return plan.rate(lambda: asyncio.run(calls()), 200)


def wait_drain() -> float:
    def drain() -> list[Any]:
        pending, finished = [echo.remote(value) for value in range(BATCH)], []
        while pending:
            ready, pending = rt.wait(pending)
            finished += ready
        return finished

    def check(finished: list[Any]) -> None:
        assert sorted(rt.get(finished)) == list(range(BATCH))

    return plan.rate(drain, BATCH, check=check)


def put_get_small() -> float:
    def step() -> None:
        assert rt.get(rt.put(7)) == 7

    return plan.rate(step)


def put_100mb() -> float:
    from harness.workloads import arrays

    return arrays.round_trips_per_second(plan, lambda array: rt.get(rt.put(array)))


def group_cycle() -> float:
    def step() -> None:
        group = groups.placement_group([{"GPU": 0.001}] * 4)  # Small, so none waits for the last to go.
        assert group.wait(10)
        groups.remove_placement_group(group)

    return plan.rate(step)


def actor_cycle() -> float:
    def step() -> None:
        actor = Echo.remote()
        assert rt.get(actor.echo.remote(7)) == 7
        rt.kill(actor)

    return plan.rate(step, stretch=STARTS_PROCESSES)


def gpu_tasks(**options: int) -> float:
    @rt.remote(num_cpus=0, num_gpus=0.5, **options)
    def visible_devices() -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]

    group = groups.placement_group([{"GPU": 1}] * 4)
    assert group.wait(10)
    in_bundle = [strategies.PlacementGroupSchedulingStrategy(group, index) for index in range(4)]
    tasks = [visible_devices.options(scheduling_strategy=strategy) for strategy in in_bundle]

    def step() -> None:
        assert len(set(rt.get([task.remote() for task in tasks]))) == 4

    try:
        return plan.rate(step, 4, stretch=STARTS_PROCESSES)
    finally:
        groups.remove_placement_group(group)


def gpu_task_fresh() -> float:
    return gpu_tasks()


def gpu_task_kept() -> float:
    return gpu_tasks(max_calls=0)


def training_job() -> float:
    from harness.workloads import training

    shards = training.make_shards()
    expected = training.in_one_process(shards)

    def step() -> None:
        assert abs(training.on_runtime(rt, shards) - expected) < 1e-9

    return plan.rate(step)


# Hold every CPU at once, so that no worker is still starting while a row is timed.
rt.get([rt.remote(lambda: time.sleep(1)).remote() for _ in range(plan.cores)])
plan.measure([task_sync, task_batch, wait_drain, put_get_small, put_100mb, group_cycle])
plan.measure([actor_sync, actor_batch, async_actor_batch, async_actor_await])
plan.measure([actor_cycle, gpu_task_fresh, gpu_task_kept, training_job])
rt.shutdown()
