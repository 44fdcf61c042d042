"""Fails the requests that are bound to a place where they can never run."""

from aliquot._control.state import queues
from aliquot._control.state.records import Actor, Group, Lane, Queue
from aliquot._control.state.state import State
from aliquot._control.work import actors, deaths, devices, leases
from aliquot._core import GPU_MEMORY, WHOLE, Shape
from aliquot._wire.payloads import failure
from aliquot._wording import amount, amounts


def refuse_if_hopeless(state: State, queue: Queue) -> bool:
    request = queue.head
    reason = _hopeless_because(state, queue)
    if reason and isinstance(request, Lane):
        text = f"The task {request.name} can never run: {reason}."
        leases.close_lane(state, request, failure("TaskUnschedulableError", text))
    elif reason and isinstance(request, Actor):
        text = f"The actor {request.name} can never start: {reason}."
        actors.end(state, request, actors.failure_of(request, "ActorUnschedulableError", text))
        deaths.record_refusal(state, request)
    return bool(reason)


def _hopeless_because(state: State, queue: Queue) -> str:
    """Only what no new node could cure."""
    needs, number = queue.needs, queue.head.pool.number
    if needs is None or queue.shape is None or number is None:
        return ""
    if needs.node and not needs.soft:
        if needs.node not in state.nodes:
            return f"it is bound to the node {needs.node}, which is not in the cluster"
        if reason := state.nodes[needs.node].drain_reason:
            return f"it is bound to the node {needs.node}, which is being drained ({reason})"
        nodes = queues.allowed_nodes(state, queue)
        if not state.ledger.could_ever_fit(queue.shape, number, -1, nodes):
            node = state.nodes[needs.node]
            failed = "".join(f"; {devices.describe_failure(node, each)}" for each in node.failed_devices)
            return f"it is bound to the node {needs.node}, which is too small or has the wrong labels{failed}"
    if len({state.ledger.bundle_node(number, bundle) for bundle in needs.bundles} - {-1}) > 1:
        return f"it spans the bundles {list(needs.bundles)}, which are not on one node"
    if needs.group and (group := queue.head.pool.group):
        for bundle in needs.bundles or (-1,):
            if not state.ledger.could_ever_fit(queue.shape, number, bundle):
                return _too_small(state, group, queue.shape, bundle)
    return ""


def _too_small(state: State, group: Group, shape: Shape, bundle: int) -> str:
    """The caller could not see it: the bundle was removed, or bytes and a fraction meet only on a card."""
    need, within = f"it needs {amounts(shape.amounts.items())}", f"of the placement group {group.name}"
    if bundle < 0:
        return f"{need}, and no bundle {within} holds that{_gpu_part(state, group, shape, group.indices[0])}"
    if not group.spec.bundles[bundle]:
        return f"its bundle {bundle} was removed from the placement group {group.name}"
    return f"{need}, which bundle {bundle} {within} does not hold{_gpu_part(state, group, shape, bundle)}"


def _gpu_part(state: State, group: Group, shape: Shape, index: int) -> str:
    assert group.inside.number is not None
    if "GPU" not in shape.amounts:
        return ""
    for device, owned, _ in state.ledger.devices(group.inside.number, index):
        node = state.nodes_by_number[state.ledger.bundle_node(group.inside.number, index)]
        size = devices.cards_of(node.spec)[device][0]
        worth = f"which is {amount(GPU_MEMORY, owned * size)}" if size else "whose size is not known"
        return f" (bundle {index} has {owned / WHOLE:g} of GPU {node.spec.devices[device][0]}, {worth})"
    return ""
