"""The cost of the autoscaler's plan, beside Ray's planner and a proven lower bound.

    .ci/loopback python benchmarks/planner.py TRACE_FOLDER [--ray-python PYTHON]

Demand is drawn from the GPU requests in the folder's openb_pod_list_default.csv; docs/autoscaler.md says
where to get it. Each of our plans is checked, device by device, to hold its requests. The exit status is 1
if a goal is missed.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import mean

from planner_bound import SLACK, Prover

from aliquot._core import WHOLE
from aliquot.autoscaler import sdk
from aliquot.autoscaler._config import node_types_from
from aliquot.autoscaler._encoding import _Encoder, _Piece
from aliquot.autoscaler._packing import best_packing
from aliquot.autoscaler._packing.greedy import best_fit_decreasing
from aliquot.autoscaler._planner import offers_for
from aliquot.autoscaler._state import Request, tally, units_of

GIB = 2**30
OPTIMAL_UP_TO = 50  # Requests.


def node(cpus, gpus, cost, gib=0):
    return {"resources": {"CPU": cpus, "GPU": gpus, "memory": gib * GIB}, "cost": cost}


CATALOGUES = {
    "flat": {f"g{gpus}": node(16 * gpus, gpus, gpus) for gpus in (1, 4, 8)},
    "discount": {f"g{gpus}": node(16 * gpus, gpus, cost) for gpus, cost in ((1, 1.2), (4, 4.4), (8, 8))},
    # The commonest machines of the traced cluster, with 32 CPUs priced as one GPU. Memory counts too.
    "traced": {
        f"c{cpus}g{gpus}": node(cpus, gpus, gpus + cpus / 32, gib)
        for cpus, gpus, gib in (
            (96, 8, 384),
            (104, 2, 512),
            (16, 2, 120),
            (128, 8, 768),
            (32, 4, 128),
            (8, 1, 32),
        )
    },
}


@dataclass
class Result:
    cost: float
    seconds: float
    greedy: float
    bound: float
    ray: float | None = None
    ray_seconds: float = 0.0
    ray_too_small: bool = False
    ray_may_win: bool = False

    @property
    def is_optimal(self):
        return self.cost <= self.bound * (1 + SLACK)


def read_requests(folder):
    with open(folder / "openb_pod_list_default.csv", newline="") as file:
        return [
            {
                "CPU": int(row["cpu_milli"]) / 1000,
                "GPU": int(row["num_gpu"]) * int(row["gpu_milli"]) / 1000,
                "memory": int(row["memory_mib"]) * 2**20,
            }
            for row in csv.DictReader(file)
            if int(row["num_gpu"])
        ]


def draw(requests, size, seed, node_types):
    names = [name for name, amount in next(iter(node_types.values()))["resources"].items() if amount]
    return [
        {name: request[name] for name in names} for request in random.Random(seed).choices(requests, k=size)
    ]


def cost_of(counts, node_types):
    return sum(node_types[name]["cost"] * count for name, count in counts.items())


def problem_of(offers, requests):
    """The problem that the planner solves for an empty cluster. Its items are the requests, in order."""
    pieces = Counter({_Piece((request,)): count for request, count in requests.items()})
    return _Encoder(pieces, ()).problem((), offers)


def measure(bundles, node_types, ray_plan):
    started = time.process_time()
    counts = sdk.plan(bundles, node_types)
    seconds = time.process_time() - started

    requests = dict(tally(Counter(Request.of(units_of(bundle, "bundle")) for bundle in bundles)))
    offers = offers_for(node_types_from(node_types), {})
    kinds, problem = [offer.node_type for offer in offers], problem_of(offers, requests)
    check_fit(best_packing(problem), requests, kinds, counts)
    cost = cost_of(counts, node_types)
    prover = Prover(requests, kinds, problem)
    bound = prover.bound()
    assert bound <= cost * (1 + SLACK), f"A plan that fits costs {cost}, so the bound of {bound} is wrong."
    if len(bundles) <= OPTIMAL_UP_TO and bound < cost * (1 - SLACK / 2) and prover.nothing_is_cheaper(cost):
        bound = cost
    result = Result(cost, seconds, problem.score(best_fit_decreasing(problem))[1], bound)
    if ray_plan:
        theirs, result.ray_seconds = ray_plan
        result.ray = cost_of(theirs, node_types)
        if result.ray < result.cost * (1 - SLACK):
            mix = [theirs.get(kind.name, 0) for kind in kinds]
            result.ray_too_small = result.ray < bound * (1 - SLACK) or prover.cannot_hold(mix)
            result.ray_may_win = not result.ray_too_small
    return result


def check_fit(packing, requests, node_types, counts):
    kinds, missing, used = list(requests), Counter(requests), Counter()
    for load, copies in packing.items():
        have = node_types[load.bin].resources
        held = [kinds[index] for index, count in load.contents for _ in range(count)]
        needs = [dict(request.amounts) for request in held]
        assert all(sum(need.get(name, 0) for need in needs) <= units for name, units in have.items()), held
        shares = sorted(min(need["GPU"], WHOLE) for need in needs for _ in range(0, need["GPU"], WHOLE))
        assert devices_hold(tuple(shares), (WHOLE,) * (have["GPU"] // WHOLE)), held
        missing -= Counter(held * copies)
        used[node_types[load.bin].name] += copies
    assert not missing and used == counts, (missing, used, counts)


@cache
def devices_hold(shares, free):
    """Try the largest share on every device."""
    return not shares or any(
        devices_hold(shares[:-1], tuple(sorted((*free[:at], left - shares[-1], *free[at + 1 :]))))
        for at, left in enumerate(free)
        if left >= shares[-1]
    )


def ray_plans(python, cases):
    script = Path(__file__).with_name("planner_ray.py")
    done = subprocess.run(
        [python, script], input=json.dumps(cases), stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def row(catalogue, size, results):
    def above_bound(costs):
        return f"{mean(cost / r.bound - 1 for cost, r in zip(costs, results, strict=True)) + 1e-9:+.2%}"

    optimal = sum(r.is_optimal for r in results)
    cells = [catalogue, size, above_bound(r.cost for r in results), f"{optimal}/{len(results)}"]
    cells += [f"{mean(r.seconds for r in results):.2f} / {max(r.seconds for r in results):.2f}"]
    cells += [above_bound(r.greedy for r in results)]
    if results[0].ray is not None:
        cells += [above_bound(r.ray for r in results), sum(r.ray_too_small for r in results)]
        cells += [sum(r.ray_may_win for r in results), f"{mean(r.ray_seconds for r in results):.2f}"]
    return cells


def missed_goals(size, results):
    met = {
        "never dearer than a plan of Ray's that fits": not any(r.ray_may_win for r in results),
        "proven optimal": size > OPTIMAL_UP_TO or all(r.is_optimal for r in results),
        "within 1% on average": mean(r.cost / r.bound for r in results) <= 1.01,
        "under 1 s": size != 10_000 or max(r.seconds for r in results) < 1,
    }
    return [goal for goal, holds in met.items() if not holds]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--ray-python", help="an interpreter that has Ray")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 25, 50, 100, 1000, 10_000])
    parser.add_argument("--catalogues", nargs="+", choices=CATALOGUES, default=list(CATALOGUES))
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()

    requests = read_requests(options.trace)
    header = "| types | requests | above bound | proven optimal | CPU s, mean / max | no HiGHS |"
    if options.ray_python:
        header += " Ray | Ray cheaper, cannot fit | Ray cheaper, may fit | Ray CPU s |"
    print(header, "|---" * (header.count("|") - 1) + "|", sep="\n")
    if not options.ray_python:
        print("Without --ray-python, no plan is compared with Ray's.", file=sys.stderr)
    missed = []
    for catalogue in options.catalogues:
        node_types = CATALOGUES[catalogue]
        for size in options.sizes:
            demands = [draw(requests, size, seed, node_types) for seed in range(options.seeds)]
            plans = [None] * len(demands)
            if options.ray_python:
                plans = ray_plans(options.ray_python, {"node_types": node_types, "demands": demands})
            results = [
                measure(bundles, node_types, plan) for bundles, plan in zip(demands, plans, strict=True)
            ]
            print("|", " | ".join(map(str, row(catalogue, size, results))), "|", flush=True)
            missed += [f"{catalogue}, {size} requests: not {goal}" for goal in missed_goals(size, results)]
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
