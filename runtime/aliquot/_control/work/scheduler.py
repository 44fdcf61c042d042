"""Grants the first request that fits, and makes way for the first that does not.

Higher priority goes first, and among equals the oldest. A pass has the same effects as if it tried every
queue of the pool in that order. It leaves out the queues for which the pool's waitlist shows that nothing
would happen.
"""

import heapq
from collections.abc import Iterator
from itertools import chain, islice

from aliquot._control.state import queues
from aliquot._control.state.records import Actor, Group, Lane, Pool, Queue, Request, Worker
from aliquot._control.state.state import State
from aliquot._control.state.waitlist import Measure, Scope
from aliquot._control.work import actors, devices, groups, leases, nesting, preemption, refusals, workers
from aliquot._core import CLUSTER, NodeSet
from aliquot._wire.specs import Needs


def settle_pool(state: State, pool: Pool) -> None:
    if state.ledger.is_mending:
        devices.mend_bundles(state)
    if pool.removed:
        groups.give_back_if_empty(state, pool)
    elif pool.group is not None and pool.group.vacating:
        preemption.requeue_if_empty(state, pool.group)
    elif pool.queues and pool.number is not None:
        while not (latest := _Pass(state, pool, pool.number)).run():
            pass
        if latest.claims is not None and latest.claims.any_made:  # What was claimed may yet go to others.
            pool.waitlist.wake_all()
    pool.gainers.clear()
    state.unsettled.pop(pool, None)  # The pass saw its own changes.


def _unranked(needs: Needs) -> Needs:
    return needs._replace(priority=0, preemptible=False, grace_period=0.0)


