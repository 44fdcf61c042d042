"""Grants the oldest request that fits, and makes way for the oldest that does not."""

import heapq

from aliquot._control.state import queues
from aliquot._control.state.records import Actor, Group, Lane, Pool, Queue, Request, Worker
from aliquot._control.state.state import State
from aliquot._control.work import actors, groups, leases, workers
from aliquot._core import NodeSet
from aliquot._wire.payloads import failure


def settle_pool(state: State, pool: Pool) -> None:
    if pool.removed:
        groups.give_back_if_empty(state, pool)
    elif pool.queues and pool.number is not None:
        _Pass(state, pool, pool.number).run()
    state.unsettled.pop(pool, None)  # The pass saw its own changes.


class _Pass:
    """One walk over a pool's queues, oldest first."""

    def __init__(self, state: State, pool: Pool, number: int) -> None:
        self.state, self.ledger, self.pool, self.number = state, state.ledger, pool, number
        self.starved: Request | None = None  # The one request that may hold room back.
        self.held_back = 0
        self.awaited: list[int] = []  # The grants whose end will let it in.

    def run(self) -> None:
        heap = [(queue.head.age, id(queue), queue) for queue in self.pool.queues.values()]
        heapq.heapify(heap)
        while heap:
            queue = heapq.heappop(heap)[2]
            if not self._place(queue) and not self._refuse_if_hopeless(queue):
                self._make_way(queue)
            elif remaining := self.pool.queues.get(queue.key):
                heapq.heappush(heap, (remaining.head.age, id(remaining), remaining))
        if self.held_back:
            self.ledger.release(self.held_back)

    def _place(self, queue: Queue) -> bool:
        request = queue.head
        if isinstance(request, Group):
            return self._place_group(request)
        if (
            isinstance(request, Lane)
            and self.starved is None
            and leases.reuse_kept_worker(self.state, request)
        ):
            return True
        grants = self._grant(queue)
        if not grants:
            return False
        if isinstance(request, Lane):
            leases.begin(self.state, request, grants[0])
        elif isinstance(request, Actor):
            actors.begin(self.state, request, grants)
        return True

    def _place_group(self, group: Group) -> bool:
        is_new = group.inside.number is None
        if not groups.try_reserve(self.state, group):
            return False
        if is_new and self._starved_group_is_shut_out():
            groups.give_back(self.state, group)
            return False
        groups.announce(self.state, group)
        return True

    def _grant(self, queue: Queue) -> list[int]:
        prefer = self._preferred_node(queue)
        for nodes in queues.nodes_to_try(self.state, queue):
            if grants := self._grant_among(queue, nodes, prefer):
                return grants
        return []

    def _grant_among(self, queue: Queue, nodes: NodeSet | None, prefer: int) -> list[int]:
        assert queue.needs is not None and queue.shape is not None
        grants = []
        for bundle in queue.needs.bundles or (-1,):
            grants.append(self.ledger.grant(queue.shape, self.number, bundle, nodes, prefer))
            if not grants[-1]:
                break
        fits = all(grants) and len({self.ledger.grant_node(grant) for grant in grants}) == 1
        if fits and not self._starved_group_is_shut_out():
            return grants
        for grant in filter(None, grants):
            self.ledger.release(grant)
        return []

    def _preferred_node(self, queue: Queue) -> int:
        assert queue.needs is not None
        if queue.needs.spread:
            numbers = list(self.state.nodes_by_number) or [-1]
            self.state.spread_turn += 1
            return numbers[self.state.spread_turn % len(numbers)]
        home = queue.head.client.node
        return home.number if isinstance(queue.head, Lane) and not home.death else -1

    def _starved_group_is_shut_out(self) -> bool:
        """A group cannot hold back part of its room, so each younger grant is checked against it."""
        starved = self.starved
        return isinstance(starved, Group) and not groups.could_reserve(self.state, starved, self.awaited)

    def _refuse_if_hopeless(self, queue: Queue) -> bool:
        request = queue.head
        reason = self._hopeless_because(queue)
        if reason and isinstance(request, Lane):
            text = f"The task {request.name} can never run: {reason}."
            leases.close_lane(self.state, request, failure("TaskUnschedulableError", text))
        elif reason and isinstance(request, Actor):
            text = f"The actor {request.name} can never start: {reason}."
            actors.end(self.state, request, actors.failure_of(request, "ActorUnschedulableError", text))
        return bool(reason)

    def _hopeless_because(self, queue: Queue) -> str:
        """Only what no new node could cure."""
        needs = queue.needs
        if needs is None or queue.shape is None:
            return ""
        if needs.node and not needs.soft:
            if needs.node not in self.state.nodes:
                return f"it is bound to the node {needs.node}, which is not in the cluster"
            nodes = queues.allowed_nodes(self.state, queue)
            if not self.ledger.could_ever_fit(queue.shape, self.number, -1, nodes):
                return f"it is bound to the node {needs.node}, which is too small or has the wrong labels"
        if len({self.ledger.bundle_node(self.number, bundle) for bundle in needs.bundles} - {-1}) > 1:
            return f"it spans the bundles {list(needs.bundles)}, which are not on one node"
        return ""

    def _make_way(self, queue: Queue) -> None:
        """If the request will fit once running tasks end, see that they do end and that it is next."""
        ending, kept, running = self._transient_holders()
        awaited = _grants_of(ending + kept + running)
        if not awaited or self._fit_after(queue, awaited) is None:
            return
        evicted = self._fit_after(queue, _grants_of(ending + kept)) if ending or kept else None
        for worker in kept:
            if evicted is not None and worker.grants[0] in evicted:
                workers.kill(self.state, worker)
        alone = queue.head if len(queue.requests) == 1 else None  # A lane need not make way for itself.
        for worker in running:
            if worker.lease is not None and worker.lease.lane is not alone:
                leases.ask_to_make_way(self.state, worker.lease)
        if self.starved is None:
            self._hold_back(queue, awaited)

    def _hold_back(self, queue: Queue, awaited: list[int]) -> None:
        self.starved, self.awaited = queue.head, awaited
        if queue.needs is not None and queue.shape is not None and len(self.pool.queues) > 1:
            bundle, nodes = self._short_bundle(queue), queues.allowed_nodes(self.state, queue)
            self.held_back = self.ledger.hold_back(queue.shape, self.number, bundle, nodes, awaited)

    def _transient_holders(self) -> tuple[list[Worker], list[Worker], list[Worker]]:
        ending, kept, running = [], [], []
        for worker in self.pool.transient.values():
            if worker.ending:
                ending.append(worker)
            elif worker.idle_since is not None:
                kept.append(worker)
            elif not worker.blocked:
                running.append(worker)
        return ending, kept, running

    def _fit_after(self, queue: Queue, grants: list[int]) -> list[int] | None:
        request = queue.head
        if isinstance(request, Group):
            return grants if groups.could_reserve(self.state, request, grants) else None
        assert queue.shape is not None
        nodes = queues.allowed_nodes(self.state, queue)
        return self.ledger.fit_after(queue.shape, self.number, self._short_bundle(queue), nodes, grants)

    def _short_bundle(self, queue: Queue) -> int:
        """The bundle to make room in. An actor that spans several gets it in one after another."""
        assert queue.needs is not None and queue.shape is not None
        for bundle in queue.needs.bundles[1:]:
            if self.ledger.fit_after(queue.shape, self.number, bundle, None, ()) is None:
                return bundle
        return queues.bundle_of(queue.needs)


def _grants_of(holders: list[Worker]) -> list[int]:
    return [grant for worker in holders for grant in worker.grants]
