"""Whether a node is in use, which decides whether the autoscaler may dismiss it."""

from aliquot._control.state.records import Node, Worker
from aliquot._control.state.state import State

MOST_BYTES_TO_MOVE = 1 << 30  # A node with more than this that exists nowhere else counts as in use.


def nodes_with_bundles(state: State) -> set[int]:
    return {
        state.ledger.bundle_node(group.inside.number, index)
        for group in state.groups.values()
        if group.inside.number is not None
        for index in range(len(group.shapes))
    }


def is_unused(state: State, node: Node) -> bool:
    """No driver, no work, no call that others wait for, and little that exists nowhere else."""
    return (
        all(
            isinstance(client, Worker) and client.idle_since is not None and not client.promised
            for client in node.clients.values()
            if not client.job.spec.observer
        )
        and sum(state.objects[blob].size for blob in sole_blobs(state, node)) <= MOST_BYTES_TO_MOVE
    )


def sole_blobs(state: State, node: Node) -> list[int]:
    return sorted(blob for blob in node.blobs if not has_lasting_copy(state, blob, node))


def has_lasting_copy(state: State, blob: int, leaving: Node) -> bool:
    return any(
        not (node is leaving or node.drain_reason or node.spec.guest)
        for node in state.objects[blob].locations
    )
