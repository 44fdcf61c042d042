"""Kill a cluster's head and start it again, with real agents on this machine.

`grants` measures how soon after a new head's start work is granted again, on every node.
`training` runs one colocated RL job twice, with and without such kills, and compares the results.
The exit status is 1 if the goal is missed, or if the results differ.
"""

import argparse
import hashlib
import os
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import aliquot
from aliquot.cluster_utils import Cluster
from aliquot.util import placement_group
from aliquot.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

GOAL_SECONDS = 2.0
HANG_SECONDS = 120
SIZE = 256  # The weights are a square of this side: half a megabyte, so they travel through the store.
HEAD = {"num_cpus": 0}


def kill_head(cluster: Cluster) -> None:
    assert cluster.head_node is not None
    cluster.remove_node(cluster.head_node, allow_graceful=False)


def grants(nodes: int, restarts: int) -> bool:
    """The clock starts before the head's interpreter does. The tasks were submitted while it was down."""
    clock = aliquot.remote(num_cpus=1, max_retries=0)(time.monotonic)
    with Cluster(initialize_head=True, connect=True, head_node_args=HEAD) as cluster:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            added = list(pool.map(lambda _: cluster.add_node(num_gpus=8), range(nodes)))
        places = [NodeAffinitySchedulingStrategy(node.node_id, soft=False) for node in added]
        on_each = [clock.options(scheduling_strategy=place) for place in places]
        groups = [placement_group([{"GPU": 1}] * 8, "STRICT_PACK") for _ in added]
        aliquot.get([group.ready() for group in groups], timeout=HANG_SECONDS)
        aliquot.get([task.remote() for task in on_each], timeout=10 * HANG_SECONDS)
        firsts, lasts = [], []
        for _ in range(restarts):
            aliquot.available_resources()  # This gives back the idle leases, so each task needs a new grant.
            kill_head(cluster)
            calls, started = [task.remote() for task in on_each], time.monotonic()
            cluster.add_node(**HEAD)
            began = aliquot.get(calls, timeout=HANG_SECONDS)
            firsts.append(min(began) - started)
            lasts.append(max(began) - started)
            print(
                f"The first task ran after {firsts[-1]:.2f} s, and the last after {lasts[-1]:.2f} s.",
                flush=True,
            )
    first, last = statistics.median(firsts), statistics.median(lasts)
    print(f"{nodes} nodes, medians: {first:.2f} s and {last:.2f} s. The goal is {GOAL_SECONDS:g} s.")
    return last <= GOAL_SECONDS


@aliquot.remote(num_gpus=0.4, num_cpus=0)
class Generator:
    def __init__(self, rank: int) -> None:
        self.rng = np.random.default_rng(rank)

    def roll_out(self, weights: Any) -> Any:
        prompts = self.rng.integers(-3, 4, (64, SIZE))
        return prompts, prompts @ weights % 11


@aliquot.remote(num_gpus=0.6, num_cpus=0)
class Trainer:
    def __init__(self) -> None:
        self.weights = np.zeros((SIZE, SIZE), np.int64)

    def gradient(self, episodes: Any, rewards: Any) -> Any:
        prompts, answers = episodes
        return prompts.T @ (answers * rewards[:, None] + 1)

    def apply(self, gradients: list[Any]) -> Any:
        self.weights = (self.weights + sum(aliquot.get(gradients))) % 1009
        return self.weights

    def whereabouts(self) -> tuple[int, list[Any]]:
        return os.getpid(), aliquot.get_gpu_ids()


@aliquot.remote(max_retries=0)
def reward(episodes: Any) -> Any:
    return episodes[1].sum(axis=1) % 7


def train(steps: int, kills: int, seed: int) -> str:
    """Return a digest of the weights. Nothing may be retried or restarted, so any loss is an error."""
    rng = random.Random(seed)
    with Cluster(initialize_head=True, connect=True, head_node_args=HEAD) as cluster:

        def restart_head() -> None:
            time.sleep(rng.uniform(0, 0.02))  # Somewhere inside the step.
            kill_head(cluster)
            time.sleep(rng.uniform(0, 0.5))
            cluster.add_node(**HEAD)

        for _ in range(3):
            cluster.add_node(num_cpus=1, num_gpus=1)
        group = placement_group([{"GPU": 1}] * 3, "STRICT_SPREAD")
        places = [{"scheduling_strategy": PlacementGroupSchedulingStrategy(group, rank)} for rank in range(3)]
        generators = [Generator.options(**place).remote(rank) for rank, place in enumerate(places)]
        trainers = [Trainer.options(**place).remote() for place in places]
        before = aliquot.get([each.whereabouts.remote() for each in trainers], timeout=HANG_SECONDS)
        weights, doomed = trainers[0].apply.remote([]), set(rng.sample(range(steps), kills))
        killer = None
        for step in range(steps):
            if step in doomed:
                if killer is not None:
                    killer.join()
                killer = threading.Thread(target=restart_head)
                killer.start()
            episodes = [each.roll_out.remote(weights) for each in generators]
            gradients = [
                trainer.gradient.remote(batch, reward.remote(batch))
                for trainer, batch in zip(trainers, episodes, strict=True)
            ]
            copies = [trainer.apply.remote(gradients) for trainer in trainers]
            digests = {hashlib.sha256(each).hexdigest() for each in aliquot.get(copies, timeout=HANG_SECONDS)}
            assert len(digests) == 1, f"The trainers disagree at step {step}."
            weights = copies[step % 3]
        if killer is not None:
            killer.join()
        after = aliquot.get([each.whereabouts.remote() for each in trainers], timeout=HANG_SECONDS)
        assert after == before, "A trainer has moved."
        return digests.pop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("grants", "training"))
    parser.add_argument("--nodes", type=int, default=100, help="for grants")
    parser.add_argument("--steps", type=int, default=100, help="for training")
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.what == "grants":
        sys.exit(not grants(options.nodes, options.kills))
    calm, disturbed = (train(options.steps, kills, options.seed) for kills in (0, options.kills))
    print(f"With no kill:  {calm}\nWith {options.kills} kills:  {disturbed}")
    sys.exit(calm != disturbed)


if __name__ == "__main__":
    main()
