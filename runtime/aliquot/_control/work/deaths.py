"""Puts the death of a worker, a GPU or a node on record, while the state still shows what it had."""

from typing import Any

from aliquot._control.state import history
from aliquot._control.state.records import Actor, ActorState, Group, Node, Worker
from aliquot._control.state.state import State
from aliquot._wire.payloads import failure_text
from aliquot._wording import as_floats, node_names

MOST_NAMED = 100  # Of each kind of thing that a lost node took.

# The causes that the program itself gives, by their errors and by their last words.
_INTENDED_ERRORS = ("TaskCancelledError", "OwnerDiedError", "TaskPlacementGroupRemoved")
_INTENDED_REMOVAL = "its bundle was removed from the placement group"
_INTENDED_ENDINGS = ("kill() was called on it.", "it called exit_actor().", "__ray_terminate__ was called.")

Row = dict[str, Any]


def record_exit(state: State, worker: Worker, how: str) -> None:
    """Call before the worker is marked as ending: the mark tells an intended end from a crash."""
    lines, actor = state.history.deaths.take_last_lines(worker.id), worker.actor
    if not _has_failed(worker):
        return
    job = f"{worker.job.public_id:08x}"
    said = failure_text(worker.cause) if worker.cause else f"its process {how}"
    cause = said.partition("\nIts last lines on stderr:")[0].split(" died: ", 1)[-1]
    row = {
        "kind": "actor" if actor else "task",
        "name": actor.spec.name or actor.name if actor else worker.label,
        "id": f"{actor.spec.id:016x}" if actor else None,
        "job_id": job,
        "time": state.time_of_day,
        "cause": _sentence(cause),
        "node_id": worker.node.spec.id,
        "node_name": worker.node.spec.name or worker.node.spec.hostname,
        "with_node": bool(worker.node.death),
        "pid": worker.pid or None,
        "gpus": as_floats(dict(history.facts_of(state.ledger, worker).gpus)),
        "lines": lines,
        "restarts": actor and actor.restarts + actor.preemptions,
    }
    state.history.deaths.add(actor.spec.id if actor else (job, worker.label, worker.node.death), row)


def record_refusal(state: State, actor: Actor) -> None:
    """For an actor that has just been ended because it can never start, or start again."""
    earlier = state.history.deaths.rows.get(actor.spec.id, {})
    row = {
        "kind": "actor",
        "name": actor.spec.name or actor.name,
        "id": f"{actor.spec.id:016x}",
        "job_id": f"{actor.job.public_id:08x}",
        "time": state.time_of_day,
        "cause": _sentence(failure_text(actor.death).split(" died: ", 1)[-1]),
        "with_node": False,
        "restarts": actor.restarts + actor.preemptions,
        **{key: earlier.get(key) for key in ("node_id", "node_name", "pid", "lines")},
    }
    state.history.deaths.add(actor.spec.id, row)


def record_loss(state: State, node: Node, reason: str) -> None:
    """Call before anything is done about it. A node that was drained in time is not a failure."""
    if node.spec.guest:
        return
    took = _residents(state, node)
    objects = sum(len(state.objects[blob].locations) == 1 for blob in node.blobs)
    if node.drain_reason and not (took or objects):
        return
    names = node_names({id: each.spec.name or each.spec.hostname for id, each in state.nodes.items()})
    row = {
        "kind": "node",
        "name": names[node.spec.id],
        "id": node.spec.id,
        "job_id": None,
        "time": state.time_of_day,
        "cause": _sentence(reason),
        "node_id": node.spec.id,
        "with_node": False,
        "gpu_count": len(node.spec.devices),
        "took": [each for rows in took.values() for each in rows[:MOST_NAMED]],
        "took_counts": {kind: len(rows) for kind, rows in took.items()},
        "objects": objects,
    }
    state.history.deaths.add(node.spec.id, row)


def record_device_failure(state: State, node: Node, device: int) -> None:
    reason = node.failed_devices[device]
    row = {
        "kind": "GPU",
        "name": node.spec.devices[device][0],
        "id": None,
        "job_id": None,
        "time": state.time_of_day,
        "cause": _sentence(reason),
        "node_id": node.spec.id,
        "node_name": node.spec.name or node.spec.hostname,
        "with_node": False,
    }
    state.history.deaths.add((node.spec.id, device), row)


def _sentence(reason: str) -> str:
    """One of several lines ends with a traceback, which takes no full stop."""
    text = reason[:1].upper() + reason[1:]
    return text if "\n" in text else f"{text.rstrip('.')}."


def _has_failed(worker: Worker) -> bool:
    if worker.cause is None:
        is_dead_already = worker.actor is not None and worker.actor.state is ActorState.DEAD
        return not (worker.ending or worker.preempted or is_dead_already) and bool(
            worker.actor or worker.lease
        )
    error, text, _ = worker.cause[1]
    return not (error in _INTENDED_ERRORS or text.endswith(_INTENDED_ENDINGS) or _INTENDED_REMOVAL in text)


def _residents(state: State, node: Node) -> dict[str, list[Row]]:
    found: dict[str, list[Row]] = {}

    def add(kind: str, name: str, id: int | None, job: int) -> None:
        row = {"kind": kind, "name": name, "id": id and f"{id:016x}", "job_id": f"{job:08x}"}
        found.setdefault(kind, []).append(row)

    for client in node.clients.values():
        job = client.job.public_id
        if history.is_listed_driver(client):
            add("driver", client.job.spec.entrypoint, None, job)
        elif isinstance(client, Worker) and not client.ending:
            if client.actor is not None:
                add("actor", client.actor.spec.name or client.actor.name, client.actor.spec.id, job)
            elif client.lease is not None:
                add("task", client.label, None, job)
    for group in state.groups.values():
        if _has_bundle_on(state, group, node):
            add("placement group", group.name, group.spec.id, group.job.public_id)
    return found


def _has_bundle_on(state: State, group: Group, node: Node) -> bool:
    number = group.inside.number
    return number is not None and any(
        state.ledger.bundle_node(number, index) == node.number for index in range(len(group.shapes))
    )
