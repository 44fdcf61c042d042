"""The rows of payloads.py that need only actors, on Monarch. It has no store, so values pass by message."""

import contextlib
from collections.abc import Iterator
from typing import Any

from monarch.actor import Actor, endpoint, shutdown_context, this_host

from harness.timing import Plan
from harness.workloads import payloads
from harness.workloads.payloads import READERS, SAMPLERS, STAGES

plan = Plan.from_argv()


class Stage(Actor):
    echo = endpoint(payloads.Stage.echo)
    add_one = endpoint(payloads.Stage.add_one)
    last = endpoint(payloads.Stage.last)


class Model(payloads.Model, Actor):
    load = endpoint(payloads.Model.load)

    @endpoint
    def publish_to(self, samplers: Any, version: int) -> list[float]:
        return list(samplers.load.call(self.publish(version)).get().values())


@contextlib.contextmanager
def mesh_of(cls: type, size: int) -> Iterator[Any]:
    processes = this_host().spawn_procs(per_host={"process": size})
    try:
        yield processes.spawn(cls.__name__.lower(), cls)
    finally:
        processes.stop().get()


def round_trips(sample: payloads.Sample) -> float:
    with mesh_of(Stage, 1) as actor:
        return payloads.round_trips(plan, lambda value: actor.echo.call_one(value).get(), sample)


def weight_sync() -> float:
    with mesh_of(Model, 1) as trainer, mesh_of(Model, SAMPLERS) as samplers:
        return payloads.weight_syncs(plan, lambda n: trainer.publish_to.call_one(samplers, n).get())


def pipeline() -> float:
    with mesh_of(Stage, STAGES) as mesh:
        stages = [mesh.slice(process=rank) for rank in range(STAGES)]

        def through_stages(value: Any) -> Any:
            for stage in stages:
                value = stage.add_one.call_one(value).get()
            return value

        return payloads.pipelines(plan, through_stages)


def fan_out() -> float:
    with mesh_of(Stage, READERS) as readers:
        return payloads.fan_outs(plan, lambda array: list(readers.last.call(array).get().values()))


if __name__ == "__main__":
    payloads.measure_samples(plan, round_trips)
    plan.measure([pipeline, fan_out, weight_sync])
    shutdown_context().get()
