"""A pipeline of small blocks, through tasks and then a pool of actors."""

import time

import ray
import ray.data
from twice import CORES, time_twice

BLOCKS, ROWS = 400, 40_000


class AddOne:
    def __call__(self, batch):
        return {"id": batch["id"] + 1}


def pipeline() -> float:
    rows = ray.data.range(ROWS, override_num_blocks=BLOCKS).map_batches(lambda batch: {"id": batch["id"] * 2})
    rows = rows.map_batches(AddOne, compute=ray.data.ActorPoolStrategy(size=1))
    assert sum(batch["id"].sum() for batch in rows.iter_batches(batch_size=None)) == ROWS**2
    return time.time()


ray.init(num_cpus=CORES, include_dashboard=False)
time_twice(pipeline)
