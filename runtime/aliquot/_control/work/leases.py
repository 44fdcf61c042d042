"""Leases: a worker lent to one caller for tasks of one shape.

The worker ends a lease when it has been idle for a moment, when it blocks, or when it is asked to
make way. The caller then hears how many of its calls started, and sends the rest elsewhere.
"""

from aliquot._control.state import priorities, queues
from aliquot._control.state.records import Client, Lane, Lease, Node, Pool, Request, Worker
from aliquot._control.state.state import State
from aliquot._control.work import nesting, workers
from aliquot._core import WHOLE, FrameError
from aliquot._wire import messages
from aliquot._wire.payloads import Payload, failure, group_removed
from aliquot._wire.specs import Grant

# Tasks that need next to nothing would get a process each; this lets the first few drain the queue.
MOST_STARTING = 4


def on_open_lane(state: State, client: Client, message: messages.OpenLane) -> None:
    queues.check_needs(state, message.spec.needs)
    if message.lane in client.lanes or len(message.spec.needs.bundles) > 1:
        raise FrameError("A lane was opened twice, or for tasks that span bundles.")
    pool = queues.pool_for(state, client.job, message.spec.needs.group)
    if pool is None or client.job.ended:
        state.tell(client, messages.LaneFailed(message.lane, job_ended() if pool else group_removed()))
        return
    lane = Lane(name="", job=client.job, client=client, pool=pool, number=message.lane, spec=message.spec)
    client.lanes[lane.number] = lane
    pool.users[lane] = None


def on_want(state: State, client: Client, message: messages.Want) -> None:
    if lane := client.lanes.get(message.lane):
        lane.waiting = max(0, message.tasks - (lane.leases_given - message.leases_seen))
        lane.name = message.name or lane.name
        _update_queue(state, lane)


def on_take_back(state: State, client: Client, message: messages.TakeBack) -> None:
    if lease := state.leases.get(message.lease):
        state.tell(lease.worker, messages.EndLease(lease.id, True))


def on_kill_lease(state: State, client: Client, message: messages.KillLease) -> None:
    if lease := state.leases.get(message.lease):
        workers.kill(state, lease.worker)


def on_return_lease(state: State, client: Client, message: messages.ReturnLease) -> None:
    if lease := state.leases.get(message.lease):
        _finish(state, lease)


def on_lease_closed(state: State, node: Node, message: messages.LeaseClosed) -> None:
    if lease := state.leases.get(message.lease):
        _tell_closed(state, lease, message.started)


def on_lease_done(state: State, worker: Worker, message: messages.LeaseDone) -> None:
    if message.spent:
        workers.mark_ending(state, worker)
    if lease := state.leases.get(message.lease):
        went_unused = message.started == 0 and not lease.closed
        _tell_closed(state, lease, message.started)
        _finish(state, lease)
        if went_unused:
            _ask_for_recount(state, lease.lane.client)


def on_blocked(state: State, worker: Worker, message: messages.Blocked) -> None:
    if worker.actor is not None:
        worker.blocked = message.blocked
        state.review_soon()
    elif worker.lease and worker.lease.id == message.lease and worker.blocked != message.blocked:
        worker.blocked = message.blocked
        (state.ledger.lend if message.blocked else state.ledger.reclaim)(worker.grants[0])
        workers.relist(state, worker)
        nesting.count_blocked(state, worker.lease)
        state.review_soon()


def on_started(state: State, worker: Worker, message: messages.Started) -> None:
    if worker.lease is not None and not worker.pid:
        _stop_waiting_for_start(state, worker.lease.lane)
    worker.pid = message.pid


def reuse_kept_worker(state: State, lane: Lane) -> bool:
    """Lease a worker that was kept with its GPU share, if the CPUs that it lent are free."""
    pool, ledger = lane.pool, state.ledger
    for worker in state.idle_workers.get(_kept_key(lane), {}).values():
        if worker.node.drain_reason:
            continue
        grant = worker.grants[0]
        member = worker.node.number if pool.group is None else ledger.grant_bundle(grant)
        assert pool.number is not None
        if ledger.free(pool.number, member).get("CPU", 0) >= ledger.grant_amounts(grant).get("CPU", 0):
            ledger.reclaim(grant)
            workers.unpark(state, worker)
            _lend_worker(state, lane, worker, grant, workers.describe_grant(state, lane.spec.needs, [grant]))
            return True
    return False


