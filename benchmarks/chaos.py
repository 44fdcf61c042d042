"""Run mixed work on real processes while killing them at random, and check that every promise holds.

The work forks, takes signals, runs finalizers and suspends drivers, and checks every array that it holds.
The run has ten rounds. Each ends with a pause, in which the ledger must be whole and the store empty, and
the memory and descriptors of the driver and the agent are read. The exit status is 1 if anything is wrong.

With --kill-head, the work runs on a node of a cluster, whose head is also killed and started again.
"""

import argparse
import contextlib
import ctypes
import gc
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from chaos_stories import arrays, calls, drivers
from chaos_stories.checks import HANG_SECONDS, expect, get

import aliquot
from aliquot._client import current
from aliquot._control.state.state import HISTORY
from aliquot._wire import queries
from aliquot.cluster_utils import Cluster
from aliquot.util import placement_group, remove_placement_group
from aliquot.util.scheduling_strategies import PlacementGroupSchedulingStrategy

ROUNDS = 10
# The driver's memory wanders by several MB, and idle workers come and go.
SPARE_MEGABYTES, SPARE_DESCRIPTORS = 2, 16
M_MMAP_THRESHOLD = -3  # From malloc.h.

Story = Callable[[random.Random, Path], int]
STORIES: dict[str, Story] = {
    story.__name__: story
    for story in (
        calls.chained_tasks,
        calls.gpu_tasks,
        calls.restarting_actor,
        calls.group_removed_under_its_work,
        arrays.kept_arrays,
        arrays.forked_reader,
        arrays.finalizers_during_a_stream,
        drivers.killed_driver,
        drivers.suspended_driver,
        drivers.signalled_driver,
        drivers.arrays_that_outlive_their_driver,
    )
}


@aliquot.remote(num_cpus=1)
class Bystander:
    pass


class Sample(NamedTuple):
    driver_megabytes: float
    agent_megabytes: float
    driver_descriptors: int
    agent_descriptors: int


@contextlib.contextmanager
def killing(agent: psutil.Process, rng: random.Random, counts: Counter[str]) -> Iterator[None]:
    """SIGKILL the agent's descendants at random: workers, their children, keepers and the fork server."""
    stop = threading.Event()

    def strike() -> None:
        while not stop.wait(rng.uniform(0.02, 0.3)):
            with contextlib.suppress(psutil.Error, IndexError):
                victim = rng.choice(agent.children(recursive=True))
                # A fork server that is killed on four boots in a row is an error by design.
                if victim.ppid() != agent.pid or victim.children():
                    victim.kill()
                    counts["kills"] += 1

    killer = threading.Thread(target=strike)
    killer.start()
    try:
        yield
    finally:
        stop.set()
        killer.join()


@contextlib.contextmanager
def restarting_head(cluster: Cluster | None, rng: random.Random, counts: Counter[str]) -> Iterator[None]:
    stop = threading.Event()

    def strike() -> None:
        while cluster and cluster.head_node and not stop.wait(rng.uniform(0, 4)):
            cluster.remove_node(cluster.head_node, allow_graceful=False)
            time.sleep(rng.uniform(0, 1))
            cluster.add_node(num_cpus=0)
            counts["heads"] += 1

    with ThreadPoolExecutor(1) as pool:
        killer = pool.submit(strike)
        try:
            yield
        finally:
            stop.set()
            killer.result()


def repeat(story: Story, seed: float, folder: Path, until: float) -> int:
    rng, checked = random.Random(seed), 0
    while time.monotonic() < until:
        checked += story(rng, folder)
    return checked


def sample_at_rest(agent: psutil.Process, folder: Path, cluster: Cluster | None) -> Sample:
    deadline = time.monotonic() + HANG_SECONDS
    while aliquot.available_resources() != aliquot.cluster_resources():
        if time.monotonic() > deadline:
            raise AssertionError(f"The ledger is not whole: {aliquot.available_resources()} is free.")
        time.sleep(0.05)
    expect(len(get(calls.on_gpu.options(num_cpus=4, num_gpus=4).remote(folder, 4))), 4)
    gc.collect()
    if cluster:  # What a killed worker held for a reply to another node lasts until its caller ends.
        aliquot.shutdown()
        cluster.connect()
    time.sleep(5)  # Surplus workers and spare processes end.
    processes = psutil.Process(), agent
    private = [(info.rss - info.shared) / 1e6 for info in (process.memory_info() for process in processes)]
    return Sample(*private, *(process.num_fds() for process in processes))  # type: ignore[arg-type]


