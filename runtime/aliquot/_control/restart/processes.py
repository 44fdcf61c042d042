"""Takes a node's word for which processes it has, and what each holds. That outranks the journal."""

from typing import Any

from aliquot._control.restart.placeholders import Placeholders
from aliquot._control.restart.restoring import pool_of
from aliquot._control.state import priorities, queues
from aliquot._control.state.records import ActorState, Client, Job, Lane, Lease, Node, Worker
from aliquot._control.state.state import State
from aliquot._control.work import actors, endings, leases, preemption, workers
from aliquot._wire import messages
from aliquot._wire.calls import EVERYTHING
from aliquot._wire.payloads import failure

Facts = dict[type, Any]  # The latest message of each kind that a client has sent or been sent.


class Processes:
    def __init__(self, state: State, placeholders: Placeholders) -> None:
        self._state, self._placeholders = state, placeholders
        self.strays: dict[Node, list[Worker]] = {}  # They hold what the ledger does not show.

    def recognise(self, node: Node, jobs: list[messages.AddJob], clients: dict[int, Facts]) -> None:
        """Give each of the node's clients a record, and forget those that it does not have."""
        state, known = self._state, {}
        for added in jobs:
            job = known[added.job] = state.jobs.get(added.job) or self._ended_job(added)
            job.nodes[node.spec.id] = node
        for id, facts in clients.items():
            if start := facts.get(messages.StartWorker):
                job = known.get(start.job) or self._placeholders.job(start.job)  # If it has long exited.
                self._recognise_worker(self._placeholders.worker(id, node, job), facts)
            elif id not in state.clients and (welcome := facts.get(messages.Welcome)):  # It is leaving.
                job = known.get(welcome.identity.job) or self._placeholders.job(welcome.identity.job)
                state.clients[id] = node.clients[id] = Client(id, node, job, state.time_of_day)
        for client in [client for id, client in node.clients.items() if id not in clients]:
            if isinstance(client, Worker):
                self._requeue_unstarted(client)
                endings.forget_worker(state, client, "was gone when the head restarted")
            else:
                endings.on_driver_left(state, node, messages.DriverLeft(client.id))
        for job in known.values():
            if job.ended:
                endings.end_job(state, job)

    def resume(self, worker: Worker, facts: Facts) -> None:
        """Charge a worker that is still running, and have it end if it was to, or if it cannot be charged."""
        state = self._state
        if messages.Lent in facts and not worker.actor:
            is_accounted_for = self._resume_tasks(worker, facts)
        else:
            is_accounted_for = worker.pool is not None
        if not is_accounted_for:
            self.strays.setdefault(worker.node, []).append(worker)
        must_end = not is_accounted_for or worker.job.ended or (worker.actor is not None and worker.ending)
        if messages.KillWorker in facts:
            return
        request = worker.lease.lane if worker.lease else worker.actor
        if worker.leaves_for_free and is_accounted_for and request is not None:
            worker.ending = False  # The order was lost, so it is given again.
            preemption.evict(state, worker, request.spec.needs.grace_period)
        elif must_end or worker.preempted:
            workers.kill(state, worker)

    def record_exit(self, worker: Worker, facts: Facts) -> None:
        """The old head may have dealt with this exit, and told only some of the worker's callers."""
        state, exit, actor = self._state, facts[messages.WorkerExited], worker.actor
        endings.on_worker_exited(state, worker.node, exit)
        assert state.notices is not None
        notice = state.notices[worker.id]
        if birth := facts.get(messages.BecomeActor):
            if actor is None:
                found = state.actors.get(birth.spec.id)
                cause = found and (
                    found.death or actors.failure_of(found, "ActorUnavailableError", _RESTARTING)
                )
                cause = cause or failure("ActorDiedError", "The actor died: its last handle was gone.")
                started = EVERYTHING if messages.Constructed in facts else 0
                state.notices[worker.id] = notice._replace(started=started, failure=cause)
        elif exit.lease:
            state.notices[worker.id] = notice._replace(
                lease=exit.lease, started=max(exit.started, notice.started)
            )

    def _ended_job(self, added: messages.AddJob) -> Job:
        return Job(added.job, added.public_id, added.spec, self._state.cluster, ended=True)

    def _recognise_worker(self, worker: Worker, facts: Facts) -> None:
        if started := facts.get(messages.Started):
            worker.pid = started.pid
        if worker.actor is not None and messages.BecomeActor not in facts:
            self._requeue_unstarted(worker)
        if worker.actor and worker.actor.state is not ActorState.ALIVE and messages.Constructed in facts:
            actors.on_constructed(self._state, worker, facts[messages.Constructed])
        if worker.actor and messages.Blocked in facts:
            leases.on_blocked(self._state, worker, facts[messages.Blocked])
        worker.preempted |= messages.Preempt in facts
        if messages.Retire in facts or messages.KillWorker in facts:
            workers.mark_ending(self._state, worker)
        if messages.Ending in facts:
            endings.on_ending(self._state, worker, facts[messages.Ending])

    def _requeue_unstarted(self, worker: Worker) -> None:
        """The order to become an actor never reached the worker, so the actor waits again, at no cost."""
        state, actor = self._state, worker.actor
        if actor is not None and actor.state is ActorState.ALIVE:
            return
        notice = never_started(worker.id, 0)
        assert state.notices is not None
        state.notices[worker.id] = notice
        for caller in worker.callers.values():
            del caller.callees[worker.id]
            state.tell(caller, notice)
        worker.callers.clear()
        if actor is not None and actor.state is not ActorState.DEAD:
            needs = actor.spec.needs
            is_bound = actor.state is ActorState.RESTARTING and worker.grants  # To its old bundle.
            if is_bound and needs.group and not needs.bundles:
                needs = needs._replace(bundles=(state.ledger.grant_bundle(worker.grants[0]),))
            queues.enqueue(state, actor, needs)
            state.changed(actor)
            priorities.remove_holder(actor, worker)
            actor.worker = worker.actor = None
            workers.kill(state, worker)

    def _resume_tasks(self, worker: Worker, facts: Facts) -> bool:
        """Return whether the ledger shows all that the worker holds."""
        state, lent, begun = self._state, facts[messages.Lent], facts[messages.BeginLease]
        worker.key, worker.depth, worker.label = lent.key, lent.depth, lent.name
        done = facts.get(messages.LeaseDone)
        is_over = messages.LeaseReturned in facts or done is not None
        if done is not None and done.spent:
            workers.mark_ending(state, worker)
        lane = None if is_over else self._lane(worker, lent)
        if not is_over or begun.grant.gpus:
            pool = pool_of(state, self._placeholders, lent.group)
            if pool.number is None:
                return False
            if not (grant := state.ledger.restore_grant(pool.number, worker.node.number, lent.place)):
                return False
            spec = messages.from_frame(lent.lane).spec
            request = lane or Lane(
                name=lent.name,
                job=worker.job,
                client=self._placeholders.nobody,
                pool=pool,
                number=0,
                spec=spec,
            )
            workers.charge(state, worker, request, [grant])
            worker.label = lent.name
            if lane is None:
                priorities.remove_holder(request, worker)
            workers.relist(state, worker)
        if lane is not None:
            self._resume_lease(worker, lane, begun.lease, facts)
        elif not is_over:  # Its caller has gone.
            workers.kill(state, worker)
        elif not worker.ending:
            workers.park(state, worker)
        return True

    def _lane(self, worker: Worker, lent: messages.Lent) -> Lane | None:
        state, opening = self._state, messages.from_frame(lent.lane)
        caller = self._placeholders.client(lent.caller, lent.caller_node, worker.job.id)
        if (
            caller is not None
            and opening.lane not in caller.lanes
            and lent.caller_node in state.awaited_nodes
        ):
            leases.on_open_lane(state, caller, opening)
        return caller.lanes.get(opening.lane) if caller else None

    def _resume_lease(self, worker: Worker, lane: Lane, id: int, facts: Facts) -> None:
        state = self._state
        lease = worker.lease = Lease(id, lane, worker, worker.label, closed=messages.LeaseClosed in facts)
        state.leases[id] = lane.leases[id] = lease
        lane.pool.unasked.setdefault(lane, {})[id] = lease
        lane.starting += not worker.pid
        lane.age = lane.age or next(state.numbers)
        if messages.Blocked in facts:
            leases.on_blocked(state, worker, facts[messages.Blocked])


_RESTARTING = "The actor's process ended while the head was away.\nThe actor is restarting."


def never_started(worker: int, lease: int) -> messages.WorkerGone:
    cause = failure("WorkerCrashedError", "The worker was never started.")
    return messages.WorkerGone(worker, lease, 0, cause, True, b"", True)
