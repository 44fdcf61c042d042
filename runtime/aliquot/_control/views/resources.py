"""Resources and demand, computed from the one ledger whenever they are asked for."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from aliquot._control.state import queues, usage
from aliquot._control.state.records import Group, Job, Lane, Node, Pool, Worker
from aliquot._control.state.state import State
from aliquot._core import CLUSTER, WHOLE
from aliquot._wire.specs import Needs

BUNDLE_TOKENS = 1000 * WHOLE  # Ray lists this much of a resource named "bundle" for every bundle.


def by_node(state: State, job: Job, free: bool) -> dict[str, dict[str, int]]:
    """What the job can see of each node, with Ray's names for the part that is in groups."""
    seen: dict[str, Counter[str]] = {}
    for node, _, amounts in members(state, job.pool, free):
        seen.setdefault(node.spec.id, Counter()).update(amounts)
    for group in job.pool.users:
        if not isinstance(group, Group):
            continue
        for node, index, amounts in members(state, group.inside, free):
            for name, units in {**amounts, "bundle": BUNDLE_TOKENS}.items():
                seen[node.spec.id][f"{name}_group_{group.spec.id:016x}"] += units
                seen[node.spec.id][f"{name}_group_{index}_{group.spec.id:016x}"] += units
    return {node: dict(+amounts) for node, amounts in seen.items()}


def members(state: State, pool: Pool, free: bool) -> Iterator[tuple[Node, int, dict[str, int]]]:
    """Each node or bundle of a pool: where it is, its number, and its amounts."""
    ledger, number = state.ledger, pool.number
    if number is None:
        return
    if pool.group is None:
        places = {member: member for member in state.nodes_by_number}
    else:
        places = {index: ledger.bundle_node(number, index) for index in range(len(pool.group.shapes))}
    kept = _kept_amounts(state, pool) if free else {}
    for member, node in places.items():
        if node >= 0:
            amounts = Counter((ledger.free if free else ledger.total)(number, member))
            amounts.update(kept.get(member, {}))
            yield state.nodes_by_number[node], member, dict(amounts)


def _kept_amounts(state: State, pool: Pool) -> dict[int, Counter[str]]:
    """What idle workers hold counts as available, since they are ended as soon as it is needed."""
    kept: dict[int, Counter[str]] = {}
    for worker in pool.kept.values():
        grant = worker.grants[0]
        member = worker.node.number if pool.group is None else state.ledger.grant_bundle(grant)
        amounts = {name: units for name, units in state.ledger.grant_amounts(grant).items() if name != "CPU"}
        kept.setdefault(member, Counter()).update(amounts)  # Its CPUs are lent, so already free.
    return kept


def demand(state: State) -> dict[str, Any]:
    """What runs, what waits for a node, and the requests for capacity. Work inside a group needs no node."""
    waiting, groups = [], []
    for request in state.cluster.users:
        if isinstance(request, Group):
            if request.queue is not None:
                groups.append(_unplaced_bundles(state, request))
        elif isinstance(request, Lane):
            if request.waiting:  # Also while it is out of its queue, until its workers have started.
                waiting.append(_waiting(state, request.spec.needs, request.waiting))
        elif request.queue is not None and request.queue.needs is not None:
            waiting.append(_waiting(state, request.queue.needs, 1))
    reserved = usage.nodes_with_bundles(state)
    return {
        "nodes": [
            _node_load(state, node, amounts, node.number in reserved)
            for node, _, amounts in members(state, state.cluster, True)
        ],
        "waiting": waiting,
        "groups": groups,
        "requests": [job.capacity_request for job in state.jobs.values() if job.capacity_request],
    }


def _waiting(state: State, needs: Needs, count: int) -> dict[str, Any]:
    amounts = dict(needs.amounts) or ({"CPU": WHOLE} if needs.on_cpu_node else {})
    selector = dict(queues.selector_in_force(state, needs, state.cluster))
    if needs.node and not needs.soft:
        selector["ray.io/node-id"] = needs.node
    return {"amounts": amounts, "selector": selector, "count": count}


def _unplaced_bundles(state: State, group: Group) -> dict[str, Any]:
    spec, number = group.spec, group.inside.number
    missing = [
        i for i in range(len(spec.bundles)) if number is None or state.ledger.bundle_node(number, i) < 0
    ]
    taken = _nodes_ruled_out(state, group)
    return {
        "strategy": spec.strategy,
        "bundles": [dict(spec.bundles[index]) for index in missing],
        "selectors": [taken | dict(spec.selectors[index] if spec.selectors else ()) for index in missing],
    }


def _nodes_ruled_out(state: State, group: Group) -> dict[str, str]:
    """As a selector: a lost bundle of a STRICT_SPREAD group cannot join the bundles that remain."""
    number = group.inside.number
    if number is None or group.spec.strategy != "STRICT_SPREAD":
        return {}
    places = (state.ledger.bundle_node(number, index) for index in range(len(group.shapes)))
    ids = sorted(state.nodes_by_number[node].spec.id for node in places if node >= 0)
    return {"ray.io/node-id": f"!in({','.join(ids)})"} if ids else {}


def _node_load(state: State, node: Node, free: dict[str, int], has_bundles: bool) -> dict[str, Any]:
    device_free = [share for _, _, share in state.ledger.devices(CLUSTER, node.number)]
    for client in node.clients.values():
        if isinstance(client, Worker) and client.idle_since is not None and client.pool is state.cluster:
            for device, share in state.ledger.grant_devices(client.grants[0]):
                device_free[device] += share
    return {
        "id": node.spec.id,
        "labels": node.spec.labels,
        "head": node.spec.head,
        "total": node.spec.amounts,
        "free": free,
        "device_free": device_free,
        "idle": not has_bundles and usage.is_unused(state, node),
        "uses": node.uses,
    }
