"""What one scheduling event costs the controller, at 10 nodes and at 1,000. No process is started.

    python benchmarks/controller.py

No GPU can be had, and many requests wait for one. The events need only CPUs. Exits with 1 if the goal
is missed.
"""

import sys
import time
from pathlib import Path

from aliquot._wire import messages

sys.path.append(str(Path(__file__).parents[1]))
from tests.control.harness import Rig

SIZES = (10, 1000)
GOAL = 5  # The most that the largest cluster may cost, as a multiple of the smallest.
ROUNDS, EVENTS = 5, 200
GPUS = 8


def full_cluster(nodes: int, holders: str, waiters: str) -> Rig:
    rig = Rig(CPU=64, GPU=GPUS)
    for number in range(1, nodes):
        rig.add_node(f"node-{number}", CPU=64, GPU=GPUS)
    if holders == "nobody":  # But long tasks have all the CPUs beside them.
        rig.submit(nodes, CPU=64)
        rig.add_node("without-gpus", CPU=64)
    elif holders == "tasks":
        rig.submit(GPUS * nodes, CPU=1, GPU=1)
    else:
        for _ in range(GPUS * nodes):
            rig.create_actor(CPU=1, GPU=1)
    if holders != "nobody":
        rig.submit(4 * nodes, CPU=2)
    if waiters == "100 sizes of task":
        for hundredths in range(100, 0, -1):
            rig.submit(CPU=1, GPU=hundredths / 100)
    elif waiters == "1,000 groups":
        for number in range(1000):
            rig.create_group(*[{"CPU": 1, "GPU": 1}] * (2 + number % 7))
    return rig


def time_leases(rig: Rig) -> None:
    lane = rig.submit(0, CPU=1)
    for _ in range(EVENTS):
        rig.want(lane, 1)
        _, leased = next(sent for sent in reversed(rig.sent) if type(sent[1]) is messages.Leased)
        if leased.lane != lane:
            sys.exit("A task that fits got no lease.")
        rig.tell(messages.ReturnLease(leased.lease))


def time_groups(rig: Rig) -> None:
    for _ in range(EVENTS):
        group = rig.create_group({"CPU": 1}, {"CPU": 1})
        if group.state.name != "CREATED":
            sys.exit("A group that fits was not reserved.")
        rig.remove_group(group)


def microseconds(rig: Rig) -> list[float]:
    """For a lease and for a group, the CPU time of one in the best round."""
    costs = []
    for events in (time_leases, time_groups):
        rounds = []
        for _ in range(ROUNDS):
            start = time.process_time()
            events(rig)
            rounds.append(time.process_time() - start)
        costs.append(min(rounds) / EVENTS * 1e6)
    return costs


def main() -> int:
    columns = [f"{event}, {nodes:,} nodes" for event in ("lease", "group") for nodes in SIZES]
    print("| GPUs held by | waiting |", " | ".join(columns), "|\n|---|---|" + "--:|" * len(columns))
    worst = 0.0
    for holders in ("actors", "tasks", "nobody"):
        for waiters in ("nothing", "100 sizes of task", "1,000 groups"):
            by_size = [microseconds(full_cluster(nodes, holders, waiters)) for nodes in SIZES]
            by_event = list(zip(*by_size, strict=True))
            cells = " | ".join(f"{cost:,.0f} µs" for costs in by_event for cost in costs)
            print(f"| {holders} | {waiters} | {cells} |", flush=True)
            worst = max(worst, *(costs[-1] / costs[0] for costs in by_event))
    print(f"\nThe worst ratio is {worst:.1f}; the goal is under {GOAL}.")
    return int(worst >= GOAL)


if __name__ == "__main__":
    sys.exit(main())
