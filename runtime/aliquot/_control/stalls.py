"""Warns, once, about work that will not start unless the program or the cluster changes."""

from aliquot._control import queues
from aliquot._control.records import Actor, Client, Group, Queue, Request, Worker
from aliquot._control.state import State
from aliquot._core import from_units
from aliquot._wire.specs import Amounts

PATIENCE_SECONDS = 2.0


def review(state: State) -> None:
    for pool in state.pools():
        if pool.number is None:
            continue  # Its group speaks for the work inside.
        for queue in pool.queues.values():
            _review_queue(state, queue, pool.number)


def _review_queue(state: State, queue: Queue, pool: int) -> None:
    impossible = never_fits_because(state, queue, pool)
    said = set()
    for request in queue.requests:
        if request.warned:
            continue
        if state.now - request.since < PATIENCE_SECONDS:
            state.review_soon()
            continue
        reason = impossible or held_by_ancestors(state, queue, pool, request)
        if reason:
            request.warned = True
            text = f"{describe(request)} cannot start: {reason}"
            if (request.job, text) not in said:
                said.add((request.job, text))
                state.warn(request.job, text)


def describe(request: Request) -> str:
    kind = (
        "placement group" if isinstance(request, Group) else "actor" if isinstance(request, Actor) else "task"
    )
    return f"The {kind} {request.name}"


def show(amounts: Amounts) -> str:
    return "{" + ", ".join(f"{name}: {from_units(units):.12g}" for name, units in amounts) + "}"


def never_fits_because(state: State, queue: Queue, pool: int) -> str:
    request, ledger = queue.head, state.ledger
    if isinstance(request, Group):
        nodes = queues.bundle_nodes(state, request)
        if ledger.could_reserve(request.shapes, request.spec.strategy, pool, nodes, None):
            return ""
        return _group_shortfall(state, request, pool)
    assert queue.needs is not None and queue.shape is not None
    needs = queue.needs
    if ledger.could_ever_fit(queue.shape, pool, queues.bundle_of(needs), queues.allowed_nodes(state, queue)):
        return ""
    amounts = needs.amounts or (("CPU", 10_000),)
    if needs.selector and ledger.could_ever_fit(queue.shape, pool, queues.bundle_of(needs)):
        return f"no node with room for {show(amounts)} has the labels {dict(needs.selector)}. {_ADVICE}"
    return f"it needs {show(amounts)}, {_lacking(state, request, amounts, pool)}. {_ADVICE}"


_ADVICE = "It waits for a node that does; add one, or ask for less."


def held_by_ancestors(state: State, queue: Queue, pool: int, request: Request) -> str:
    """Say so if all the other work could end and the request still would not fit."""
    waiting = [worker for worker in _ancestors(request.client) if worker.pool is request.pool]
    if not waiting or queue.needs is None or queue.shape is None:
        return ""
    others = [
        grant for worker in request.pool.holders.values() if worker not in waiting for grant in worker.grants
    ]
    own = [grant for worker in waiting for grant in worker.grants]
    place = queue.shape, pool, queues.bundle_of(queue.needs), queues.allowed_nodes(state, queue)
    if (
        state.ledger.fit_after(*place, others) is not None
        or state.ledger.fit_after(*place, others + own) is None
    ):
        return ""
    names = ", ".join(f"{worker.label} (pid {worker.pid})" for worker in waiting)
    return (
        f"it needs {show(queue.needs.amounts)}, which is held by {names}, its own blocked ancestor. "
        f"A waiting task lends only its CPUs, and an actor nothing: have the ancestor ask for less."
    )


def _ancestors(client: Client | None) -> list[Worker]:
    """The chain of workers that each wait for the one before."""
    chain: list[Worker] = []
    while isinstance(client, Worker) and (client.blocked or client.ending) and client not in chain:
        chain.append(client)
        client = client.parent
    return chain


def _totals(state: State, request: Request, pool: int) -> list[dict[str, int]]:
    outer = request.pool.group
    members = state.nodes_by_number if outer is None else range(len(outer.shapes))
    return [state.ledger.total(pool, member) for member in members]


def _lacking(state: State, request: Request, amounts: Amounts, pool: int) -> str:
    totals = _totals(state, request, pool)
    member = "node" if request.pool.group is None else "bundle"
    most = {name: max((total.get(name, 0) for total in totals), default=0) for name, _ in amounts}
    short = tuple((name, most[name]) for name, units in amounts if units > most[name])
    if short:
        return f"but no {member} has more than {show(short)}"
    return f"but no one {member} has all of that"


def _group_shortfall(state: State, group: Group, pool: int) -> str:
    spec = group.spec
    selections = queues.bundle_nodes(state, group) or [None] * len(spec.bundles)
    for index, (shape, nodes) in enumerate(zip(group.shapes, selections, strict=True)):
        if not state.ledger.could_ever_fit(shape, pool, -1, nodes):
            amounts = spec.bundles[index]
            if state.ledger.could_ever_fit(shape, pool):
                return f"no node with room for its bundle {index} has the labels {dict(spec.selectors[index])}. {_ADVICE}"
            return f"its bundle {index} needs {show(amounts)}, {_lacking(state, group, amounts, pool)}. {_ADVICE}"
    needed: dict[str, int] = {}
    for amounts in spec.bundles:
        for name, units in amounts:
            needed[name] = needed.get(name, 0) + units
    totals = _totals(state, group, pool)
    there = tuple((name, sum(total.get(name, 0) for total in totals)) for name in needed)
    return (
        f"its {len(spec.bundles)} bundles need {show(tuple(needed.items()))} in all, placed by {spec.strategy}, "
        f"and there is {show(there)} on {len(totals)} node(s). Add nodes, or ask for less."
    )
