"""Short ways to write the planner's inputs, in the user's units."""

from collections import Counter
from dataclasses import replace

from aliquot._core import WHOLE
from aliquot.autoscaler._planner import make_plan, offers_for
from aliquot.autoscaler._state import TYPE_LABEL, Demand, Group, Node, NodeType, Request, tally, units_of


def request(selector=None, **resources):
    return Request.of(units_of(resources, "request"), selector)


def group(strategy, *bundles):
    return Group(strategy, tuple(sorted(bundles)))


def node_type(name, cost=1.0, least=0, most=None, labels=None, **resources):
    return NodeType(name, units_of(resources, name), cost, least, most, labels or {})


def node(labels=None, devices=None, free=None, **resources):
    """`devices` lists what each GPU has free, and `free` what is left of the other resources."""
    empty = Node.empty("node", labels or {}, units_of(resources, "node"))
    device_free = empty.device_free if devices is None else tuple(round(left * WHOLE) for left in devices)
    left = empty.free if free is None else units_of(free, "free")
    return replace(empty, free=left, device_free=device_free, idle=devices is None and free is None)


def demand(waiting=(), groups=(), floor=(), on_top=()):
    return Demand(
        tally(Counter(waiting)), tuple(sorted(groups)), tally(Counter(floor)), tally(Counter(on_top))
    )


def plan(node_types, nodes=(), **wanted):
    counts = Counter(each.labels.get(TYPE_LABEL) for each in nodes)
    return make_plan(nodes, demand(**wanted), offers_for(node_types, counts))
