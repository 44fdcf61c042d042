"""What the programs share. Each takes the number of nodes, then the names of the stories to tell, or all."""

import contextlib
import os
import sys
import time

import ray
from ray.cluster_utils import Cluster

NODES = int(sys.argv[1])
STORE_BYTES = 100_000_000
_stories = {}
cluster = Cluster() if NODES > 1 else None


def story(function):
    _stories[function.__name__] = function
    return function


def story_of_two_nodes(function):
    return story(function) if cluster else function


def here():
    return ray.get_runtime_context().get_node_id()


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Line {condition.__code__.co_firstlineno} did not come true."
        time.sleep(0.05)
    return found


def tell_stories(cpus, gpus=0):
    """The CPUs and GPUs are split evenly over the nodes."""
    each = {"num_cpus": cpus // NODES, "num_gpus": gpus // NODES, "object_store_memory": STORE_BYTES}
    with contextlib.ExitStack() as stack:
        if cluster is None:
            ray.init(**each)
        else:
            stack.callback(cluster.shutdown)
            for _ in range(NODES):
                cluster.add_node(**each)
            ray.init(cluster.address)
        stack.callback(ray.shutdown)
        for name in sys.argv[2:] or _stories:
            began = time.monotonic()
            _stories[name]()
            print(f"TOLD {name} in {time.monotonic() - began:.1f} s", flush=True)
    print("All were told.")
    with open(f"/proc/{os.getpid()}/maps") as maps:
        assert "_raylet" not in maps.read()
