"""Answers queries. Each answerer returns plain data, or LATER if it replies itself."""

from collections.abc import Callable
from typing import Any, TypeVar

from aliquot._control.state import queues
from aliquot._control.state.records import Actor, ActorState, Asker, Client, Group, GroupState, Node
from aliquot._control.state.state import State
from aliquot._control.views import resources
from aliquot._control.work import endings, groups, membership, objects
from aliquot._wire import messages, queries
from aliquot._wire.payloads import failure_text

LATER = object()
ANSWERERS: dict[type, Callable[[State, Asker, Any], object]] = {}

Answerer = TypeVar("Answerer", bound=Callable[[State, Asker, Any], object])


def answers(function: Answerer) -> Answerer:
    """Register a function for the type of its `query` parameter."""
    ANSWERERS[function.__annotations__["query"]] = function
    return function


def on_ask(state: State, client: Client, message: messages.Ask) -> None:
    asker = Asker(client, message.reply)
    if (value := ANSWERERS[type(message.query)](state, asker, message.query)) is not LATER:
        state.answer(asker, value)


@answers
def barrier(state: State, asker: Asker, query: queries.Barrier) -> None:
    """Messages are handled in order, so there is nothing to do but answer."""


@answers
def id_block(state: State, asker: Asker, query: queries.IdBlock) -> int:
    return next(state.numbers)


@answers
def leave(state: State, asker: Asker, query: queries.Leave) -> object:
    asker.client.job.when_gone.append(asker)
    endings.end_job(state, asker.client.job)
    return LATER


@answers
def enter(state: State, asker: Asker, query: queries.Enter) -> bool:
    if query.group in state.groups:
        asker.client.job.pool = state.groups[query.group].inside
    return query.group in state.groups


@answers
def nodes(state: State, asker: Asker, query: queries.Nodes) -> list[dict[str, Any]]:
    job = asker.client.job
    totals, free = resources.by_node(state, job, False), resources.by_node(state, job, True)
    lost = state.lost_nodes if job.pool.group is None else ()
    return [
        {**node.spec._asdict(), "alive": not node.death, "death": node.death}
        | {"total": totals.get(node.spec.id, {}), "free": free.get(node.spec.id, {})}
        for node in (*(state.nodes[id] for id in totals), *lost)
    ]


@answers
def demand(state: State, asker: Asker, query: queries.Demand) -> dict[str, Any]:
    return resources.demand(state)


@answers
def request_resources(state: State, asker: Asker, query: queries.RequestResources) -> None:
    if not asker.client.job.ended:
        request = {
            "bundles": [dict(bundle) for bundle in query.bundles],
            "selectors": [dict(selector) for selector in query.selectors],
            "additive": query.additive,
        }
        asker.client.job.standing_request = request if query.bundles else None


@answers
def report_plan(state: State, asker: Asker, query: queries.ReportPlan) -> None:
    state.plan, state.planner = query.plan, asker.client.job


@answers
def drain(state: State, asker: Asker, query: queries.Drain) -> bool:
    found = state.nodes.get(query.node)
    if found is None:
        return True
    if (
        found.spec.head
        or found.number in resources.nodes_with_bundles(state)
        or not resources.is_unused(state, found)
    ):
        return False
    state.tell_agent(found, messages.Dismiss())
    membership.on_node_lost(state, found, messages.NodeLost("it was idle, and was drained"))
    return True


@answers
def one_actor(state: State, asker: Asker, query: queries.DescribeActor) -> dict[str, Any] | None:
    found = find_actor(state, query.actor)
    return None if found is None else describe_actor(found)


@answers
def actor_death(state: State, asker: Asker, query: queries.ActorDeath) -> object:
    found = state.actors.get(query.actor)
    if found is None or found.state is ActorState.DEAD:
        return failure_text(found.death) if found else "The actor died: its last handle was gone."
    found.when_dead.append(asker)
    return LATER


@answers
def named_actor(state: State, asker: Asker, query: queries.NamedActor) -> tuple[int, Any] | None:
    found = state.actor_names.get((query.namespace, query.name))
    if found is None:
        return None
    objects.hold(state, found.spec.id, asker.client)
    return found.spec.id, found.spec.interface


@answers
def actor_names(state: State, asker: Asker, query: queries.ActorNames) -> list[tuple[str, str]]:
    return list(state.actor_names)


@answers
def group_ready(state: State, asker: Asker, query: queries.GroupReady) -> object:
    found = state.groups.get(query.group)
    if found is None:
        state.reply(asker, groups.removed(query.group))
    elif found.state is GroupState.CREATED:
        return True
    else:
        found.when_ready.append(asker)
    return LATER


@answers
def group_bundles(state: State, asker: Asker, query: queries.GroupBundles) -> object:
    found = state.groups.get(query.group) or state.removed_groups.get(query.group)
    return None if found is None else found.spec.bundles


@answers
def named_group(state: State, asker: Asker, query: queries.NamedGroup) -> int | None:
    found = state.group_names.get((asker.client.job.spec.namespace, query.name))
    return None if found is None else found.spec.id


@answers
def group_table(state: State, asker: Asker, query: queries.GroupTable) -> list[dict[str, Any]]:
    ids = [query.group] if query.group else state.removed_groups | state.groups
    chosen = [state.groups.get(id) or state.removed_groups.get(id) for id in ids]
    for found in chosen:
        if found is not None and found.inside.number is not None:
            state.ledger.pin(found.inside.number)
    return [describe_group(state, found) for found in chosen if found is not None]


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
