"""Fails the requests that are bound to a place where they can never run."""

from aliquot._control.state import queues
from aliquot._control.state.records import Actor, Lane, Queue
from aliquot._control.state.state import State
from aliquot._control.work import actors, leases
from aliquot._wire.payloads import failure


def refuse_if_hopeless(state: State, queue: Queue) -> bool:
    request = queue.head
    reason = _hopeless_because(state, queue)
    if reason and isinstance(request, Lane):
        text = f"The task {request.name} can never run: {reason}."
        leases.close_lane(state, request, failure("TaskUnschedulableError", text))
    elif reason and isinstance(request, Actor):
        text = f"The actor {request.name} can never start: {reason}."
        actors.end(state, request, actors.failure_of(request, "ActorUnschedulableError", text))
    return bool(reason)


def _hopeless_because(state: State, queue: Queue) -> str:
    """Only what no new node could cure."""
    needs, number = queue.needs, queue.head.pool.number
    if needs is None or queue.shape is None or number is None:
        return ""
    if needs.node and not needs.soft:
        if needs.node not in state.nodes:
            return f"it is bound to the node {needs.node}, which is not in the cluster"
        nodes = queues.allowed_nodes(state, queue)
        if not state.ledger.could_ever_fit(queue.shape, number, -1, nodes):
            return f"it is bound to the node {needs.node}, which is too small or has the wrong labels"
    if len({state.ledger.bundle_node(number, bundle) for bundle in needs.bundles} - {-1}) > 1:
        return f"it spans the bundles {list(needs.bundles)}, which are not on one node"
    return ""
