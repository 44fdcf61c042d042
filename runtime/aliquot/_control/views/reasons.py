"""Why a request waits, and what would let it start. Warnings, `explain` and `status` all say it from here."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from aliquot._control.state import priorities, queues
from aliquot._control.state.records import Actor, Group, GroupState, Lane, Pool, Queue, Request, Worker
from aliquot._control.state.state import State
from aliquot._control.views import deadlocks, faults
from aliquot._control.views.shortages import PoolUsage, Reason
from aliquot._control.work import groups
from aliquot._core import GPU_MEMORY, WHOLE, NodeSet, Shape, to_units
from aliquot._gpu_memory import OPTION, as_asked
from aliquot._labels import matches
from aliquot._wire.specs import Selector
from aliquot._wording import amount, amounts, counted, series

_ADD_A_NODE = "Ask for less, or add a node that has it."


def kind_of(request: Request) -> str:
    return (
        "placement group" if isinstance(request, Group) else "actor" if isinstance(request, Actor) else "task"
    )


class Reasons:
    """Reasons at one moment: use it before the state changes.

    The controller knows a task's worker by the first call that waited for it. `running` gives better
    names, by worker, and `tasks_named` collects the workers for which one would be used.
    """

    def __init__(self, state: State, running: Mapping[int, str] | None = None) -> None:
        self._state, self._ledger, self._running = state, state.ledger, running or {}
        self._usages: dict[Pool, PoolUsage] = {}
        self._impossible: dict[Queue, Reason | None] = {}
        self._stuck: dict[Pool, dict[Worker, None]] = {}
        self._in_turn: dict[Pool, list[Queue]] = {}
        self.tasks_named: dict[int, Worker] = {}

    def of(self, request: Request) -> Reason:
        queue, outer = request.queue, request.pool.group
        if isinstance(request, Group) and request.vacating:
            return Reason(
                "is being preempted, and asks for its bundles again once the work in them has ended",
                "Give it a higher priority, or do not make it preemptible.",
            )
        if outer is not None and self._is_held_up(request, outer):
            cause, fix, lasting = self.of(outer)
            return Reason(f"waits for its placement group {outer.name}, which {cause}", fix, lasting)
        if isinstance(request, Lane) and request.deferred_by is not None:
            return Reason(
                "waits for its job's blocked tasks to end, because each of them keeps a process",
                "If none ends, more are let in within seconds. Tasks with a smaller num_cpus count for less.",
            )
        if queue is None or request.pool.number is None:
            starting = isinstance(request, Lane) and request.starting
            return Reason("waits for its workers to start" if starting else "is about to get a worker")
        if short := faults.short_bundle(self._state, queue):
            return short
        reason = self.lasting(request) or self._with_precedence(request, queue, self._passing(queue))
        if node_type := self.awaited_node(queue):
            return Reason(
                f"waits for a node of type {node_type}, which is still starting: it {reason.cause}",
                "`aliquot status` shows the autoscaler's progress.",
            )
        return reason

    def lasting(self, request: Request) -> Reason | None:
        """The reason, if the request would still wait after all other work had ended."""
        queue = request.queue
        assert queue is not None
        if queue not in self._impossible:
            self._impossible[queue] = reason = self._never_fits(queue)
            if reason is not None:
                reason = faults.with_drains(self._state, queue, reason)
                self._impossible[queue] = faults.with_failures(self._state, queue, reason)
        return self._impossible[queue] or self._held_by_ancestors(queue, request)

    def awaited_node(self, queue: Queue) -> str:
        """The type of a node that the autoscaler has launched, and that has room for some of the request."""
        request, starting = queue.head, self._state.plan and self._state.plan["starting"]
        if (
            not starting
            or request.pool.group is not None
            or (queue.needs and queue.needs.node and not queue.needs.soft)
        ):
            return ""
        wants = {(tuple(shape.amounts.items()), selector) for shape, selector in _wants(queue)}
        for node in starting:
            offer = {name: to_units(count, name) for name, count in node["resources"].items()}
            offer[GPU_MEMORY] = offer.get(OPTION, 0)
            for needed, selector in wants:
                if matches(dict(selector), node["labels"]) and _covers(offer, needed):
                    return node["type"]
        return ""

    def describe(self, holder: Worker | Group) -> str:
        if isinstance(holder, Group):
            fate = "removed" if holder.state is GroupState.REMOVED else "preempted" * holder.vacating
            return f"the placement group {holder.name}" + (fate and f" ({fate}, and emptying)")
        where = f"pid {holder.pid}" if holder.pid else "starting"
        where += ", preempted" if holder.preempted else ", exiting" * holder.ending
        if holder.actor is not None:
            return f"the actor {holder.actor.spec.name or holder.label} ({where})"
        self.tasks_named[holder.id] = holder
        return f"the task {self._running.get(holder.id) or holder.label} ({where})"

    def _is_held_up(self, request: Request, outer: Group) -> bool:
        return outer.vacating or (outer.queue is not None and groups.holds_up(self._state, outer, request))

    def _usage(self, pool: Pool) -> PoolUsage:
        if pool not in self._usages:
            self._usages[pool] = PoolUsage(self._state, pool, self.describe)
        return self._usages[pool]

    def _never_fits(self, queue: Queue) -> Reason | None:
        request, number = queue.head, queue.head.pool.number
        assert number is not None
        if isinstance(request, Group):
            return self._group_never_fits(request, number)
        assert queue.needs is not None and queue.shape is not None
        bundle, nodes = queues.bundle_of(queue.needs), queues.allowed_nodes(self._state, queue)
        if self._ledger.could_ever_fit(queue.shape, number, bundle, nodes):
            return None
        needed = queue.shape.amounts or ({"CPU": WHOLE} if queue.needs.on_cpu_node else {})
        reason = self._no_such_place(request.pool, needed, queue.needs.selector, bundle, "")
        if queue.needs.fallbacks:
            return reason._replace(cause=f"{reason.cause}; none of its fallbacks fits a node either")
        return reason

    def _group_never_fits(self, group: Group, number: int) -> Reason | None:
        selections = queues.bundle_nodes(self._state, group)
        if self._ledger.could_reserve(group.shapes, group.spec.strategy, number, selections, None):
            return self._outgrows_its_node(group)
        reason = self._group_too_large(group, number)
        if group.inside.number is not None and group.first_new:
            return reason._replace(fix=f"{reason.fix} To give up its new bundles, use remove_bundles().")
        return reason

    def _group_too_large(self, group: Group, number: int) -> Reason:
        spec, selections = group.spec, queues.bundle_nodes(self._state, group)
        for index, shape, nodes in _distinct_bundles(group, selections, group.indices):
            if not self._ledger.could_ever_fit(shape, number, -1, nodes):
                selector = spec.selectors[index] if spec.selectors else ()
                return self._no_such_place(
                    group.pool, shape.amounts, selector, -1, f" for its bundle {index}"
                )
        usage, needed, count = self._usage(group.pool), _sum(group.shapes), len(group.indices)
        if spec.strategy == "STRICT_SPREAD" and count > (nodes_there := len(set(usage.members.values()))):
            cause = f"needs {count} nodes for STRICT_SPREAD, but can reach only {nodes_there}"
            return Reason(cause, "Use SPREAD, or add nodes.", lasting=True)
        there = [(name, sum(total.get(name, 0) for total in usage.totals.values())) for name in needed]
        return Reason(
            f"needs {amounts(needed.items())} for its {count} bundles by {spec.strategy}, "
            f"which {counted(len(usage.members), usage.unit)} with {amounts(there)} in all cannot hold",
            "Ask for less, choose another strategy, or add nodes.",
            lasting=True,
        )

    def _outgrows_its_node(self, group: Group) -> Reason | None:
        """Some node could hold the whole group. But under STRICT_PACK, new bundles must join the others."""
        state = self._state
        if group.spec.strategy != "STRICT_PACK" or not group.first_new:
            return None
        hosts = groups.nodes_left(state, group, groups.missing_bundles(state, group))
        shapes, strategy, number, _ = groups.terms_for(state, group, group.indices)
        if not hosts or self._ledger.could_reserve(
            shapes, strategy, number, [NodeSet(hosts)] * len(shapes), None
        ):
            return None
        return Reason(
            f"needs {amounts(_sum(shapes).items())} with its new bundles, and STRICT_PACK keeps it on a node "
            f"that has less",
            "Take them away again with remove_bundles(), and make a new group.",
            lasting=True,
        )

    def _no_such_place(
        self, pool: Pool, needed: Mapping[str, int], selector: Selector, bundle: int, purpose: str
    ) -> Reason:
        usage, wanted = self._usage(pool), dict(selector)
        places = _places(usage, {}, None, bundle)
        labelled = [place for place in places if matches(wanted, usage.members[place].spec.labels)]
        if selector and not labelled:
            seen = {
                f"{key}={value}"
                for key in wanted
                for place in places
                if (value := usage.members[place].spec.labels.get(key)) is not None
            }
            others = f" (there is {series(sorted(seen))})" if seen else ""
            fix = "Change the label selector, or add a node with such labels."
            return Reason(
                f"needs a node with the labels {wanted}{purpose}, and no node has them{others}", fix, True
            )
        if reason := usage.no_such_gpu(needed, labelled, purpose):
            return reason
        kind = f"{usage.unit} with the labels {wanted}" if selector else usage.unit
        most = {
            name: max((usage.totals[place].get(name, 0) for place in labelled), default=0) for name in needed
        }
        short = [name for name in needed if needed[name] > most[name]]
        if not short:
            lack = f"no one {kind} has all of that"
        elif most[short[0]]:
            lack = f"no {kind} has more than {amount(short[0], most[short[0]])}"
        else:
            lack = f"no {kind} has any {short[0] if short[0] in ('CPU', 'GPU') else repr(short[0])}"
        fix = _ADD_A_NODE if pool.group is None else "Ask for less, or reserve larger bundles."
        within = "" if bundle < 0 else f" in bundle {bundle}"
        if bundle >= 0 and short:
            lack = f"that bundle has {amount(short[0], most[short[0]])}"
        return Reason(f"needs {amounts(needed.items())}{purpose}{within}, but {lack}", fix, lasting=True)

    def _held_by_ancestors(self, queue: Queue, request: Request) -> Reason | None:
        state, pool, waiting = self._state, request.pool, deadlocks.blocked_ancestors(request)
        if not waiting or queue.needs is None or not deadlocks.fits_beside(state, queue, ()):
            return None
        whom = "its own blocked ancestor"
        if deadlocks.fits_beside(state, queue, waiting):
            if pool not in self._stuck:
                self._stuck[pool] = deadlocks.stuck_workers(state, pool)
            if deadlocks.fits_beside(state, queue, self._stuck[pool]):
                return None
            whom += ", and by other work that is blocked in the same way"
        names = series([self.describe(worker) for worker in waiting])
        return Reason(
            f"needs {amounts(queue.needs.amounts)}, which is held by {names}, {whom}",
            "A waiting task lends only its CPUs, and an actor nothing: have the ancestor ask for less.",
            lasting=True,
        )

    def _passing(self, queue: Queue) -> Reason:
        reason = self._shortage(queue)
        if reason is None:
            whom = "a request of higher priority" if self._outranked_by(queue) else "an older request"
            return Reason(f"has room, which is kept for {whom}", "Its turn comes after that one's.")
        reason = faults.with_failures(self._state, queue, reason)
        if self._fits_once_tasks_end(queue):
            return reason._replace(fix="Its turn comes as running tasks end.")
        return reason

    def _with_precedence(self, request: Request, queue: Queue, reason: Reason) -> Reason:
        cause, fix = reason.cause, reason.fix
        if isinstance(request, Actor | Group) and request.preemptions:
            cause = f"was preempted {counted(request.preemptions, 'time')}, and {cause}"
        if ahead := self._outranked_by(queue):
            cause += (
                f"; with priority {queue.priority}, it is behind the {kind_of(ahead.head)} "
                f"{ahead.head.name}, which has priority {ahead.priority}"
            )
        elif queue.priority:
            cause += f"; it has priority {queue.priority}"
        lower = (level for rank, level in request.pool.preemptible.items() if rank < queue.priority)
        if any(priorities.is_leaving(holder) for level in lower for holder in level):
            fix = "Work of lower priority was preempted, and ends within its grace period."
        elif queue.priority > 0 and not ahead:
            fix += " Priority takes a share only from work that is preemptible."
        return reason._replace(cause=cause, fix=fix)

    def _outranked_by(self, queue: Queue) -> Queue | None:
        """The first queue of higher priority that wants some of the same resources, and could get them."""
        pool = queue.head.pool
        if pool not in self._in_turn:
            self._in_turn[pool] = sorted(pool.queues.values(), key=lambda each: each.turn)
        wanted = queues.resources_of(queue.head)
        for other in takewhile(lambda each: each.priority > queue.priority, self._in_turn[pool]):
            if wanted & queues.resources_of(other.head) and not self.lasting(other.head):
                return other
        return None

    def _fits_once_tasks_end(self, queue: Queue) -> bool:
        request, number = queue.head, queue.head.pool.number
        ending = [grant for worker in request.pool.transient for grant in worker.grants]
        if not ending or number is None:
            return False
        if isinstance(request, Group):
            return groups.could_reserve(self._state, request, ending)
        assert queue.needs is not None and queue.shape is not None
        allowed = queues.allowed_nodes(self._state, queue)
        return all(
            self._ledger.fit_after(queue.shape, number, bundle, allowed, ending) is not None
            for bundle in queue.needs.bundles or (-1,)
        )

    def _shortage(self, queue: Queue) -> Reason | None:
        request, usage = queue.head, self._usage(queue.head.pool)
        if isinstance(request, Group):
            return self._group_shortage(request, usage)
        assert queue.needs is not None and queue.shape is not None
        needed, nodes = dict(queue.shape.amounts), queues.allowed_nodes(self._state, queue)
        for bundle in queue.needs.bundles or (-1,):
            lacking, places = needed, _places(usage, needed, nodes, bundle)
            if queue.needs.default_cpu:  # It is waived only where there is no CPU at all.
                rest = {name: units for name, units in needed.items() if name != "CPU"}
                if waived := [
                    p for p in _places(usage, rest, nodes, bundle) if not usage.totals[p].get("CPU")
                ]:
                    with_cpu = [place for place in places if usage.free[place]["CPU"] >= needed["CPU"]]
                    lacking, places = rest, sorted(waived + with_cpu)
            if reason := usage.shortage(lacking, places):
                return reason
        return None

    def _group_shortage(self, group: Group, usage: PoolUsage) -> Reason | None:
        selections = queues.bundle_nodes(self._state, group)
        missing = groups.next_bundles(self._state, group)
        needed, which = _sum(group.shapes[index] for index in missing), "bundle"
        fix = "A group is reserved whole or not at all: end other work, ask for less, or add a node."
        if group.inside.number is not None and 0 < group.first_new <= missing[0]:
            which = "new bundle"
            fix = "They come all or none: end other work, add a node, or give up with remove_bundles()."
        elif group.inside.number is not None:
            which = "lost bundle"
        bundles = counted(len(missing), which)
        for name in sorted(needed, key=lambda name: name != "GPU"):
            if usage.total_free(name, usage.members) < needed[name]:
                need = amount(name, needed[name])
                return Reason(
                    f"needs {need} for its {bundles}; {usage.what_is_left(name, usage.members)}", fix
                )
        for index, shape, nodes in _distinct_bundles(group, selections, missing):
            places = _places(usage, shape.amounts, nodes, -1)
            if reason := usage.shortage(shape.amounts, places, f" for its bundle {index}"):
                return reason._replace(fix=fix)
        if groups.could_reserve(self._state, group, []):
            return None
        scarce = "GPU" if "GPU" in needed else next(iter(needed))
        return Reason(
            f"needs {amounts(needed.items())} for its {bundles}, which fit one by one but not together by "
            f"{group.spec.strategy}; {usage.what_is_left(scarce, usage.members)}",
            fix,
        )


def _wants(queue: Queue) -> Iterable[tuple[Shape, Selector]]:
    if isinstance(group := queue.head, Group):
        selectors = group.spec.selectors
        return [(group.shapes[index], selectors[index] if selectors else ()) for index in group.indices]
    assert queue.needs is not None and queue.shape is not None
    return [(queue.shape, queue.needs.selector)]


def _distinct_bundles(
    group: Group, selections: Sequence[NodeSet | None] | None, indices: Iterable[int]
) -> list[tuple[int, Shape, NodeSet | None]]:
    """The first bundle of each shape and selector."""
    first: dict[tuple[int, int], tuple[int, Shape, NodeSet | None]] = {}
    for index in indices:
        shape, nodes = group.shapes[index], selections[index] if selections else None
        first.setdefault((id(shape), id(nodes)), (index, shape, nodes))
    return list(first.values())


def _places(usage: PoolUsage, needed: Mapping[str, int], nodes: NodeSet | None, bundle: int) -> list[int]:
    return [
        place
        for place, node in usage.members.items()
        if bundle in (-1, place)
        and not node.drain_reason
        and (nodes is None or node.number in nodes)
        and _covers(usage.totals[place], needed.items())
    ]


def _covers(offer: Mapping[str, int], needed: Iterable[tuple[str, int]]) -> bool:
    return all(offer.get(name, 0) >= units for name, units in needed)


def _sum(shapes: Iterable[Shape]) -> Counter[str]:
    total: Counter[str] = Counter()
    for shape in shapes:
        total.update(as_asked(shape.amounts))
    return total
