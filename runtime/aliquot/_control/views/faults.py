"""What failed GPUs and draining nodes have to do with a request that waits."""

from aliquot._control.state import queues
from aliquot._control.state.records import Group, Node, Queue
from aliquot._control.state.state import State
from aliquot._control.views import holdings
from aliquot._control.views.shortages import Reason
from aliquot._control.work import devices
from aliquot._wording import amount, series


def short_bundle(state: State, queue: Queue) -> Reason | None:
    """The reason, if the request is for GPUs in a bundle that lacks one."""
    group = queue.head.pool.group
    if group is None or not state.ledger.is_mending or "GPU" not in queues.resources_of(queue.head):
        return None
    named = queue.needs.bundles if queue.needs else ()
    short = [index for owner, index in devices.short_bundles(state) if owner is group]
    index = next((index for index in short if not named or index in named), None)
    if index is None or (number := group.inside.number) is None:
        return None
    node = state.nodes_by_number[state.ledger.bundle_node(number, index)]
    left, free = (
        state.ledger.total(number, index).get("GPU", 0),
        state.ledger.free(number, index).get("GPU", 0),
    )
    return Reason(
        f"waits for bundle {index} of the placement group {group.name}, which has only {amount('GPU', left)} "
        f"left, with {amount('GPU', free)} free, because {_failures([node])}",
        "The bundle gets another GPU when its node has one free. Or it moves to a node with room, "
        "once no work runs on its other GPUs.",
    )


def with_failures(state: State, queue: Queue, reason: Reason) -> Reason:
    """Add the failed GPUs that the request could have used."""
    request = queue.head
    if request.pool.group is not None or "GPU" not in queues.resources_of(request):
        return reason
    allowed = None if isinstance(request, Group) else queues.allowed_nodes(state, queue)
    nodes = [
        node
        for node in state.nodes_by_number.values()
        if node.failed_devices and (allowed is None or node.number in allowed)
    ]
    return reason._replace(cause=f"{reason.cause}; {_failures(nodes)}") if nodes else reason


def with_drains(state: State, queue: Queue, reason: Reason) -> Reason:
    """For a request that fits nowhere: add the nodes that it may no longer use."""
    if not state.draining:
        return reason
    pool, named = queue.head.pool, queue.needs.bundles if queue.needs else ()
    places = holdings.members(state, pool).items()
    nodes = {node: None for place, node in places if node.drain_reason and (not named or place in named)}
    drains = series([f"the node {node.spec.host} is being drained ({node.drain_reason})" for node in nodes])
    if nodes and pool.group is not None:
        cause = f"waits for a bundle of the placement group {pool.group.name} to move, because {drains}"
        return Reason(cause, "A bundle moves to a node with room, once the work in it has ended.", True)
    return reason._replace(cause=f"{reason.cause}; {drains}") if nodes else reason


def _failures(nodes: list[Node]) -> str:
    failed = [devices.describe_failure(node, device) for node in nodes for device in node.failed_devices]
    return series(failed) or "a GPU failed"
