"""What a process can ask of the controller by name. A query returns plain data, or LATER."""

from collections.abc import Callable
from typing import Any

from aliquot._control.state import queues
from aliquot._control.state.records import Actor, ActorState, Asker, Client, Group, GroupState, Node
from aliquot._control.state.state import State
from aliquot._control.views import resources
from aliquot._control.work import endings, groups, membership, objects
from aliquot._wire import messages
from aliquot._wire.payloads import failure, failure_text

LATER = object()
QUERIES: dict[str, Callable[..., Any]] = {}


def query(function: Callable[..., Any]) -> Callable[..., Any]:
    QUERIES[function.__name__] = function
    return function


def on_ask(state: State, client: Client, message: messages.Ask) -> None:
    asker = Asker(client, message.reply)
    if message.name not in QUERIES:
        state.reply(asker, failure("ValueError", f"The controller knows no query {message.name!r}."))
    elif (value := QUERIES[message.name](state, asker, **message.arguments)) is not LATER:
        state.answer(asker, value)


@query
def fence(state: State, asker: Asker) -> None:
    """The answer shows that the asker's earlier messages have been handled."""


@query
def id_block(state: State, asker: Asker) -> int:
    return next(state.numbers)


@query
def leave(state: State, asker: Asker) -> object:
    """End the driver's job, and answer once its workers are gone and their output has been sent."""
    asker.client.job.when_gone.append(asker)
    endings.end_job(state, asker.client.job)
    return LATER


@query
def enter(state: State, asker: Asker, group: int) -> bool:
    """Confine the driver's job to a reservation."""
    if group in state.groups:
        asker.client.job.pool = state.groups[group].inside
    return group in state.groups


@query
def nodes(state: State, asker: Asker) -> list[dict[str, Any]]:
    job = asker.client.job
    totals, free = resources.by_node(state, job, False), resources.by_node(state, job, True)
    lost = state.lost_nodes if job.pool.group is None else ()
    return [
        {**node.spec._asdict(), "alive": not node.death, "death": node.death}
        | {"total": totals.get(node.spec.id, {}), "free": free.get(node.spec.id, {})}
        for node in (*(state.nodes[id] for id in totals), *lost)
    ]


@query
def demand(state: State, asker: Asker) -> dict[str, Any]:
    return resources.demand(state)


@query
def request_resources(state: State, asker: Asker, **request: Any) -> None:
    """`bundles`, their `selectors`, and whether they are `additive`."""
    if not asker.client.job.ended:
        asker.client.job.standing_request = request if request["bundles"] else None


@query
def report_plan(state: State, asker: Asker, plan: dict[str, Any]) -> None:
    """The plan is shown until its driver ends."""
    state.plan, state.planner = plan, asker.client.job


@query
def drain(state: State, asker: Asker, node: str) -> bool:
    """Dismiss a node, if it is still idle."""
    found = state.nodes.get(node)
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


@query
def actor(state: State, asker: Asker, actor_id: int) -> dict[str, Any] | None:
    found = state.actors.get(actor_id) or next((a for a in state.dead_actors if a.spec.id == actor_id), None)
    return None if found is None else describe_actor(found)


@query
def actor_death(state: State, asker: Asker, actor_id: int) -> object:
    found = state.actors.get(actor_id)
    if found is None or found.state is ActorState.DEAD:
        return failure_text(found.death) if found else "The actor died: its last handle was gone."
    found.when_dead.append(asker)
    return LATER


@query
def named_actor(state: State, asker: Asker, actor_name: str, namespace: str) -> tuple[int, Any] | None:
    """The actor's id and interface. The asker becomes a holder of its handle."""
    found = state.actor_names.get((namespace, actor_name))
    if found is None:
        return None
    objects.hold(state, found.spec.id, asker.client)
    return found.spec.id, found.spec.interface


@query
def actor_names(state: State, asker: Asker) -> list[tuple[str, str]]:
    return list(state.actor_names)


@query
def group_ready(state: State, asker: Asker, group: int) -> object:
    found = state.groups.get(group)
    if found is None:
        state.reply(asker, groups.removed(group))
    elif found.state is GroupState.CREATED:
        return True
    else:
        found.when_ready.append(asker)
    return LATER


@query
def group_bundles(state: State, asker: Asker, group: int) -> object:
    found = state.groups.get(group) or state.removed_groups.get(group)
    return None if found is None else found.spec.bundles


@query
def named_group(state: State, asker: Asker, group_name: str) -> int | None:
    found = state.group_names.get((asker.client.job.spec.namespace, group_name))
    return None if found is None else found.spec.id


@query
def group_table(state: State, asker: Asker, group: int) -> list[dict[str, Any]]:
    """One group, or all for 0. The program now sees where the bundles are, so their indices are final."""
    known = state.removed_groups | state.groups if not group else state.groups
    chosen = list(known.values()) if not group else [known.get(group) or state.removed_groups.get(group)]
    for found in chosen:
        if found is not None and found.inside.number is not None:
            state.ledger.pin(found.inside.number)
    return [describe_group(state, found) for found in chosen if found is not None]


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
