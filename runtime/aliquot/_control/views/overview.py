"""The runtime at a glance: every GPU's shares, what waits and why, and what was asked for ahead."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from aliquot._control.state import priorities
from aliquot._control.state.records import Actor, ActorState, Group, Lane, Node, Request, Worker
from aliquot._control.state.state import State
from aliquot._control.views import holdings, resources
from aliquot._control.views.reasons import Reasons, kind_of
from aliquot._core import WHOLE, from_units
from aliquot._wording import as_floats, series

MOST_WAITING = 200  # Kinds of request; the oldest are shown.
MOST_MEMBERS = 100
Row = dict[str, Any]


def nodes(state: State) -> list[Row]:
    shares: dict[tuple[Node, int], list[Row]] = defaultdict(list)
    for node, device, share in _shares(state):
        shares[node, device].append(share)
    names = holdings.node_names(state)
    return [
        {
            "node_id": node.spec.id,
            "name": names[node.spec.id],
            "address": node.spec.host,
            "head": node.spec.head,
            "labels": node.spec.labels,
            "draining": node.drain_reason or None,
            "drain_deadline": node.drain_deadline or None,
            "total": as_floats(resources.working_amounts(node)),
            "available": as_floats(free),
            "gpus": [_gpu(node, device, shares[node, device]) for device in range(len(node.spec.devices))],
        }
        for node, _, free in resources.members(state, state.cluster, free=True)
    ]


def waiting(state: State, reasons: Reasons) -> list[Row]:
    queues = sorted((q for pool in state.pools() for q in pool.queues.values()), key=lambda q: q.turn)
    waiters: list[Iterable[Request]] = [queue.requests for queue in queues]
    waiters += (blocked.deferred for blocked in state.deferring)
    rows = list(islice((row for each in waiters for row in _rows(state, each, reasons)), MOST_WAITING))
    for actors in _alike(a for a in state.actors.values() if a.state is ActorState.DEPENDENCIES_UNREADY):
        cause, fix = "waits for an argument of its constructor", "`aliquot explain` says which, and why."
        rows.append(_subject(actors) | {"count": len(actors), "seconds": None, "cause": cause, "fix": fix})
    return rows[:MOST_WAITING]


def waiting_counts(state: State) -> dict[str, int]:
    counts = dict.fromkeys(("task", "actor", "placement group"), 0)
    for pool in state.pools():
        for request in pool.users:
            counts[kind_of(request)] += _count(request)
    return counts


def capacity_requests(state: State) -> list[Row]:
    return [
        {
            "job_id": f"{job.public_id:08x}",
            "additive": request["additive"],
            "bundles": [
                {"resources": as_floats(dict(amounts)), "count": count}
                for amounts, count in Counter(tuple(sorted(b.items())) for b in request["bundles"]).items()
            ],
        }
        for job in state.jobs.values()
        if (request := job.capacity_request)
    ]


def _rows(state: State, waiters: Iterable[Request], reasons: Reasons) -> Iterator[Row]:
    for requests in _alike(waiters):
        cause, fix, _ = reasons.of(requests[0])
        count, seconds = sum(map(_count, requests)), state.now - requests[0].since
        yield _subject(requests) | {"count": count, "seconds": seconds, "cause": cause, "fix": fix}


def _alike(requests: Iterable[Request]) -> Iterable[list[Request]]:
    alike: dict[object, list[Request]] = defaultdict(list)
    for request in requests:
        is_named = isinstance(request, Actor) and bool(request.spec.name)
        alike[kind_of(request), request.name, request.job.public_id, is_named].append(request)
    return alike.values()


def _subject(requests: list[Request]) -> Row:
    """`members` has the id and the name of each actor or group, so that each can be found."""
    first = requests[0]
    members = [(f"{r.spec.id:016x}", r.spec.name) for r in requests if isinstance(r, Actor | Group)]
    is_named = isinstance(first, Actor) and first.spec.name
    return {
        "kind": kind_of(first),
        "name": series([name for _, name in members]) if is_named else first.name,
        "job_id": f"{first.job.public_id:08x}",
        "priority": priorities.terms_of(first).priority,
        "members": members[:MOST_MEMBERS],
    }


def _count(request: Request) -> int:
    return request.waiting if isinstance(request, Lane) else int(request.queue is not None)


def _gpu(node: Node, device: int, shares: list[Row]) -> Row:
    id, uuid, model, *_ = node.spec.devices[device]
    free = WHOLE - sum(share["share"] for share in shares)
    shares.sort(
        key=lambda share: (share["group_id"] or "", share["bundle"] or 0, share["kind"] == "reserved")
    )
    shown = [share | {"share": from_units(share["share"])} for share in shares]
    failure = node.failed_devices.get(device)
    state = {"free": 0.0 if failure is not None else from_units(free), "failure": failure}
    return {"id": id, "uuid": uuid, "model": model, **state, "shares": shown}


def _shares(state: State) -> Iterator[tuple[Node, int, Row]]:
    """Every part of a GPU that is not free, once: a worker's grant, or the rest of a bundle."""
    ledger, groups = state.ledger, holdings.reserved_groups(state)
    for pool in (state.cluster, *(group.inside for group in groups)):
        for worker in pool.holders.values():
            for grant in worker.grants:
                for device, share in ledger.grant_devices(grant):
                    yield worker.node, device, _share(share, worker, pool.group, ledger.grant_bundle(grant))
    for group in groups:
        assert group.inside.number is not None
        for index, node in holdings.members(state, group.inside).items():
            for device, _, free in ledger.devices(group.inside.number, index):
                if free:
                    yield node, device, _share(free, None, group, index)


def _share(units: int, worker: Worker | None, group: Group | None, bundle: int) -> Row:
    actor, owner = worker.actor if worker else None, worker or group
    return {
        "share": units,
        "kind": _kind(worker),
        "name": (actor and actor.spec.name) or (worker.label if worker else None),
        "worker_id": f"{worker.id:016x}" if worker else None,
        "pid": (worker.pid or None) if worker else None,
        "actor_id": f"{actor.spec.id:016x}" if actor else None,
        "job_id": f"{owner.job.public_id:08x}" if owner else None,
        "group": group.name if group else None,
        "group_id": f"{group.spec.id:016x}" if group else None,
        "bundle": bundle if group else None,
    }


def _kind(worker: Worker | None) -> str:
    if worker is None:
        return "reserved"
    if worker.ending:
        return "exiting"
    return "actor" if worker.actor else "task" if worker.idle_since is None else "kept"
