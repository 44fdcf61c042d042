"""Run by `aliquot run` in a Slurm job: takes every GPU, and prints which ones it got on which hosts."""

import json
import os
import select
import signal
import socket
import sys

import ray


@ray.remote(num_cpus=0, num_gpus=1)
class Holder:
    def place(self):
        return socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"]


ray.init()
resources = ray.cluster_resources()
holders = [Holder.remote() for _ in range(int(resources["GPU"]))]
if "after-a-warning" in sys.argv:
    warned, warn = os.pipe()
    signal.signal(signal.SIGUSR1, lambda *_: os.write(warn, b"!"))
    ray.get([holder.place.remote() for holder in holders])
    print("ready", flush=True)
    while not select.select([warned], [], [], 0.1)[0]:  # Another thread may be the one to get the signal.
        pass
places = sorted(ray.get([holder.place.remote() for holder in holders]))
print(json.dumps({"cpus": resources["CPU"], "places": places}))
