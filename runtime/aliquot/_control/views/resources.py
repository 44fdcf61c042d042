"""Resources and demand, computed from the one ledger whenever they are asked for."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from aliquot._control.state import queues, usage
from aliquot._control.state.records import Group, Job, Lane, Node, Pool, Worker
from aliquot._control.state.state import State
from aliquot._control.work import devices, groups
from aliquot._core import CLUSTER, IMPLICIT_PREFIX, WHOLE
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
            listed = {name: units for name, units in amounts.items() if not name.startswith(IMPLICIT_PREFIX)}
            yield state.nodes_by_number[node], member, listed


def working_amounts(node: Node) -> dict[str, int]:
    """What it joined with, less the GPUs that have failed."""
    amounts, failed = node.spec.amounts, len(node.failed_devices) * WHOLE
    return amounts | {"GPU": max(amounts["GPU"] - failed, 0)} if failed else amounts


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
    waiting, unplaced = [], []
    for request in state.cluster.users:
        if isinstance(request, Group):
            if request.queue is not None:
                unplaced.append(_unplaced(state, request, groups.next_bundles(state, request)))
        elif isinstance(request, Lane):
            if request.waiting:  # Also while it is out of its queue, until its workers have started.
                waiting.append(_waiting(state, request.spec.needs, request.waiting))
        elif request.queue is not None and request.queue.needs is not None:
            waiting.append(_waiting(state, request.queue.needs, 1))
    for group, index in devices.short_bundles(state):
        if group.pool is state.cluster and not devices.has_gpu_work(state, group, index):
            unplaced.append(_unplaced(state, group, [index]))
    reserved = usage.nodes_with_bundles(state)
    return {
        "nodes": [
            _node_load(state, node, amounts, node.number in reserved)
            for node, _, amounts in members(state, state.cluster, True)
        ],
        "waiting": waiting,
        "groups": unplaced,
        "requests": [job.capacity_request for job in state.jobs.values() if job.capacity_request],
    }


def _waiting(state: State, needs: Needs, count: int) -> dict[str, Any]:
    amounts = dict(needs.amounts) or ({"CPU": WHOLE} if needs.on_cpu_node else {})
    selector = dict(queues.selector_in_force(state, needs, state.cluster))
    if needs.node and not needs.soft:
        selector["ray.io/node-id"] = needs.node
    return {"amounts": amounts, "selector": selector, "count": count}


def _unplaced(state: State, group: Group, indices: list[int]) -> dict[str, Any]:
    spec, by_strategy = group.spec, _strategy_as_selector(state, group, indices)
    return {
        "strategy": spec.strategy,
        "bundles": [dict(spec.bundles[index]) for index in indices],
        "selectors": [
            by_strategy | dict(spec.selectors[index] if spec.selectors else ()) for index in indices
        ],
    }


def _strategy_as_selector(state: State, group: Group, indices: list[int]) -> dict[str, str]:
    """These bundles must join the group's others under STRICT_PACK, and must not under STRICT_SPREAD."""
    left = groups.nodes_left(state, group, indices)
    if left is None:
        return {}
    is_packed = group.spec.strategy == "STRICT_PACK"
    ids = sorted(
        node.spec.id for number, node in state.nodes_by_number.items() if (number in left) == is_packed
    )
    return {"ray.io/node-id": f"{'' if is_packed else '!'}in({','.join(ids)})"}


def _node_load(state: State, node: Node, free: dict[str, int], has_bundles: bool) -> dict[str, Any]:
    device_free = [share for _, _, share in state.ledger.devices(CLUSTER, node.number)]
    cards = devices.cards_of(node.spec)
    for client in node.clients.values():
        if isinstance(client, Worker) and client.idle_since is not None and client.pool is state.cluster:
            for device, share in state.ledger.grant_devices(client.grants[0]):
                device_free[device] += share
    load = {
        "id": node.spec.id,
        "labels": node.spec.labels,
        "head": node.spec.head,
        "total": working_amounts(node),
        "free": free,
        "cards": [card[:2] for at, card in enumerate(cards) if at not in node.failed_devices],
        "device_free": [share for at, share in enumerate(device_free) if at not in node.failed_devices],
        "idle": not has_bundles and usage.is_unused(state, node),
        "uses": node.uses,
    }
    return (
        load | {"total": {}, "free": {}, "cards": [], "device_free": [], "idle": False}
        if node.drain_reason
        else load
    )
