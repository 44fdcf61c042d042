"""Counts its own runs in a detached actor on a GPU node. With the argument `end`, it then kills the actor."""

import sys

import aliquot


@aliquot.remote(num_gpus=1)
class Counter:
    runs = 0

    def count(self):
        self.runs += 1
        return self.runs


aliquot.init(namespace="engines")
counter = Counter.options(name="counter", lifetime="detached", get_if_exists=True).remote()
print(aliquot.get(counter.count.remote()))
if "end" in sys.argv:
    aliquot.kill(counter)
