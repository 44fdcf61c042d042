"""Whether a node is in use, which decides whether the autoscaler may dismiss it."""

from aliquot._control.state.records import Node, Worker
from aliquot._control.state.state import State


def nodes_with_bundles(state: State) -> set[int]:
    return {
        state.ledger.bundle_node(group.inside.number, index)
        for group in state.groups.values()
        if group.inside.number is not None
        for index in range(len(group.shapes))
    }


def is_unused(state: State, node: Node) -> bool:
    """No driver, no work, no call that others wait for, and no object that exists nowhere else."""
    return all(
        isinstance(client, Worker) and client.idle_since is not None and not client.promised
        for client in node.clients.values()
        if not client.job.spec.observer
    ) and all(len(state.objects[blob].locations) > 1 for blob in node.blobs)
