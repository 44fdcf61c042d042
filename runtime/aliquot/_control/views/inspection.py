"""Answers to the queries of those who observe. None changes anything."""

from collections import Counter
from itertools import islice, takewhile
from typing import Any

from aliquot._control.state import history
from aliquot._control.state.records import (
    Actor,
    ActorState,
    Asker,
    Group,
    GroupState,
    SharedObject,
)
from aliquot._control.state.state import State
from aliquot._control.views import holdings, overview, watching
from aliquot._control.views.lookups import describe_actor, find_actor
from aliquot._control.views.reasons import Reasons
from aliquot._wire import queries
from aliquot._wire.payloads import blob_in, failure_text
from aliquot._wire.specs import Printout
from aliquot._wording import as_floats

Row = dict[str, Any]


def nodes_and_callers(state: State, asker: Asker, query: queries.NodesAndCallers) -> Row:
    callers = {c.id: c.job.public_id for c in state.clients.values() if c.lanes or c.watched}
    return {"nodes": [node.spec.id for node in state.nodes_by_number.values()], "callers": callers}


def status(state: State, asker: Asker, query: queries.Status) -> Row:
    reasons = Reasons(state, query.running)
    waiting = overview.waiting(state, reasons)
    return {
        "nodes": overview.nodes(state),
        "lost_nodes": watching.lost_nodes(state),
        "head": watching.head(state),
        "waiting": waiting,
        "counts": {
            "waiting": overview.waiting_counts(state),
            "actors": Counter(a.state.name for a in state.actors.values() if a.state is not ActorState.DEAD),
            "groups": Counter(group.state.name for group in state.groups.values()),
        },
        "requests": overview.capacity_requests(state),
        "autoscaler": state.plan,
        "tasks_named": _tasks_named(reasons),
    }


def why_queued(state: State, asker: Asker, query: queries.WhyQueued) -> Row | None:
    client, reasons = state.clients.get(query.caller), Reasons(state, query.running)
    if client is None or query.lane not in client.lanes:
        return None
    return {"reason": reasons.of(client.lanes[query.lane]), "tasks_named": _tasks_named(reasons)}


def identify(state: State, asker: Asker, query: queries.Identify) -> Row | None:
    reasons = Reasons(state, query.running)
    if actor := find_actor(state, query.id):
        found = _actor_status(state, actor, reasons)
    elif group := state.groups.get(query.id) or state.removed_groups.get(query.id):
        reason = reasons.of(group) if group.queue or (group.vacating and not group.inside.removed) else None
        found = {"kind": "placement group", "name": group.name, "state": group.state.name, "reason": reason}
    elif record := state.objects.get(query.id):
        found = {"kind": "object", "producer": record.producer.id if record.producer else 0}
    else:
        return None
    return found | {"tasks_named": _tasks_named(reasons)}


def one_worker(state: State, asker: Asker, query: queries.DescribeWorker) -> Row | None:
    found = state.workers.get(query.worker)
    if found is None:
        return None
    node = found.node.spec
    where = {"node": node.id, "hostname": node.hostname, "pid": found.pid}
    return {**where, "blocked": found.blocked, "preempted": found.preempted}


def call_history(state: State, asker: Asker, query: queries.CallHistory) -> Row:
    living = [history.facts_of(state.ledger, worker) for worker in state.workers.values()]
    return {"living": living, "ended": state.history.calls(), "spans": list(state.history.spans)}


def output(state: State, asker: Asker, query: queries.OutputSince) -> list[Printout]:
    newer = takewhile(lambda printout: printout.number > query.after, reversed(state.history.output))
    return list(newer)[::-1]


def actor_rows(state: State, asker: Asker, query: queries.ActorRows) -> list[Row]:
    actors = dict.fromkeys([*state.actors.values(), *state.dead_actors])
    living = [actor for actor in actors if actor.state is not ActorState.DEAD]
    return [
        actor_row(state, actor)
        for actor in (*living, *(reversed(state.dead_actors) if query.dead_too else ()))
    ]


def group_rows(state: State, asker: Asker, query: queries.GroupRows) -> list[Row]:
    removed = reversed(state.removed_groups.values()) if query.dead_too else ()
    return [group_row(state, group) for group in (*state.groups.values(), *removed)]


