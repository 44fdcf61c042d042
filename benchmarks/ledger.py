"""What the ledger's operations cost when called from Python, beside the tests' pure-Python model.

    python benchmarks/ledger.py

Exits with 1 if a goal is missed.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from aliquot._core import WHOLE, Ledger

sys.path.append(str(Path(__file__).parents[1]))
from tests.core import model

Amounts = dict[str, int]

ROUNDS = 7
NODES = 10_000
GIB = 2**30 * WHOLE
NODE = {"CPU": 96 * WHOLE, "GPU": 8 * WHOLE, "memory": 384 * GIB}
TASK = {"CPU": WHOLE, "GPU": WHOLE // 2}
BUNDLE = {"CPU": 4 * WHOLE, "GPU": WHOLE}
REQUESTS = [
    {"CPU": cpu * WHOLE, "GPU": gpu * WHOLE // 100, "memory": 4 * cpu * GIB}
    for cpu in (2, 4, 8, 12, 24)
    for gpu in (10, 25, 33, 50, 60, 80, 100, 100, 100, 200, 400)
]


class Row(NamedTuple):
    name: str
    native: Callable[[], float]  # Seconds for one operation.
    python: Callable[[], float] | None = None
    goal: float | None = None


def median_seconds(batch: Callable[[], object], operations: int = 1) -> float:
    """In CPU time: nothing here waits, and a busy machine then disturbs the figure less."""
    times = []
    for _ in range(ROUNDS):
        start = time.thread_time()
        batch()
        times.append((time.thread_time() - start) / operations)
    return statistics.median(times)


def cluster(nodes: int, policy: str = "least_stranding") -> Ledger:
    ledger = Ledger(policy)
    for node in range(nodes):
        ledger.add_node({**NODE, f"node:{node}": WHOLE})
    return ledger


def model_cluster(nodes: int) -> list[model.Account]:
    return [model.new_node(node, NODE) for node in range(nodes)]


def grant_and_release(ledger: Ledger, group: int = 0, count: int = 20_000) -> float:
    shape = ledger.shape(TASK)

    def batch() -> None:
        for _ in range(count):
            ledger.release(ledger.grant(shape, group))  # Raises if nothing was granted.

    return median_seconds(batch, count)


def on_one_node() -> float:
    return grant_and_release(cluster(1))


def model_grant_and_release(count: int = 2_000) -> float:
    nodes, request = model_cluster(1), model.Request(TASK)

    def batch() -> None:
        for _ in range(count):
            nodes[0].charges(request)[0].apply().undo()

    return median_seconds(batch, count)


def busy_cluster(policy: str, rng: random.Random) -> tuple[Ledger, list[int]]:
    """Filled until a request is refused, then relieved of a random tenth of its work."""
    ledger = cluster(NODES, policy)
    shapes = [ledger.shape(request) for request in REQUESTS]
    grants = []
    while grant := ledger.grant(rng.choice(shapes)):
        grants.append(grant)
    rng.shuffle(grants)
    for _ in range(len(grants) // 10):
        ledger.release(grants.pop())
    return ledger, grants


def placement(policy: str, count: int = 2_000) -> float:
    """Each placement follows the release of a random grant, which is timed with it."""
    rng = random.Random(0)
    ledger, grants = busy_cluster(policy, rng)
    shapes = [ledger.shape(request) for request in rng.choices(REQUESTS, k=count * ROUNDS)]

    def batch() -> None:
        for _ in range(count):
            ledger.release(grants.pop())
            ledger.grant_node(ledger.grant(shapes.pop()))  # Raises if nothing was granted.

    return median_seconds(batch, count)


def model_placement() -> float:
    rng = random.Random(0)
    ledger, _ = busy_cluster("best_fit", rng)
    nodes = model_cluster(NODES)
    for node in nodes:
        node.free.subtract({name: NODE[name] - ledger.free(0, node.node)[name] for name in NODE})
        node.free_shares = {device: free for device, _, free in ledger.devices(0, node.node)}
    return median_seconds(lambda: model.best_fit(nodes, model.Request(rng.choice(REQUESTS))).apply())


def reservation(nodes: int, strategy: str) -> float:
    """Giving the group back is timed with it."""
    ledger = cluster(nodes)
    shapes = [ledger.shape(BUNDLE)] * 1024
    return median_seconds(lambda: ledger.unreserve(ledger.reserve(shapes, strategy)))


def model_reservation() -> float:
    nodes, requests = model_cluster(128), [model.Request(BUNDLE)] * 1024
    sys.setrecursionlimit(5_000)
    return median_seconds(lambda: len(model.place(nodes, requests, "PACK")))


def refusal(counts: dict[float, int]) -> float:
    """A group of GPU shares whose sum fits 64 nodes, but which no placement does."""
    ledger = cluster(64)
    shapes = [ledger.shape({"GPU": round(share * WHOLE)}) for share, n in counts.items() for _ in range(n)]
    assert not ledger.reserve(shapes, "PACK")
    return median_seconds(lambda: ledger.reserve(shapes, "PACK"))


def wildcard(bundles: int) -> float:
    """Every bundle but the last is full."""
    ledger = cluster(bundles // 8)
    shape = ledger.shape(BUNDLE)
    group = ledger.reserve([shape] * bundles, "PACK")
    for index in range(bundles - 1):
        assert ledger.grant(shape, group, index)
    return grant_and_release(ledger, group, 5_000)


ROWS = [
    Row("grant and release, one 8-GPU node", on_one_node, model_grant_and_release, 300e-9),
    Row("best fit, 10,000 busy nodes", partial(placement, "best_fit"), model_placement, 20e-6),
    Row("least stranding, 10,000 busy nodes", partial(placement, "least_stranding"), goal=200e-6),
    Row("1,024 bundles, PACK, 128 nodes", partial(reservation, 128, "PACK"), model_reservation, 5e-3),
    Row("1,024 bundles, PACK, 10,000 nodes", partial(reservation, NODES, "PACK"), goal=5e-3),
    Row("1,024 bundles, SPREAD, 128 nodes", partial(reservation, 128, "SPREAD"), goal=5e-3),
    Row("1,024 bundles, SPREAD, 10,000 nodes", partial(reservation, NODES, "SPREAD"), goal=5e-3),
    Row("513 bundles refused by counting", partial(refusal, {0.6: 300, 0.7: 213})),
    Row("626 bundles refused at the search's bound", partial(refusal, {0.65: 400, 0.37: 113, 0.36: 113})),
    Row("wildcard grant and release, 1,024 bundles", partial(wildcard, 1_024)),
    Row("wildcard grant and release, 10,000 bundles", partial(wildcard, 10_000)),
]


def readable(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = (1e9, "ns") if seconds < 1e-6 else (1e6, "µs") if seconds < 1e-3 else (1e3, "ms")
    return f"{seconds * scale:.3g} {unit}"


def main() -> None:
    print("| operation | ledger | goal | Python model |\n|---|---|---|---|")
    missed = []
    for row in ROWS:
        native, python = row.native(), row.python() if row.python else None
        print(f"| {row.name} | {readable(native)} | {readable(row.goal)} | {readable(python)} |", flush=True)
        if row.goal and native >= row.goal:
            missed.append(row.name)
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
