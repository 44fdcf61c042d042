"""Takes shares from preemptible work, for waiting requests of higher priority.

A victim is told, and is killed when its grace period is over. Its share then passes on as any other does.
Nothing records whom it made way for. Each pass of the scheduler works that out again, counting first on
the holders that are leaving anyway, so a request that is cancelled or served elsewhere leaves no trace.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import islice

from aliquot._control.state import queues
from aliquot._control.state.priorities import Holder, is_leaving
from aliquot._control.state.records import Client, Group, GroupState, Lane, Pool, Queue, Request, Worker
from aliquot._control.state.state import State
from aliquot._control.work import devices, groups, nesting, workers
from aliquot._core import GPU_MEMORY
from aliquot._wire import messages

_LEAVING = float("-inf")  # As a priority.


def evict(state: State, worker: Worker, grace_period: float) -> None:
    """End a worker, at no cost in retries or restarts. The calls that it has begun may finish in time."""
    if worker.ending:
        return
    if worker.lease is None and worker.actor is None:
        workers.kill(state, worker)
        return
    worker.preempted = True
    workers.mark_ending(state, worker)
    if worker.lease is not None:
        state.tell(worker, messages.EndLease(worker.lease.id, True))
    state.tell(worker, messages.Preempt(grace_period))
    state.tell_agent(worker.node, messages.KillWorker(worker.id, grace_period))


def vacate(state: State, group: Group, grace_period: float) -> None:
    """Evict all the work in a group. Nothing more starts there until it has been reserved again."""
    if group.vacating or group.inside.number is None:
        return
    group.vacating, group.state = True, GroupState.RESCHEDULING
    state.changed(group)
    queues.dequeue(state, group)
    for worker in list(group.inside.holders.values()):
        evict(state, worker, grace_period)
    for user in group.inside.users:
        if isinstance(user, Group):
            vacate(state, user, grace_period)
    state.unsettled[group.inside] = None


def requeue_if_empty(state: State, group: Group) -> None:
    """A vacating group gives its bundles back, and asks for them again from its old place in line."""
    if group.inside.holders or group.inside.reservations:
        return
    groups.give_back(state, group)
    group.vacating = group.warned = False
    group.preemptions += 1
    state.changed(group)
    group.pool.waitlist.wake_all()
    queues.enqueue(state, group, None, keep_age=True)


class Claims:
    """What the waiting requests that outrank a preemptible holder count on, during one pass."""

    def __init__(self, state: State, pool: Pool, number: int) -> None:
        self._state, self._ledger, self._pool, self._number = state, state.ledger, pool, number
        self._lowest = min(pool.preemptible)
        self._held: list[int] = []  # The parts of the claimed places that are free already.
        self._of_groups: list[tuple[Group, list[int]]] = []  # A group cannot hold such parts.
        self.any_made = self.any_evicted = self.any_dequeued = False

    def outranks(self, queue: Queue) -> bool:
        return queue.priority > self._lowest

    def make(self, queue: Queue) -> None:
        """Find room for as many of the queue's requests as preemption can serve."""
        served = 0
        for request in list(queue.requests):
            if isinstance(request, Lane) and nesting.must_wait(request):
                continue
            served -= request.waiting if isinstance(request, Lane) else 1
            while served < 0:
                if not (victims := self._victims_for(queue, request)):
                    return
                served += self._room_for(queue, victims)
                self._claim(queue, request, victims)

    def shuts_out_a_group(self) -> bool:
        """Whether the latest grant took room that a group counts on."""
        return not all(groups.could_reserve(self._state, *claim) for claim in self._of_groups)

    def release(self) -> None:
        for grant in self._held:
            self._ledger.release(grant)

    @cached_property
    def _unclaimed(self) -> dict[Holder, tuple[float, float]]:
        """Each one's priority and grace period. Those that are leaving come first, then the least senior."""
        pool = self._pool
        removed = (group for group in self._state.removed_groups.values() if group.inside.number is not None)
        leaving: list[Holder] = [*pool.ending.values(), *pool.kept.values()]
        leaving += (group for group in removed if group.pool is pool)
        leaving += (each for level in pool.preemptible.values() for each in level if is_leaving(each))
        found = dict.fromkeys(leaving, (_LEAVING, 0.0))
        for priority in sorted(pool.preemptible):
            for holder, grace_period in reversed(pool.preemptible[priority].items()):
                found.setdefault(holder, (priority, grace_period))
        return found

    def _candidates(self, queue: Queue, request: Request) -> Iterator[Holder]:
        spared = _ancestors(request)
        for holder, (priority, _) in self._unclaimed.items():
            if priority >= queue.priority:
                return
            is_reused = (
                priority == _LEAVING and isinstance(holder, Worker) and holder.lease and not holder.ending
            )
            if not (is_reused or holder in spared):
                yield holder

    def _victims_for(self, queue: Queue, request: Request) -> list[Holder]:
        """The first few candidates are usually enough, and a cluster can have very many."""
        fits, count = partial(self._fits_without, queue, request), 16
        if fits([]):
            return []  # It only gives way to a request that is ahead of it.
        while not fits(candidates := list(islice(self._candidates(queue, request), count))):
            if len(candidates) < count:
                return []
            count *= 16
        return _fewest(fits, [], candidates)

    def _fits_without(self, queue: Queue, request: Request, holders: list[Holder]) -> bool:
        grants = _grants_of(holders)
        if isinstance(request, Group):
            return groups.could_reserve(self._state, request, grants)
        assert queue.needs is not None and queue.shape is not None
        nodes = queues.allowed_nodes(self._state, queue)
        return all(
            self._ledger.fit_after(queue.shape, self._number, bundle, nodes, grants) is not None
            for bundle in queue.needs.bundles or (-1,)
        )

    def _room_for(self, queue: Queue, victims: list[Holder]) -> int:
        """For how many of the queue's requests these make room. If that is too hopeful, more go later."""
        if queue.needs is None or queue.shape is None or len(queue.needs.bundles) > 1:
            return 1
        freed: Counter[str] = Counter()
        for victim in victims:
            for part in self._parts_of(victim):
                freed.update(part)
        wanted = {name: units for name, units in queue.shape.amounts.items() if name in freed}
        lacking = [
            name for name in wanted if self._ledger.supply(self._number, name, False)[0] < wanted[name]
        ]
        return max(1, min((freed[name] // wanted[name] for name in lacking or wanted), default=1))

    def _parts_of(self, holder: Holder) -> Iterator[dict[str, int]]:
        """What it holds, with its shares of GPUs also in bytes."""
        ledger, nodes = self._ledger, self._state.nodes_by_number
        if isinstance(holder, Worker):
            for grant in holder.grants:
                yield ledger.grant_amounts(grant)
                yield {GPU_MEMORY: devices.memory_of(holder.node, ledger.grant_devices(grant))}
        elif (number := holder.inside.number) is not None:
            for index in holder.indices:
                if node := nodes.get(ledger.bundle_node(number, index)):
                    shares = ((device, owned) for device, owned, _ in ledger.devices(number, index))
                    yield ledger.total(number, index) | {GPU_MEMORY: devices.memory_of(node, shares)}

    def _claim(self, queue: Queue, request: Request, victims: list[Holder]) -> None:
        self.any_made, grants = True, _grants_of(victims)
        if isinstance(request, Group):
            self._of_groups.append((request, grants))
        else:
            assert queue.needs is not None and queue.shape is not None
            nodes = queues.allowed_nodes(self._state, queue)
            for bundle in queue.needs.bundles or (-1,):
                if held := self._ledger.hold_back(queue.shape, self._number, bundle, nodes, grants):
                    self._held.append(held)
        for victim in victims:
            _, grace_period = self._unclaimed.pop(victim)
            if is_leaving(victim):
                continue
            self.any_evicted = True
            if isinstance(victim, Group):
                self.any_dequeued |= victim.queue is not None  # It was waiting for more bundles.
                vacate(self._state, victim, grace_period)
            else:
                evict(self._state, victim, grace_period)


def _grants_of(holders: Iterable[Holder]) -> list[int]:
    """The ledger takes a group's number, negated, for all its bundles."""
    grants: list[int] = []
    for holder in holders:
        if isinstance(holder, Worker):
            grants += holder.grants
        elif holder.inside.number is not None:
            grants.append(-holder.inside.number)
    return grants


def _ancestors(request: Request) -> set[Holder]:
    """Those whose end would end the request too. They would start again, and ask again, for ever."""
    found: set[Holder] = set()
    client: Client | None = request.client
    while isinstance(client, Worker) and client not in found:
        found.add(client)
        pool = client.pool
        while pool is not None and pool.group is not None:
            found.add(pool.group)
            pool = pool.group.pool
        client = client.parent
    return found


def _fewest(fits: Callable[[list[Holder]], bool], chosen: list[Holder], enough: list[Holder]) -> list[Holder]:
    """A part of `enough` that makes room together with `chosen`, with none to spare and the earliest first.

    This is Junker's QuickXplain. `chosen` alone must not be enough.
    """
    if len(enough) == 1:
        return enough
    early, late = enough[: len(enough) // 2], enough[len(enough) // 2 :]
    if fits(chosen + early):
        return _fewest(fits, chosen, early)
    late = _fewest(fits, chosen + early, late)
    return late if fits(chosen + late) else _fewest(fits, chosen + late, early) + late