class _Pass:
    """One walk over a pool's queues. "Later" is once the tasks that are not blocked have ended."""

    def __init__(self, state: State, pool: Pool, number: int) -> None:
        self.state, self.ledger, self.pool, self.number = state, state.ledger, pool, number
        self.starved: Queue | None = None  # The first that fits only later. It alone holds room back.
        self.exempt: Request | None = None  # A lane that waits alone need not make way for itself.
        self.awaited: list[int] | None = None  # The grants whose end will let the starved request in.
        self.overtakers: list[int] = []  # The grants of the tasks that were let past a starved group.
        self.failed: dict[Queue, bool] = {}  # For each, whether it is known not to fit later either.
        self.claims = preemption.Claims(state, pool, number) if pool.preemptible else None
        self.still_short: dict[Queue, tuple[Measure, int]] = {}  # These are tried only to make way.

    def run(self) -> bool:
        """Return False if the pass ended workers, and so must begin again: older queues may gain by it."""
        is_whole, claims = True, self.claims
        if claims is not None:  # No amount that is free shows whether preemption would make room.
            for queue in filter(claims.outranks, self.pool.queues.values()):
                self.pool.waitlist.wake(queue)
        for queue in self._queues_in_turn():
            if not (is_whole := self._try(queue)):
                break
        if self.starved is not None:
            leases.ask_to_make_way(self.state, self.pool, self.starved.priority, self.exempt)
        if claims is not None and claims.any_made:
            claims.release()
            return is_whole and not claims.any_evicted
        for queue, is_stuck in self.failed.items():
            self._set_aside(queue, is_stuck and is_whole)
        return is_whole

    # Which queues to try.

    def _queues_in_turn(self) -> Iterator[Queue]:
        waitlist = self.pool.waitlist
        awake = [(queue.turn, id(queue), queue) for queue in waitlist.awake]
        heapq.heapify(awake)
        covered = waitlist.oldest_covered(self._useful_supply)
        while awake or covered:
            if covered and not (awake and awake[0][0] < covered.turn):
                queue = covered
                measure, amount = waitlist.shortage_of(queue)
                if self._supply(measure, later=False) < amount:
                    self.still_short[queue] = measure, amount
                waitlist.wake(queue)
            else:
                queue = heapq.heappop(awake)[2]
            yield queue
            if queue not in self.failed and (remaining := self.pool.queues.get(queue.key)):
                heapq.heappush(awake, (remaining.turn, id(remaining), remaining))
            if covered:  # Supply only falls during a pass, so once none is covered, none will be.
                covered = waitlist.oldest_covered(self._useful_supply)

    def _useful_supply(self, measure: Measure) -> int:
        """A queue that needs more than this would get no grant, and would have nobody make way."""
        could_evict = bool(self.pool.kept) and (measure.resource != "CPU" or bool(self.pool.ending))
        return self._supply(measure, later=could_evict or not self._all_make_way())

    def _all_make_way(self) -> bool:
        return self.starved is not None and self.exempt is None

    def _supply(self, measure: Measure, later: bool) -> int:
        if measure.scope is Scope.ONE_GAINER and not later:
            gainers = (node for node in self.pool.gainers if node in self.state.nodes_by_number)
            return max(
                (self.ledger.free(CLUSTER, node).get(measure.resource, 0) for node in gainers), default=0
            )
        at_once, in_all = self.ledger.supply(self.number, measure.resource, later)
        return in_all if measure.scope is Scope.WHOLE_POOL else at_once

    def _shortage(self, queue: Queue, later: bool) -> tuple[Measure, int] | None:
        for measure, amount in queues.minimums(queue):
            if self._supply(measure, later) < amount:
                return measure, amount
        return None

    def _set_aside(self, queue: Queue, is_stuck: bool) -> None:
        if queue.needs is not None and len(queue.needs.bundles) > 1:
            return  # Bundles that trade indices change its prospects, and no amount shows that.
        if shortage := self._shortage(queue, later=True):
            self.pool.waitlist.mark_short(queue, *shortage, queue.turn)
        elif is_stuck:
            self.pool.waitlist.put_to_sleep(queue, queues.resources_of(queue.head))
        elif shortage := self._shortage(queue, later=False) or self._shortage_until_a_gain(queue):
            self.pool.waitlist.mark_short(queue, *shortage, queue.turn)

    def _shortage_until_a_gain(self, queue: Queue) -> tuple[Measure, int] | None:
        """For a queue whose resources are all free, but not together. One that only gave way stays awake."""
        if queue in self.still_short:
            return self.still_short[queue]
        least = queues.least_on_a_gainer(queue)
        return least if least and self._fit_after(queue, []) is None else None

    # Granting.

    def _try(self, queue: Queue) -> bool:
        """Return False if this ended workers."""
        if self._place(queue):
            return True
        if refusals.refuse_if_hopeless(self.state, queue):
            return False
        self.failed[queue] = not self._fits_later(queue)
        if not (self.failed[queue] or self._make_way(queue)):
            return False
        if self.claims is not None and self.claims.outranks(queue):
            self.claims.make(queue)
            return not self.claims.any_dequeued
        return True

    def _place(self, queue: Queue) -> bool:
        request = queue.head
        if isinstance(request, Lane) and nesting.must_wait(request):
            if has_room := self._fit_after(queue, []) is not None:
                leases.defer(self.state, request)
            return has_room
        may_reuse = self.starved is None and self.pool.kept
        if may_reuse and isinstance(request, Lane) and leases.reuse_kept_worker(self.state, request):
            return True
        if queue in self.still_short or (self.starved is not None and self._shortage(queue, later=False)):
            return False  # Without a search, or the work of holding room back.
        if self.claims is not None and self.claims.any_made and self._a_twin_failed(queue):
            return False
        held = self._hold_back()
        placed = self._place_group(request) if isinstance(request, Group) else self._place_work(queue)
        self._let_go(held)
        return placed

    def _a_twin_failed(self, queue: Queue) -> bool:
        """A claim can shift the room that is held back, so that a request fits where its better did not."""
        needs = queue.needs
        return needs is not None and any(
            other.needs is not None
            and other.needs.amounts == needs.amounts
            and _unranked(other.needs) == _unranked(needs)
            for other in self.failed
        )

    def _place_group(self, group: Group) -> bool:
        is_new = group.inside.number is None
        wanted = groups.next_bundles(self.state, group) if group.first_new and not is_new else []
        if not groups.try_reserve(self.state, group):
            return False
        if is_new and self._shuts_out_a_group():
            groups.give_back(self.state, group)
            return False
        if wanted and wanted[0] >= group.first_new and self._shuts_out_a_group():
            groups.unplace(self.state, group, wanted)
            return False
        groups.announce(self.state, group)
        return True

    def _place_work(self, queue: Queue) -> bool:
        assert queue.needs is not None
        request, prefer = queue.head, self._preferred_node(queue)
        for nodes in queues.nodes_to_try(self.state, queue):
            if grants := self._grant(queue, nodes, prefer):
                break
        else:
            return False
        if queue.needs.spread:
            self.state.spread_turn += 1
        if isinstance(request, Lane):
            leases.begin(self.state, request, grants[0])
            self.overtakers += grants if self.starved else ()
        elif isinstance(request, Actor):
            actors.begin(self.state, request, grants)
        return True

    def _grant(self, queue: Queue, nodes: NodeSet | None, prefer: int) -> list[int]:
        assert queue.needs is not None and queue.shape is not None
        grants = []
        for bundle in queue.needs.bundles or (-1,):
            grants.append(self.ledger.grant(queue.shape, self.number, bundle, nodes, prefer))
            if not grants[-1]:
                break
        fits = all(grants) and len({self.ledger.grant_node(grant) for grant in grants}) == 1
        if fits and not self._shuts_out_a_group():
            return grants
        for grant in filter(None, grants):
            self.ledger.release(grant)
        return []

    def _preferred_node(self, queue: Queue) -> int:
        assert queue.needs is not None
        if queue.needs.spread:
            numbers = list(self.state.nodes_by_number) or [-1]
            return numbers[(self.state.spread_turn + 1) % len(numbers)]
        home = queue.head.client.node
        return home.number if isinstance(queue.head, Lane) and not home.death else -1

    # Making way.

    def _make_way(self, queue: Queue) -> bool:
        """See that running tasks do end, and that the first waiter is next. Return False after a kill."""
        victims = self._kept_workers_in_the_way(queue) if self.pool.kept else []
        for worker in victims:
            workers.kill(self.state, worker)
        if self.starved is None:
            self.starved, request = queue, queue.head
            if isinstance(request, Lane) and request.leases and len(queue.requests) == 1:
                self.exempt = request
        elif queue.priority == self.starved.priority:
            self.exempt = None
        return not victims

    def _kept_workers_in_the_way(self, queue: Queue) -> list[Worker]:
        pool, held = self.pool, self._hold_back()
        needed = self._fit_after(queue, [*pool.ending, *pool.kept]) or ()
        self._let_go(held)
        return [pool.kept[grant] for grant in needed if grant in pool.kept]

    def _hold_back(self) -> int:
        """Take the free part of the starved request's future place out of younger requests' reach."""
        starved = self.starved
        if starved is None or starved.shape is None:
            return 0
        if self.awaited is None:
            self.awaited = self._first_to_make_room(starved)
        bundle, nodes = self._short_bundle(starved), queues.allowed_nodes(self.state, starved)
        return self.ledger.hold_back(starved.shape, self.number, bundle, nodes, self.awaited)

    def _let_go(self, held: int) -> None:
        if held:
            self.ledger.release(held)

    def _first_to_make_room(self, queue: Queue) -> list[int]:
        """The first few grants are usually enough, and a cluster can have very many."""
        pool, count = self.pool, 16
        while True:
            grants = list(islice(chain(pool.ending, pool.kept, pool.running), count))
            if (enough := self._fit_after(queue, grants)) is not None or len(grants) < count:
                return enough or []
            count *= 16

    def _shuts_out_a_group(self) -> bool:
        return self._starved_group_is_shut_out() or bool(self.claims and self.claims.shuts_out_a_group())

    def _starved_group_is_shut_out(self) -> bool:
        """A group cannot hold back part of its room, so each younger grant is checked against it."""
        if self.starved is None or not isinstance(group := self.starved.head, Group):
            return False
        for grant in self.overtakers:
            self.ledger.expect_end(grant, False)
        fits = groups.could_reserve_later(self.state, group)
        for grant in self.overtakers:
            self.ledger.expect_end(grant, True)
        return not fits

    def _fits_later(self, queue: Queue) -> bool:
        pool, request = self.pool, queue.head
        if not (pool.running or pool.ending or pool.kept) or self._shortage(queue, later=True):
            return False
        if isinstance(request, Group):
            return groups.could_reserve_later(self.state, request)
        assert queue.shape is not None
        nodes = queues.allowed_nodes(self.state, queue)
        return self.ledger.fits_later(queue.shape, self.number, self._short_bundle(queue), nodes)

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
