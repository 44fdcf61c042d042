"""Proofs that no plan can cost less, written apart from the planner.

The planner's linear program suggests prices for the requests, but a proof holds whatever the prices are.
"""

import math
from collections import defaultdict

import highspy

from aliquot._core import WHOLE
from aliquot.autoscaler._packing.master import Master

SLACK = 1e-6
MOST_SEPARATE_NODES = 40


class Prover:
    """A mix is a count of nodes for each of `kinds`."""

    def __init__(self, requests, kinds, problem):
        self.requests, self.kinds = requests, kinds
        self.master = Master(problem, ())
        self.appraisals = []

    def bound(self):
        """No node holds more than its worth, so no plan beats the kind with the most worth for its cost."""
        demand, worths = self.appraise([sum(self.requests.values())] * len(self.kinds))
        by_prices = demand / max(worth / kind.cost for worth, kind in zip(worths, self.kinds, strict=True))
        pools = [(kind, sum(self.requests.values())) for kind in self.kinds]
        return max(by_prices, pooled_bound(self.requests, pools))

    def nothing_is_cheaper(self, cost):
        cheapest = min(kind.cost for kind in self.kinds)
        # If a mix fails, so does any part of it. Only those that cannot afford another node need a proof.
        full = (mix for mix, change in mixes_within(self.kinds, cost * (1 - SLACK)) if change < cheapest)
        return all(map(self.cannot_hold, full))

    def cannot_hold(self, mix):
        def falls_short(demand, worths):
            return sum(worth * count for worth, count in zip(worths, mix, strict=True)) < demand * (1 - SLACK)

        if any(falls_short(*appraisal) for appraisal in self.appraisals) or falls_short(*self.appraise(mix)):
            return True
        pools = list(zip(self.kinds, mix, strict=True))
        if pooled_bound(self.requests, pools) == math.inf:
            return True
        # With each node as a pool of its own, the relaxation is exact.
        separate = [(kind, 1) for kind, count in pools for _ in range(count)]
        return sum(mix) <= MOST_SEPARATE_NODES and pooled_bound(self.requests, separate, 120) == math.inf

    def appraise(self, mix):
        """Price the requests. Return their total, and the most that a node of each kind can hold of it."""
        counts = list(self.requests.values())
        self.master.bound([0] * (len(mix) + len(counts)), [*mix, *counts])
        self.master.optimise(rounds=300, steps=(50, 1000))
        prices = dict(zip(self.requests, (max(price, 0.0) for price in self.master.prices), strict=True))
        demand = sum(prices[request] * count for request, count in self.requests.items())
        self.appraisals.append((demand, [worth_of(kind, self.requests, prices) for kind in self.kinds]))
        return self.appraisals[-1]


def mixes_within(kinds, budget):
    """Each mix that the budget buys, and the change."""
    if not kinds:
        yield (), budget
        return
    for count in range(int(budget / kinds[0].cost) + 1):
        for others, change in mixes_within(kinds[1:], budget - count * kinds[0].cost):
            yield (count, *others), change


def worth_of(kind, requests, prices):
    highs = solver(seconds=5, gap=SLACK)
    for request, count in add_pool(highs, requests, kind, highs.addIntegral(ub=1)).items():
        highs.changeColCost(count.index, -prices[request])
    highs.run()
    return -highs.getInfo().mip_dual_bound


def pooled_bound(requests, pools, seconds=5):
    """The least cost if each pool's nodes share their room, though not their devices."""
    highs = solver(seconds, gap=1e-4)
    placed = defaultdict(list)
    for kind, most_nodes in pools:
        nodes = highs.addIntegral(ub=most_nodes, obj=kind.cost)
        for request, count in add_pool(highs, requests, kind, nodes).items():
            placed[request].append(count)
    for request, count in requests.items():
        highs.addConstr(highs.qsum(placed[request]) >= count)
    highs.run()
    infeasible = highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible
    return math.inf if infeasible else highs.getInfo().mip_dual_bound


def solver(seconds, gap):
    """Only its dual bound is read, which holds whether or not the search ends."""
    highs = highspy.Highs()
    highs.silent()
    highs.setOptionValue("time_limit", float(seconds))
    highs.setOptionValue("mip_rel_gap", gap)
    return highs


def add_pool(highs, requests, kind, nodes):
    """Return the variables that count each request on these nodes."""
    held = {}
    for request, count in requests.items():
        if most := min(count, most_on_a_node(dict(request.amounts), kind.resources)):
            held[request] = highs.addIntegral(ub=count)
            highs.addConstr(held[request] <= most * nodes)
    for name in kind.resources.keys() - {"GPU"}:
        used = (dict(request.amounts).get(name, 0) / kind.resources[name] * n for request, n in held.items())
        highs.addConstr(highs.qsum(used) <= nodes)
    highs.addConstr(devices_used(highs, held) <= kind.whole("GPU") * nodes)
    return held


def most_on_a_node(need, have):
    gpus = (
        have["GPU"] // need["GPU"] if need["GPU"] >= WHOLE else have["GPU"] // WHOLE * (WHOLE // need["GPU"])
    )
    return min(gpus, *(have[name] // units for name, units in need.items()))


def devices_used(highs, held):
    """A device is a path through the amounts that it has left, with one step per share."""
    by_share = defaultdict(list)
    for request, count in held.items():
        by_share[dict(request.amounts)["GPU"]].append(count)
    whole = [share // WHOLE * highs.qsum(counts) for share, counts in by_share.items() if share >= WHOLE]
    into, out_of, reached = defaultdict(list), defaultdict(list), {WHOLE}
    for share in sorted((share for share in by_share if share < WHOLE), reverse=True):
        starts = {left for free in reached for left in range(free, share - 1, -share)}
        steps = {left: highs.addIntegral() for left in starts}
        for left, step in steps.items():
            out_of[left].append(step)
            into[left - share].append(step)
        reached |= {left - share for left in starts}
        highs.addConstr(highs.qsum(by_share[share]) <= highs.qsum(steps.values()))
    for left in out_of.keys() - {WHOLE}:
        highs.addConstr(highs.qsum(out_of[left]) <= highs.qsum(into[left]))
    return highs.qsum(whole + out_of[WHOLE])
