"""Priorities, preemption and timeouts: how programs use them, and what must then hold."""

import random
from collections import Counter

from aliquot._control.state.records import Actor, Group, Lane
from aliquot._wire import messages
from aliquot._wire.payloads import FAILURE, failure_text
from tests.simulation import audits
from tests.simulation.violations import require

TIMEOUT_SECONDS = 0.5


class Precedence:
    """Every other seed uses them. It draws its own random numbers, so the rest are left as they were."""

    def __init__(self, world):
        self.world, self.rng = world, random.Random(world.seed)
        self.is_used = world.seed % 2 == 1
        self.evictions = Counter()  # Of each actor.
        self._victims = {}  # The workers that were preempted.
        self._waiting = set()  # The requests that waited after the last settle.
        self._began = {}  # When and where each call with a timeout last began.
        self._moves = Counter()  # How often each group was preempted.

    @property
    def state(self):
        return self.world.controller.state

    # What programs do.

    def ranked(self, spec):
        """`Needs` or a `GroupSpec`, perhaps with a priority."""
        if not self.is_used:
            return spec
        spec = spec._replace(priority=self.rng.choice((-1, 0, 0, 1, 2)))
        if self.rng.random() < 0.5:
            return spec._replace(preemptible=True, grace_period=self.rng.choice((0.0, 5.0)))
        return spec

    def timed(self, spec):
        return spec._replace(timeout=TIMEOUT_SECONDS) if self.is_used and self.rng.random() < 0.15 else spec

    # Timeouts.

    def began(self, invocation, worker):
        self._began[invocation.id] = self.world.now, worker

    def ended(self, invocation, payload):
        is_late = type(payload) is tuple and payload[0] == FAILURE and payload[1][0] == "TaskTimeoutError"
        if is_late and "consumer" not in payload[1][2]:
            ran_for = self.world.now - self._began.get(invocation.id, (self.world.now,))[0]
            require(ran_for > TIMEOUT_SECONDS - 1e-6, f"a call timed out after running for {ran_for} s")

    # Priorities and preemption.

    def settled(self, actions):
        if not self.is_used:
            return
        self._follow_groups()
        waiting = {each for pool in self.state.pools() for each in pool.users if each.queue}
        for _, client, message in actions:
            kind = type(message)
            if kind is messages.Preempt and client in self.state.workers:
                self._check_victim(self.state.workers[client], message, actions)
            elif kind is messages.WorkerGone and message.worker in self._victims:
                self._credit(self._victims.pop(message.worker), message)
            elif kind in (messages.BeginLease, messages.BecomeActor) and client in self.state.workers:
                self._check_order(_request_of(self.state.workers[client]), waiting & self._waiting)
        self._waiting = waiting

    def at_rest(self):
        for caller in self.world.callers():
            for id, invocation in caller.unfinished.items():
                _, worker = self._began.get(id, (0, None))
                is_running = worker and worker.alive and worker.invocation is invocation
                require(not is_running, "a call runs on past its timeout")
        for pool in self.state.pools():
            require(not (pool.group and pool.group.vacating), "a preempted group keeps its bundles")
            for queue in pool.queues.values():
                if queue.needs is not None and queue.head.client.id not in self.state.workers:
                    self._check_nothing_is_left_to_take(pool, queue)

    def _check_order(self, served, waiting):
        needs = (
            served.spec.needs if isinstance(served, Lane) else self.world.checker.actors[served.spec.id][0]
        )
        for other in waiting:
            if (
                other.pool is served.pool
                and not isinstance(other, Group)
                and _priority(other) > needs.priority
            ):
                is_alike = _unranked(other.queue.needs) == _unranked(needs)
                require(not is_alike, f"{served.name} went ahead of {other.name}, which has higher priority")

    def _check_victim(self, worker, notice, actions):
        request, reasons = _request_of(worker), []
        while request is not None:
            if _terms(request).preemptible and _terms(request).grace_period == notice.grace_period:
                reasons += (each for each in request.pool.users if _priority(each) > _priority(request))
            request = request.pool.group
        require(reasons, f"worker {worker.id} was preempted, though nothing outranks it or it may not be")
        order = messages.KillWorker(worker.id, notice.grace_period)
        require(any(message == order for _, _, message in actions), "a preempted worker has no deadline")
        self._victims[worker.id] = worker
        if worker.actor is not None:
            self.evictions[worker.actor.spec.id] += 1

    def _credit(self, record, notice):
        """The calls that it cut short may run once more, and must not have paid for that."""
        is_free = record.cause is None
        require(not is_free or notice.started == 0, "a preempted call was charged a retry")
        if is_free and record.actor and record.actor.death:
            require(f"(pid {record.id}," not in failure_text(record.actor.death), "preemption ended an actor")
        for caller in self.world.callers():
            for invocation in caller.unfinished.values():
                if (process := invocation.worker) is not None and process.id == record.id:
                    invocation.retries += 1
                    invocation.may_lose_retries |= not is_free or invocation is not process.invocation

    def _follow_groups(self):
        """A preempted group may move. So may an actor that named no bundle, if its own is taken first."""
        checker = self.world.checker
        moved = {id for id, group in checker.groups.items() if group.preemptions > self._moves[id]}
        for id in moved:
            self._moves[id] = checker.groups[id].preemptions
            checker.seen_places = {key: at for key, at in checker.seen_places.items() if key[0] != id}
        for actor, (worker, node, _) in checker.births.items():
            needs, group = checker.actors[actor]
            if node and (group in moved or not needs.bundles):
                checker.births[actor] = worker, "", ()

    def _check_nothing_is_left_to_take(self, pool, queue):
        lower = {
            id
            for id, worker in pool.holders.items()
            if (worker.actor or worker.lease)
            and _terms(_request_of(worker)).preemptible
            and _priority(_request_of(worker)) < queue.needs.priority
        }
        fits = lower and audits._fits(self.world, queue.needs, pool.group.spec.id if pool.group else 0, lower)
        require(not fits, f"{queue.head.name} waits for preemptible work of lower priority")


def _request_of(worker):
    return worker.actor or worker.lease.lane


def _terms(request):
    return request.spec.needs if isinstance(request, Lane | Actor) else request.spec


def _priority(request):
    return _terms(request).priority


def _unranked(needs):
    return needs._replace(priority=0, preemptible=False, grace_period=0.0)
