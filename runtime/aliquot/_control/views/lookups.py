"""Answers to the queries that the API asks. None changes anything."""

from typing import Any

from aliquot._control.state import queues
from aliquot._control.state.records import Actor, Asker, Group, GroupState, Node
from aliquot._control.state.state import State
from aliquot._control.views import resources
from aliquot._wire import queries
from aliquot._wire.payloads import failure_text


def barrier(state: State, asker: Asker, query: queries.Barrier) -> None:
    """Messages are handled in order, so there is nothing to do but answer."""


def nodes(state: State, asker: Asker, query: queries.Nodes) -> list[dict[str, Any]]:
    job = asker.client.job
    totals, free = resources.by_node(state, job, False), resources.by_node(state, job, True)
    lost = state.lost_nodes if job.pool.group is None else ()
    return [
        {**node.spec._asdict(), "alive": not node.death, "death": node.death}
        | {"draining": bool(node.drain_reason) and not node.death, "drain_deadline": node.drain_deadline}
        | {
            "total": totals.get(node.spec.id, {}),
            "free": {} if node.drain_reason else free.get(node.spec.id, {}),
        }
        for node in (*(state.nodes[id] for id in totals), *lost)
    ]


def demand(state: State, asker: Asker, query: queries.Demand) -> dict[str, Any]:
    return resources.demand(state)


def one_actor(state: State, asker: Asker, query: queries.DescribeActor) -> dict[str, Any] | None:
    found = find_actor(state, query.actor)
    return None if found is None else describe_actor(found)


def actor_names(state: State, asker: Asker, query: queries.ActorNames) -> list[tuple[str, str]]:
    return list(state.actor_names)


def group_bundles(state: State, asker: Asker, query: queries.GroupBundles) -> object:
    found = state.groups.get(query.group) or state.removed_groups.get(query.group)
    return None if found is None else found.spec.bundles


def named_group(state: State, asker: Asker, query: queries.NamedGroup) -> int | None:
    found = state.group_names.get((asker.client.job.spec.namespace, query.name))
    return None if found is None else found.spec.id


def group_table(state: State, asker: Asker, query: queries.GroupTable) -> list[dict[str, Any]]:
    return [describe_group(state, group) for group in state.find_groups(query.group)]


def blob_locations(state: State, asker: Asker, query: queries.BlobLocations) -> list[list[str]]:
    records = map(state.objects.get, query.blobs)
    return [[node.spec.id for node in record.locations] if record else [] for record in records]


def get_key(state: State, asker: Asker, query: queries.GetKey) -> bytes | None:
    return state.keys.get(query.namespace, query.key)


def has_key(state: State, asker: Asker, query: queries.HasKey) -> bool:
    return state.keys.get(query.namespace, query.key) is not None


def list_keys(state: State, asker: Asker, query: queries.ListKeys) -> list[bytes]:
    return state.keys.starting_with(query.namespace, query.prefix)


def find_actor(state: State, id: int) -> Actor | None:
    return state.actors.get(id) or next((actor for actor in state.dead_actors if actor.spec.id == id), None)


def describe_actor(actor: Actor) -> dict[str, Any]:
    spec, worker = actor.spec, actor.worker
    return {
        "actor_id": f"{spec.id:016x}",
        "class_name": spec.class_name,
        "state": actor.state.name,
        "name": spec.name,
        "namespace": spec.namespace,
        "job_id": f"{actor.job.public_id:08x}",
        "is_detached": spec.detached,
        "num_restarts": actor.restarts,
        "pid": worker.pid if worker else 0,
        "node_id": worker.node.spec.id if worker else None,
        "death_cause": failure_text(actor.death) if actor.death else None,
    }


def describe_group(state: State, group: Group) -> dict[str, Any]:
    return {
        "id": group.spec.id,
        "name": group.spec.name,
        "strategy": group.spec.strategy,
        "state": group.state.name,
        "scheduling_state": _scheduling_state(state, group),
        "bundles": group.spec.bundles,
        "places": [_describe_place(state, group, index) for index in range(len(group.shapes))],
    }


def _scheduling_state(state: State, group: Group) -> str:
    if group.state in (GroupState.CREATED, GroupState.REMOVED):
        return "FINISHED" if group.state is GroupState.CREATED else "REMOVED"
    pool, nodes = group.pool.number, queues.bundle_nodes(state, group)
    if pool is None or state.ledger.could_reserve(group.shapes, group.spec.strategy, pool, nodes, None):
        return "NO_RESOURCES"
    return "INFEASIBLE"


def _describe_place(state: State, group: Group, index: int) -> dict[str, Any] | None:
    number = group.inside.number
    if number is None or group.state is GroupState.REMOVED:
        return None
    node: Node | None = state.nodes_by_number.get(state.ledger.bundle_node(number, index))
    if node is None:
        return None
    devices = [node.spec.devices[device] for device, _, _ in state.ledger.devices(number, index)]
    return {"node": node.spec.id, "host": node.spec.host, "devices": devices}
