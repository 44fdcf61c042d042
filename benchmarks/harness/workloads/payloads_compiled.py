"""The rows of payloads.py that a fixed graph of actor calls can express, on Ray's compiled graphs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.dag import InputNode, MultiOutputNode

from harness.timing import Plan
from harness.workloads import payloads
from harness.workloads.payloads import READERS, SAMPLERS, STAGES

plan = Plan.from_argv()
# A graph keeps several buffers for each edge, and each grows to the largest value.
ray.init(num_cpus=plan.cores, num_gpus=0, include_dashboard=False, object_store_memory=3 * payloads.STORE)
Stage, Model = (ray.remote(num_cpus=0)(cls) for cls in (payloads.Stage, payloads.Model))


@contextlib.contextmanager
def compiled(build: Callable[[Any], Any]) -> Iterator[Callable[[Any], Any]]:
    with InputNode() as given:
        last = build(given)
    # One run is in flight at a time, and with fewer buffers more of them stay in the cache.
    graph = last.experimental_compile(_max_inflight_executions=1, _submit_timeout=60)
    try:
        yield lambda value: ray.get(graph.execute(value), timeout=60)
    finally:
        graph.teardown(kill_actors=True)


def round_trips(sample: payloads.Sample) -> float:
    actor = Stage.remote()
    with compiled(actor.echo.bind) as run:
        return payloads.round_trips(plan, run, sample)


def weight_sync() -> float:
    trainer, *samplers = [Model.remote() for _ in range(1 + SAMPLERS)]

    def build(version: Any) -> Any:
        weights = trainer.publish.bind(version)
        return MultiOutputNode([sampler.load.bind(weights) for sampler in samplers])

    with compiled(build) as run:
        return payloads.weight_syncs(plan, run)


def pipeline() -> float:
    stages = [Stage.remote() for _ in range(STAGES)]

    def build(value: Any) -> Any:
        for stage in stages:
            value = stage.add_one.bind(value)
        return value

    with compiled(build) as run:
        return payloads.pipelines(plan, run)


def fan_out() -> float:
    readers = [Stage.remote() for _ in range(READERS)]
    with compiled(lambda array: MultiOutputNode([reader.last.bind(array) for reader in readers])) as run:
        return payloads.fan_outs(plan, run)


payloads.measure_samples(plan, round_trips)
plan.measure([pipeline, fan_out, weight_sync])
ray.shutdown()