def begin(state: State, lane: Lane, grant: int) -> None:
    node = workers.node_of(state, grant)
    held = workers.describe_grant(state, lane.spec.needs, [grant])
    gpus, threads = tuple(device for device, _ in held.gpus), workers.threads_for(held)
    # Preemption ends a process, with the calls that its earlier tasks made, so such tasks have their own.
    alike = lane.spec.runtime_env, threads, priorities.may_be_preempted(lane)
    key = _kept_key(lane) if gpus else (lane.job.id, node.spec.id, *alike)
    if not gpus and key in state.idle_workers:
        worker = next(reversed(state.idle_workers[key].values()))
        workers.unpark(state, worker)
    else:
        worker = workers.start(state, lane, node, lane.spec.runtime_env, gpus, held)
        worker.key = key
    _lend_worker(state, lane, worker, grant, held)


def forget(state: State, lease: Lease) -> None:
    del state.leases[lease.id], lease.lane.leases[lease.id]
    lease.worker.lease = None
    priorities.remove_holder(lease.lane, lease.worker)
    unasked = lease.lane.pool.unasked
    if unasked.get(lease.lane, {}).pop(lease.id, None) and not unasked[lease.lane]:
        del unasked[lease.lane]
    if lease.lent:
        admit(state, nesting.count_ended(state, lease))
    if not lease.worker.pid:
        _stop_waiting_for_start(state, lease.lane)


def ask_to_make_way(state: State, pool: Pool, priority: int, exempt: Request | None) -> None:
    """Have the leases up to this priority end at the next break between their tasks. Each is asked once."""
    for lane in [
        each for each in pool.unasked if each is not exempt and each.spec.needs.priority <= priority
    ]:
        for lease in pool.unasked.pop(lane).values():
            state.tell(lease.worker, messages.EndLease(lease.id, False))


def defer(state: State, lane: Lane) -> None:
    queues.dequeue(state, lane)
    nesting.defer(state, lane)


def admit(state: State, deferred: list[Lane]) -> None:
    for lane in deferred:
        _update_queue(state, lane, keep_age=True)


def close_lane(state: State, lane: Lane, cause: Payload) -> None:
    """Fail a lane's tasks, running and waiting, with no retry."""
    lane.waiting = 0
    _update_queue(state, lane)
    del lane.client.lanes[lane.number], lane.pool.users[lane]
    state.tell(lane.client, messages.LaneFailed(lane.number, cause))
    for lease in list(lane.leases.values()):
        workers.kill(state, lease.worker, cause, retriable=False)


def job_ended() -> Payload:
    return failure("OwnerDiedError", "The task's job has ended.")


def _kept_key(lane: Lane) -> tuple[object, ...]:
    return (lane.job.id, lane.spec)


def _lend_worker(state: State, lane: Lane, worker: Worker, grant: int, held: Grant) -> None:
    lease = worker.lease = Lease(next(state.numbers), lane, worker, lane.name)
    state.leases[lease.id] = lane.leases[lease.id] = lease
    workers.charge(state, worker, lane, [grant])
    worker.depth = lane.client.depth + 1
    workers.add_caller(worker, lane.client)
    lane.pool.unasked.setdefault(lane, {})[lease.id] = lease
    node = worker.node.spec
    state.tell(worker, messages.BeginLease(lease.id, held))
    state.tell(lane.client, messages.Leased(lane.number, lease.id, worker.id, node.id, node.address))
    lane.leases_given += 1
    lane.waiting -= 1
    lane.starting += not worker.pid
    queues.dequeue(state, lane)  # Its next task goes behind the others.
    lane.age, lane.since = next(state.numbers), state.now
    _update_queue(state, lane)


def _update_queue(state: State, lane: Lane, keep_age: bool = False) -> None:
    if not lane.waiting or (lane.starting >= MOST_STARTING and _needs_little(lane)):
        queues.dequeue(state, lane)
        nesting.stop_deferring(state, lane)
    elif lane.queue is None and lane.deferred_by is None:
        queues.enqueue(state, lane, lane.spec.needs, keep_age)


def _ask_for_recount(state: State, client: Client) -> None:
    """A suspended caller would be given lease after lease, and leave each unused until it ran out."""
    for lane in client.lanes.values():
        lane.waiting = 0
        _update_queue(state, lane)
    state.tell(client, messages.Recount())


def _needs_little(lane: Lane) -> bool:
    amounts = dict(lane.spec.needs.amounts)
    return amounts.get("CPU", 0) < WHOLE and "GPU" not in amounts


def _stop_waiting_for_start(state: State, lane: Lane) -> None:
    lane.starting -= 1
    _update_queue(state, lane, keep_age=True)


def _tell_closed(state: State, lease: Lease, started: int) -> None:
    if not lease.closed:
        lease.closed = True
        state.tell(lease.lane.client, messages.LeaseClosed(lease.worker.id, lease.id, started))


def _finish(state: State, lease: Lease) -> None:
    worker = lease.worker
    forget(state, lease)
    if not workers.holds_gpu(state, worker):
        workers.release(state, worker)
    if not worker.ending:
        workers.park(state, worker)
