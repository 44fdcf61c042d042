"""Waiting requests, kept by shape, and the nodes that each may use."""

from aliquot._control.state.records import Group, Job, Pool, Queue, Request
from aliquot._control.state.state import State
from aliquot._core import CLUSTER, FrameError, NodeSet, Shape
from aliquot._labels import matches
from aliquot._wire.specs import Needs, Selector


def pool_for(state: State, job: Job, group: int) -> Pool | None:
    """Where a job's request is charged, or None if that group was removed."""
    if not group:
        return None if job.pool.removed else job.pool
    return state.groups[group].inside if group in state.groups else None


def check_needs(state: State, needs: Needs) -> None:
    """The API lets none of this through. Later, in a pass over the queues, it would fail for everyone."""
    shape_of(state, needs)
    if needs.group and needs.group not in state.groups:
        return  # It was removed, which the caller is about to hear.
    count = len(state.groups[needs.group].shapes) if needs.group else 0
    if not all(0 <= bundle < count for bundle in needs.bundles):
        raise FrameError(f"A request names the bundles {needs.bundles}, which its group lacks.")


def enqueue(state: State, request: Request, needs: Needs | None, keep_age: bool = False) -> None:
    pool = request.pool
    key = request if needs is None else needs
    queue = pool.queues.get(key)
    if queue is None:
        queue = pool.queues[key] = Queue(key, needs, None if needs is None else shape_of(state, needs))
    queue.requests[request] = None
    request.queue = queue
    if keep_age:
        queue.requests.move_to_end(request, last=queue.head.age < request.age)
    else:
        request.age, request.since = next(state.numbers), state.now
    state.unsettled[pool] = None
    if not request.warned:
        state.review_soon()


def dequeue(state: State, request: Request) -> None:
    queue, request.queue = request.queue, None
    if queue is None:
        return
    del queue.requests[request]
    if not queue.requests:
        del request.pool.queues[queue.key]
    state.unsettled[request.pool] = None  # It may have been holding room back.


def shape_of(state: State, needs: Needs) -> Shape:
    """What is charged to a node or a bundle: for an actor that spans bundles, its part of each."""
    parts = len(needs.bundles) or 1
    return state.ledger.shape({name: units // parts for name, units in needs.amounts}, needs.default_cpu)


def bundle_of(needs: Needs) -> int:
    return needs.bundles[0] if needs.bundles else -1


def allowed_nodes(state: State, queue: Queue) -> NodeSet | None:
    needs, pool = queue.needs, queue.head.pool
    assert needs is not None and queue.shape is not None
    on_cpu_node = needs.on_cpu_node and pool.group is None
    nodes = _node_set(state, needs.selector, needs.node, on_cpu_node)
    if needs.soft and not state.ledger.could_ever_fit(queue.shape, pool.number or CLUSTER, -1, nodes):
        return _node_set(state, needs.selector, "", on_cpu_node)
    return nodes


def bundle_nodes(state: State, group: Group) -> list[NodeSet | None] | None:
    return [_node_set(state, selector, "", False) for selector in group.spec.selectors] or None


def _node_set(state: State, selector: Selector, node_id: str, on_cpu_node: bool) -> NodeSet | None:
    if not (selector or node_id or on_cpu_node):
        return None
    key = (selector, node_id, on_cpu_node)
    if key not in state.node_sets:
        wanted = dict(selector)
        state.node_sets[key] = NodeSet(
            node.number
            for node in state.nodes_by_number.values()
            if node_id in ("", node.spec.id)
            and matches(wanted, node.spec.labels)
            and (not on_cpu_node or node.spec.amounts.get("CPU"))
        )
    return state.node_sets[key]
