"""Waiting requests, kept by shape, and the nodes that each may use."""

from collections import Counter

from aliquot._control.state.priorities import terms_of
from aliquot._control.state.records import Group, Job, Pool, Queue, Request
from aliquot._control.state.state import State
from aliquot._control.state.waitlist import Measure, Scope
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
    key = _group_key(request) if isinstance(request, Group) else needs
    queue = pool.queues.get(key)
    if queue is None:
        shape = None if needs is None else shape_of(state, needs)
        queue = pool.queues[key] = Queue(key, needs, shape, priority=terms_of(request).priority)
    queue.requests[request] = None
    request.queue = queue
    if keep_age:
        queue.requests.move_to_end(request, last=queue.head.age < request.age)
    else:
        request.age, request.since = next(state.numbers), state.now
    if keep_age or len(queue.requests) == 1:  # The queue's age may have changed.
        pool.waitlist.wake(queue)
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
        request.pool.waitlist.remove(queue)
    else:
        request.pool.waitlist.wake(queue)
    state.unsettled[request.pool] = None  # It may have been holding room back.


def minimums(queue: Queue) -> list[tuple[Measure, int]]:
    """What the pool must have at least, or the queue's requests cannot fit."""
    if queue.minimums is None:
        # CPUs come last: they change hands most often, so a queue had better be known as short of another.
        queue.minimums = sorted(_minimums(queue).items(), key=lambda pair: pair[0].resource == "CPU")
    return queue.minimums


def least_on_a_gainer(queue: Queue) -> tuple[Measure, int] | None:
    """A request that does not fit can come to fit only on a node that gains, and needs this much there."""
    request = queue.head
    shapes = set(request.shapes) if isinstance(request, Group) else {queue.shape}
    parts = [shape.amounts for shape in shapes if shape is not None and shape.amounts] or [{}]
    common = [name for name in parts[0] if all(name in part for part in parts)]
    if request.pool.group is not None or not common:
        return None
    rarest = min(common, key=lambda name: (name == "memory", name == "CPU", name != "GPU", name))
    return Measure(rarest, Scope.ONE_GAINER), min(part[rarest] for part in parts)


def resources_of(request: Request) -> set[str]:
    if isinstance(request, Group):
        return {name for bundle in set(request.spec.bundles) for name, _ in bundle}
    assert request.queue is not None and request.queue.shape is not None
    return set(request.queue.shape.amounts)


def _minimums(queue: Queue) -> dict[Measure, int]:
    request = queue.head
    if not isinstance(request, Group):
        assert queue.needs is not None and queue.shape is not None
        group = request.pool.group
        waived = "CPU" if queue.needs.default_cpu and group and group.waives_cpu else ""
        return {
            Measure(name, Scope.ONE_PLACE): units
            for name, units in queue.shape.amounts.items()
            if name != waived
        }
    least: Counter[Measure] = Counter()
    if request.inside.number is None:  # Otherwise it needs only the bundles that it has lost.
        for shape, count in Counter(request.shapes).items():
            for name, units in shape.amounts.items():
                least[Measure(name, Scope.ONE_PLACE)] = max(least[Measure(name, Scope.ONE_PLACE)], units)
                least[Measure(name, Scope.WHOLE_POOL)] += count * units
    return least


def _group_key(group: Group) -> object:
    """Equal groups share a queue. One that has lost bundles waits alone."""
    spec = group.spec
    if group.inside.number is not None:
        return group
    return spec.strategy, spec.bundles, spec.selectors, spec.priority


def shape_of(state: State, needs: Needs) -> Shape:
    """What is charged to a node or a bundle: for an actor that spans bundles, its part of each."""
    parts = len(needs.bundles) or 1
    return checked_shape(state, {name: units // parts for name, units in needs.amounts}, needs.default_cpu)


def checked_shape(state: State, amounts: dict[str, int], default_cpu: bool = False) -> Shape:
    try:
        return state.ledger.shape(amounts, default_cpu)
    except (TypeError, ValueError) as error:
        raise FrameError(str(error)) from None


def bundle_of(needs: Needs) -> int:
    return needs.bundles[0] if needs.bundles else -1


def allowed_nodes(state: State, queue: Queue) -> NodeSet | None:
    """None allows every node."""
    assert queue.needs is not None
    return _node_set(state, *_terms(state, queue.needs, queue.head.pool))


def nodes_to_try(state: State, queue: Queue) -> list[NodeSet | None]:
    """Those that the request prefers, best first, and last all that it allows."""
    needs = queue.needs
    assert needs is not None
    if not (needs.preferred or needs.near or needs.spills):
        return [allowed_nodes(state, queue)]
    selector, node, on_cpu_node = _terms(state, needs, queue.head.pool)
    choices = [(selector + needs.preferred, node)] if needs.preferred else []
    favourite = needs.node if needs.spills else needs.near
    if favourite in state.nodes and not node:
        choices.insert(0, (selector + needs.preferred, favourite))
    return [_node_set(state, *choice, on_cpu_node) for choice in (*choices, (selector, node))]


def selector_in_force(state: State, needs: Needs, pool: Pool) -> Selector:
    return _terms(state, needs, pool)[0]


def _terms(state: State, needs: Needs, pool: Pool) -> tuple[Selector, str, bool]:
    """The first of the request's alternatives that the pool could ever meet, or else the mildest."""
    on_cpu_node = needs.on_cpu_node and pool.group is None
    if needs.soft and needs.spills:
        needs = needs._replace(node="", soft=False)
    if needs.soft or needs.fallbacks:
        shape = shape_of(state, needs)
        for selector in (needs.selector, *needs.fallbacks):
            for node in (needs.node, "") if needs.soft else (needs.node,):
                nodes = _node_set(state, selector, node, on_cpu_node)
                if state.ledger.could_ever_fit(shape, pool.number or CLUSTER, -1, nodes):
                    return selector, node, on_cpu_node
    return needs.selector, "" if needs.soft else needs.node, on_cpu_node


def bundle_nodes(state: State, group: Group) -> list[NodeSet | None] | None:
    return [_node_set(state, selector, "", False) for selector in group.spec.selectors] or None


def _node_set(state: State, selector: Selector, node_id: str, on_cpu_node: bool) -> NodeSet | None:
    if not (selector or node_id or on_cpu_node):
        return None
    key = (selector, node_id, on_cpu_node)
    if key not in state.node_sets:
        state.node_sets[key] = NodeSet(
            node.number
            for node in state.nodes_by_number.values()
            if node_id in ("", node.spec.id)
            and all(matches({label: wanted}, node.spec.labels) for label, wanted in selector)
            and (not on_cpu_node or node.spec.amounts.get("CPU"))
        )
    return state.node_sets[key]