def leftovers() -> list[str]:
    ask = current.client().ask
    stores = [ask(queries.Inquire(node["NodeID"], queries.NodeLoad()))["store"] for node in aliquot.nodes()]
    return [f"The store is not empty: {store}" for store in stores if store["used"] or store["objects"]]


def fill_histories() -> None:
    """Those of dead actors and removed groups would take minutes to fill, and look like a leak meanwhile."""
    for _ in range(HISTORY):
        group = placement_group([{"CPU": 1}, {"GPU": 0.5}])
        place = PlacementGroupSchedulingStrategy(group, 0)
        get(Bystander.options(scheduling_strategy=place).remote().__ray_ready__.remote())
        remove_placement_group(group)


def growth(samples: list[Sample]) -> list[str]:
    """Compare rounds 2 to 4 with the last three, by their least: a leak raises that, and a spike does not."""
    spare = (SPARE_MEGABYTES, SPARE_MEGABYTES, SPARE_DESCRIPTORS, SPARE_DESCRIPTORS)
    return [
        f"{name} grew from {min(values[1:4]):.1f} to {min(values[-3:]):.1f}"
        for name, values, slack in zip(Sample._fields, zip(*samples, strict=True), spare, strict=True)
        if min(values[-3:]) > min(values[1:4]) + slack
    ]


def run(
    stories: list[Story],
    minutes: float,
    rounds: int,
    rng: random.Random,
    folder: Path,
    cluster: Cluster | None,
) -> list[str]:
    (agent,) = (
        [psutil.Process(node.pid) for node in cluster.worker_nodes]
        if cluster
        else psutil.Process().children()
    )
    counts: Counter[str] = Counter()
    samples = []
    left: list[str] = []
    if rounds == ROUNDS:
        fill_histories()
    print("round  results  kills  heads  driver MB  agent MB  driver fds  agent fds")
    for number in range(1, rounds + 1):
        until = time.monotonic() + minutes * 60 / rounds
        with (
            killing(agent, rng, counts),
            restarting_head(cluster, rng, counts),
            ThreadPoolExecutor(len(stories)) as pool,
        ):
            running = [pool.submit(repeat, story, rng.random(), folder, until) for story in stories]
            counts["results"] += sum(story.result() for story in running)
        samples.append(sample_at_rest(agent, folder, cluster))
        left = leftovers() or left
        row = number, counts["results"], counts["kills"], counts["heads"], *samples[-1]
        print("{:5} {:8} {:6} {:6} {:10.1f} {:9.1f} {:11} {:10}".format(*row), flush=True)
    overfull = [path.name.split("-")[1:] for path in folder.glob("over-*")]
    faults = [f"GPU {device} reached {int(held) / 10_000}" for device, held in overfull] + left
    return faults + growth(samples) if rounds == ROUNDS else faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="of work and kills, without the pauses")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="one round, which does not look for leaks")
    parser.add_argument("--kill-head", action="store_true", help="on a cluster, whose head is killed too")
    parser.add_argument("--stories", nargs="+", choices=STORIES, default=list(STORIES), metavar="STORY")
    options = parser.parse_args()
    # Otherwise each thread's malloc keeps the room of the stories' largest arrays, which looks like a leak.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 << 10)
    stories, rounds = [STORIES[name] for name in options.stories], 1 if options.quick else ROUNDS
    offer: dict[str, Any] = {"num_cpus": 4, "num_gpus": 4, "object_store_memory": 300_000_000}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0}) if options.kill_head else None
    if cluster:
        cluster.add_node(**offer)
        cluster.connect()
    else:
        aliquot.init(address="local", **offer)
    with tempfile.TemporaryDirectory() as folder:
        try:
            faults = run(stories, options.minutes, rounds, random.Random(options.seed), Path(folder), cluster)
        finally:
            aliquot.shutdown()
    flat = "" if options.quick else ", memory and descriptors flat"
    print("\n".join(faults) or f"No wrong result, no device over 1, the ledger and the store whole{flat}.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