def node_rows(state: State, asker: Asker, query: queries.NodeRows) -> list[Row]:
    return [
        {
            "node_id": node.spec.id,
            "node_name": node.spec.name or node.spec.hostname,
            "node_ip": node.spec.host,
            "is_head_node": node.spec.head,
            "state": "DEAD" if node.death else "ALIVE",
            "state_message": node.death or (f"draining: {node.drain_reason}" if node.drain_reason else None),
            "resources_total": as_floats(node.spec.amounts),
            "labels": node.spec.labels,
        }
        for node in (*state.nodes_by_number.values(), *reversed(state.lost_nodes))
    ]


def job_rows(state: State, asker: Asker, query: queries.JobRows) -> list[Row]:
    drivers = (client for client in state.clients.values() if history.is_listed_driver(client))
    return [*map(history.job_row, drivers), *(reversed(state.history.jobs) if query.dead_too else ())]


def worker_rows(state: State, asker: Asker, query: queries.WorkerRows) -> list[Row]:
    living = (history.process_row(client) for client in state.clients.values() if history.is_listed(client))
    return [*living, *(reversed(state.history.processes) if query.dead_too else ())]


def metrics(state: State, asker: Asker, query: queries.Metrics) -> list[tuple[str, queries.Sample]]:
    return state.metrics.samples()


def object_rows(state: State, asker: Asker, query: queries.ObjectRows) -> list[Row]:
    """A shared reference stands for its blob, which is then not listed again."""
    shared = {id: record for id, record in state.objects.items() if id not in state.actors}
    covered = {blob for record in shared.values() if (blob := _blob_of(record))}
    rows = (_object_row(state, id, record) for id, record in reversed(shared.items()) if id not in covered)
    return list(islice(rows, query.most))


def _tasks_named(reasons: Reasons) -> list[tuple[str, int]]:
    return [(worker.node.spec.id, worker.id) for worker in reasons.tasks_named.values()]


def _actor_status(state: State, actor: Actor, reasons: Reasons) -> Row:
    unready = (
        (place, id) for place, id in actor.spec.inputs if id in state.objects and state.objects[id].producer
    )
    return {
        "kind": "actor",
        "name": actor.spec.name or actor.name,
        "state": actor.state.name,
        "reason": reasons.of(actor) if actor.queue else None,
        "argument": next(unready, None),
        "worker": actor.worker.id if actor.worker else 0,
        "death": failure_text(actor.death) if actor.death else "",
    }


def actor_row(state: State, actor: Actor) -> Row:
    group, worker = actor.pool.group, actor.worker
    gpus = history.facts_of(state.ledger, worker).gpus if worker else ()
    return describe_actor(actor) | {
        "ray_namespace": actor.spec.namespace,
        "labels": dict(actor.spec.labels),
        "required_resources": as_floats(dict(actor.spec.needs.amounts)),
        "gpus": as_floats(dict(gpus)),
        "placement_group_id": f"{group.spec.id:016x}" if group else None,
        "bundles": [state.ledger.grant_bundle(grant) for grant in worker.grants] if group and worker else [],
    }


def group_row(state: State, group: Group) -> Row:
    places = {} if group.state is GroupState.REMOVED else holdings.members(state, group.inside)
    bundles = []
    for index, amounts in enumerate(group.spec.bundles):
        node, number = places.get(index), group.inside.number
        devices = (
            [node.spec.devices[at][0] for at, _, _ in state.ledger.devices(number, index)]
            if node and number
            else []
        )
        resources = as_floats(dict(amounts))
        bundles.append({"unit_resources": resources, "node_id": node and node.spec.id, "gpu_ids": devices})
    return {
        "placement_group_id": f"{group.spec.id:016x}",
        "name": group.spec.name,
        "state": group.state.name,
        "strategy": group.spec.strategy,
        "creator_job_id": f"{group.job.public_id:08x}",
        "is_detached": group.spec.detached,
        "bundles": bundles,
    }


def _blob_of(record: SharedObject) -> int:
    return found[0] if (found := blob_in(record.payload)) else 0


def _object_row(state: State, id: int, record: SharedObject) -> Row:
    stored = state.objects.get(_blob_of(record), record)
    return {
        "object_id": f"{id:016x}",
        "state": "PENDING"
        if record.producer
        else "INLINE"
        if not stored.size
        else "STORED"
        if stored.locations
        else "LOST",
        "object_size": stored.size or None,
        "node_ids": [node.spec.id for node in stored.locations],
        "holders": len(record.holders),
        "pins": record.pins,
    }
