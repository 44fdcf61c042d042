"""Empties a node before it leaves: no new work, its objects copied away, its actors and bundles moved.

Running tasks, drivers and actors that cannot restart have until the deadline. Copying begins at once, and
may go on for a little longer.
"""

from collections import deque

from aliquot._control.state import usage
from aliquot._control.state.records import Actor, Asker, Evacuation, Node, Worker
from aliquot._control.state.state import State
from aliquot._control.work import actors, groups, membership, preemption, workers
from aliquot._core import FrameError
from aliquot._wire import messages, queries
from aliquot._wire.drains import LAST_COPIES_SECONDS
from aliquot._wire.payloads import Payload, failure

MOST_COPIES = 16  # Under way from one node.
_LONGEST_GRACE_SECONDS = 86_400.0


def drain(state: State, asker: Asker, query: queries.Drain) -> bool:
    node = state.nodes.get(query.node)
    if node is None:
        return True
    if node.spec.head or (query.seconds is None and not node.drain_reason and not _is_idle(state, node)):
        return False
    _begin(state, node, query.reason, query.seconds)
    return True


def on_stopping(state: State, node: Node, message: messages.Stopping) -> None:
    _begin(state, node, "its agent was stopped", message.seconds)


def on_blob_not_copied(state: State, node: Node, message: messages.BlobNotCopied) -> None:
    for evacuation in state.draining.values():
        if evacuation.copying.get(message.blob) is node:
            del evacuation.copying[message.blob]


def resume(state: State, node: Node) -> None:
    """Close a node that has a `drain_reason`. A new head calls this too, once the node has reported."""
    if node in state.draining:
        return
    state.draining[node] = Evacuation(usage.sole_blobs(state, node))
    state.tell_agent(node, messages.Draining())
    if not node.spec.guest:
        state.ledger.cordon(node.number)
    for worker in _workers_on(node):
        if worker.lease is not None:
            state.tell(worker, messages.EndLease(worker.lease.id, True))
    state.node_sets.clear()
    _try_everything_again(state)


def advance(state: State, is_review: bool) -> None:
    """Take each drain as far as it can go now. What has failed is tried again only at a review."""
    for node, evacuation in list(state.draining.items()):
        if node.death:
            del state.draining[node]
            continue
        left = node.drain_deadline - state.time_of_day if node.drain_deadline else _LONGEST_GRACE_SECONDS
        for worker in _workers_on(node):
            _move_or_end(state, worker, evacuation, left)
        _move_bundles(state, node)
        has_work = any(
            isinstance(client, Worker) or (left > 0 and not client.job.spec.observer)
            for client in node.clients.values()
        )
        _copy_blobs(state, node, evacuation, is_review, has_work)
        is_overdue = left <= -LAST_COPIES_SECONDS
        is_copying = evacuation.copying or evacuation.waiting
        if not has_work and (is_overdue or not (is_copying or usage.sole_blobs(state, node))):
            state.tell_agent(node, messages.Dismiss())
            membership.on_node_lost(state, node, messages.NodeLost(_fate(node)))
            del state.draining[node]
        elif is_overdue and is_review:  # Its workers may still run, so it is not lost until it says so.
            state.tell_agent(node, messages.Dismiss())
        state.review_soon()


def _is_idle(state: State, node: Node) -> bool:
    return node.number not in usage.nodes_with_bundles(state) and usage.is_unused(state, node)


def _begin(state: State, node: Node, reason: str, seconds: float | None) -> None:
    """A second request can only bring the deadline forward."""
    if seconds is not None and not 0 <= seconds < float("inf"):
        raise FrameError("A drain's deadline is not a number of seconds from 0 up.")
    if seconds is not None:
        node.drain_deadline = min(node.drain_deadline or float("inf"), state.time_of_day + seconds)
    node.drain_reason = node.drain_reason or reason or "no reason was given"
    state.changed(node)
    resume(state, node)


def _workers_on(node: Node) -> list[Worker]:
    return [client for client in node.clients.values() if isinstance(client, Worker)]


def _move_or_end(state: State, worker: Worker, evacuation: Evacuation, left: float) -> None:
    actor = worker.actor
    if left <= 0 and worker.id not in evacuation.ended:
        evacuation.ended.add(worker.id)
        workers.kill(state, worker, _cut_short(worker))
    elif actor is not None and _can_move(actor):
        # The grace period outlasts the deadline: a call that is cut short must count as having run.
        preemption.evict(state, worker, min(left, _LONGEST_GRACE_SECONDS) + LAST_COPIES_SECONDS)
    elif actor is None and worker.lease is None and not worker.ending:
        workers.retire(state, worker)


def _can_move(actor: Actor) -> bool:
    needs = actor.spec.needs
    return actors.may_restart(actor) and (needs.soft or not needs.node)


def _cut_short(worker: Worker) -> Payload:
    how = f"was lost with its node {worker.node.spec.host}: {_fate(worker.node)}"
    if worker.actor is None:
        return failure("NodeDiedError", f"The worker that ran {worker.label} {how}.")
    error, text, attributes = actors.died(worker.actor, f"its process {how}")[1]
    return failure(error, text, **attributes, preempted=True)


def _fate(node: Node) -> str:
    return f"it was drained ({node.drain_reason})"


def _move_bundles(state: State, node: Node) -> None:
    if state.groups and not node.spec.guest and (vacated := set(state.ledger.vacate(node.number))):
        for group in state.groups.values():
            if group.inside.number in vacated:
                groups.lose_bundles(state, group)
        _try_everything_again(state)


def _try_everything_again(state: State) -> None:
    for pool in state.pools():
        pool.waitlist.wake_all()
        state.unsettled[pool] = None


def _copy_blobs(state: State, node: Node, evacuation: Evacuation, is_review: bool, has_work: bool) -> None:
    copying = evacuation.copying
    for blob, taker in list(copying.items()):
        if taker.death or blob in taker.blobs or blob not in node.blobs:
            del copying[blob]
    if not evacuation.waiting and (is_review or not (has_work or copying)):
        spared = copying if is_review else evacuation.tries
        evacuation.waiting = deque(blob for blob in usage.sole_blobs(state, node) if blob not in spared)
    takers = _takers(state) if evacuation.waiting else []
    while takers and evacuation.waiting and len(copying) < MOST_COPIES:
        blob = evacuation.waiting.popleft()
        if blob in node.blobs and not usage.has_lasting_copy(state, blob, node):
            # They take turns, and a blob that one has refused goes to the next.
            turn = evacuation.tries[blob] = evacuation.tries.get(blob, len(evacuation.tries)) + 1
            copying[blob] = takers[turn % len(takers)]
            state.tell_agent(copying[blob], messages.CopyBlob(blob))


def _takers(state: State) -> list[Node]:
    staying = (node for node in state.nodes_by_number.values() if not node.drain_reason)
    return [node for node in staying if node.spec.id not in state.awaited_nodes]
