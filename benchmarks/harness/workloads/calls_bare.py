"""What the machine does with no runtime at all, for the rows of calls.py where that means something."""

import os

from harness.timing import Plan
from harness.workloads import sockets

plan = Plan.from_argv()
os.environ["OMP_NUM_THREADS"] = "1"


def put_100mb() -> float:
    """One thread's copy into memory that has been written before."""
    import numpy

    source, target = numpy.ones(100_000_000 // 8), numpy.zeros(100_000_000 // 8)
    rate = plan.rate(lambda: numpy.copyto(target, source))
    assert target[-1] == 1
    return rate


def training_job() -> float:
    from harness.workloads import training

    shards = training.make_shards()
    return plan.rate(lambda: training.in_one_process(shards))


round_trips = sockets.round_trips_per_second(plan, 4)
for row in ("actor_sync", "task_sync", "async_actor_await"):
    plan.record(row, round_trips)
plan.measure([put_100mb, training_job])
