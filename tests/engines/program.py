"""The program that runs unchanged on every engine. It prints where its actors run, at each line of input."""

import json
import os
import sys

import aliquot


@aliquot.remote(num_cpus=0.5, num_gpus=0.6, max_restarts=-1, max_task_retries=-1)
class Model:
    def place(self):
        labels = aliquot.get_runtime_context().get_node_labels()
        return {"instance": labels["aliquot/instance"], "gpus": os.environ["CUDA_VISIBLE_DEVICES"]}


aliquot.init()
assert "GPU" not in aliquot.cluster_resources()
models = [Model.remote() for _ in range(3)]
for _ in sys.stdin:
    print(json.dumps(aliquot.get([model.place.remote() for model in models])), flush=True)
