"""Fill four GPUs so that some work must wait, and say why. It needs no real GPU.

While it runs, try `aliquot status`, `aliquot explain` or `aliquot dashboard` in another terminal.
"""

import sys
import time

import aliquot
from aliquot.util import placement_group
from aliquot.util.scheduling_strategies import PlacementGroupSchedulingStrategy


@aliquot.remote(num_cpus=1)
class Model:
    def load(self):
        print("weights loaded")


@aliquot.remote(num_gpus=0.2)
def embed():
    time.sleep(3600)


@aliquot.remote(num_gpus=0.5)
def evaluate():
    pass


aliquot.init(num_cpus=8, num_gpus=4)
training = placement_group([{"CPU": 2, "GPU": 1}] * 2, name="training")
models = [
    Model.options(
        name=name, num_gpus=share, scheduling_strategy=PlacementGroupSchedulingStrategy(training, bundle)
    ).remote()
    for name, share, bundle in [("learner", 0.7, 0), ("critic", 0.3, 0), ("reward", 0.5, 1)]
]
models += [Model.options(name=f"sampler-{n}", num_gpus=0.6).remote() for n in range(2)]
aliquot.get([model.load.remote() for model in models])

running, waiting = embed.remote(), evaluate.remote()
aliquot.wait([waiting], timeout=1)
print(aliquot.explain(waiting))
print("Press Enter to end.", flush=True)
sys.stdin.readline()
