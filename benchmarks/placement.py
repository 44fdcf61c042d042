"""How much of a production cluster's GPUs each placement policy allocates.

    python benchmarks/placement.py TRACE_FOLDER

The folder holds the CSV files of Alibaba's 2023 GPU trace; docs/benchmarks-ledger.md says where to get them.
Exits with 1 if the default policy misses a goal.
"""

import argparse
import csv
import random
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

from aliquot._core import WHOLE, Ledger

Amounts = dict[str, int]

MILLI = WHOLE // 1000
MIB = 2**20 * WHOLE
OVERLOAD = 1.3
GOAL_MICROSECONDS = 200
DEFAULT_POLICY = "least_stranding"
NODE_FILE = "openb_node_list_gpu_node.csv"
# Percent of GPUs allocated, from Weng et al., "Beware of Fragmentation" (USENIX ATC 2023).
PUBLISHED = {
    "default": {"best_fit": 93.1, "FGD": 95.4},
    "gpushare100": {"best_fit": 85.0, "FGD": 86.9},
    "multigpu50": {"best_fit": 95.7, "FGD": 97.2},
    "cpu250": {"best_fit": 91.5, "FGD": 93.4},
}


class Outcome(NamedTuple):
    percent_allocated: float
    microseconds: list[float]  # For each request that was placed.


def read_rows(path: Path) -> list[dict[str, str]]:
    if not path.is_file():
        sys.exit(f"{path} is missing. Pass the folder that holds the trace's CSV files.")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def amounts_of(row: dict[str, str], gpu: int) -> Amounts:
    return {"CPU": int(row["cpu_milli"]) * MILLI, "memory": int(row["memory_mib"]) * MIB, "GPU": gpu}


def read_nodes(folder: Path) -> list[Amounts]:
    return [amounts_of(row, int(row["gpu"]) * WHOLE) for row in read_rows(folder / NODE_FILE)]


def read_requests(folder: Path, name: str) -> list[Amounts]:
    rows = read_rows(folder / f"openb_pod_list_{name}.csv")
    return [amounts_of(row, int(row["num_gpu"]) * int(row["gpu_milli"]) * MILLI) for row in rows]


def gpu_sum(items: list[Amounts]) -> int:
    return sum(item["GPU"] for item in items)


def draw_workload(requests: list[Amounts], gpu: float, seed: int) -> list[Amounts]:
    """Shuffle, then drop requests or add random repeats until they ask for `gpu` in all."""
    rng = random.Random(seed)
    workload = rng.sample(requests, len(requests))
    asked = gpu_sum(workload)
    while asked > gpu:
        asked -= workload.pop()["GPU"]
    while asked + (repeat := rng.choice(requests))["GPU"] <= gpu:
        workload.append(repeat)
        asked += repeat["GPU"]
    return workload


def fill(nodes: list[Amounts], workload: list[Amounts], policy: str) -> Outcome:
    """Offer each request once to a fresh ledger. None leaves, and one that does not fit is skipped."""
    ledger = Ledger(policy)
    numbers = [ledger.add_node(node) for node in nodes]
    microseconds = []
    for request in workload:
        shape = ledger.shape(request)
        start = time.perf_counter()
        if ledger.grant(shape):
            microseconds.append((time.perf_counter() - start) * 1e6)
    free = gpu_sum([ledger.free(0, number) for number in numbers])
    return Outcome(100 * (1 - free / gpu_sum(nodes)), microseconds)


def report(name: str, policy: str, outcomes: list[Outcome]) -> bool:
    """Print a row, and return whether it meets the goals, which only the default policy has."""
    percents = [outcome.percent_allocated for outcome in outcomes]
    times = sorted(taken for outcome in outcomes for taken in outcome.microseconds)
    rival = "FGD" if policy == DEFAULT_POLICY else policy
    mean, published = statistics.fmean(percents), PUBLISHED[name][rival]
    print(
        f"| {name} | {policy} | {mean:.2f} | {min(percents):.2f} to {max(percents):.2f} "
        f"| {published} ({rival}) | {statistics.fmean(times):.1f} | {times[len(times) * 99 // 100]:.1f} |",
        flush=True,
    )
    return policy != DEFAULT_POLICY or (mean >= published and statistics.fmean(times) < GOAL_MICROSECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description="How much of a cluster's GPUs each policy allocates.")
    parser.add_argument("folder", type=Path, help="holds the trace's CSV files")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--scale", type=int, default=1, help="repeat the cluster's nodes this many times")
    args = parser.parse_args()
    if min(args.seeds, args.scale) < 1:
        parser.error("--seeds and --scale must be at least 1")

    nodes = read_nodes(args.folder) * args.scale
    print(f"{len(nodes):,} nodes, {gpu_sum(nodes) // WHOLE:,} GPUs, {args.seeds} seeds\n")
    print("| requests | policy | GPUs allocated, % | range | published | mean µs | 99th percentile |")
    print("|---|---|---|---|---|---|---|")
    met = []
    for name in PUBLISHED:
        requests = read_requests(args.folder, name)
        workloads = [draw_workload(requests, OVERLOAD * gpu_sum(nodes), seed) for seed in range(args.seeds)]
        for policy in ("best_fit", DEFAULT_POLICY):
            met.append(report(name, policy, [fill(nodes, workload, policy) for workload in workloads]))
    sys.exit(0 if all(met) else "The default policy missed a goal.")


if __name__ == "__main__":
    main()
