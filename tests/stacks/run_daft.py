"""Daft's Ray runner: a shuffle, a join, and a class of the user's in a pool of actors."""

import os

import daft
import ray

ray.init(num_cpus=4, num_gpus=0)
daft.set_runner_ray()


@daft.cls(max_concurrency=2)
class Worker:
    def pid(self, number: int) -> int:
        return os.getpid()


numbers = (
    daft.from_pydict({"n": list(range(1000))}).into_partitions(4).with_column("digit", daft.col("n") % 10)
)
sums = numbers.groupby("digit").agg(daft.col("n").sum())
assert sums.sort("digit").to_pydict()["n"] == [sum(range(digit, 1000, 10)) for digit in range(10)]

names = daft.from_pydict({"digit": [0, 1], "name": ["zero", "one"]})
assert numbers.join(names, on="digit").count_rows() == 200

pids = numbers.select(Worker().pid(daft.col("n")).alias("pid")).to_pydict()["pid"]
assert len(pids) == 1000 and os.getpid() not in pids
