"""Bounds the processes that blocked tasks take, so that nested tasks run depth first.

A task that blocks in `get` lends its CPUs, and the task that takes them needs another process. Once a
job's blocked tasks have lent several times the pool's CPUs, each depth of nesting may lend them only once,
and further tasks of a full depth are deferred. Deeper tasks still start, and those are usually what the
blocked ones wait for. But they might be waiting for a deferred task, as at a barrier. So a depth at which
no task ends for a while has its allowance doubled.
"""

from aliquot._control.state.records import BlockedTasks, Depth, Job, Lane, Lease
from aliquot._control.state.state import State

LENT_FREELY = 4  # Times the pool's CPUs.
# Before an allowance doubles. It grows with what is lent, so tasks that are only slow stop the doubling.
PATIENCE_SECONDS = 1.0
PATIENCE_WHILE_BUSY = 10  # Times as long, while deeper tasks are making progress.


def count_blocked(state: State, lease: Lease) -> None:
    """A lease is closed when its task blocks, so it counts until that task ends."""
    lane, worker = lease.lane, lease.worker
    if lease.lent or not (cpus := state.ledger.grant_amounts(worker.grants[0]).get("CPU", 0)):
        return
    blocked = lane.job.blocked_tasks.setdefault(lane.pool, BlockedTasks())
    blocked.depths.setdefault(worker.depth, Depth(allowance=lane.pool.cpus))
    lease.lent = cpus
    _add(state, blocked, worker.depth, cpus)


def count_ended(state: State, lease: Lease) -> list[Lane]:
    """Return the deferred lanes that may now have a worker."""
    lane = lease.lane
    blocked = lane.job.blocked_tasks[lane.pool]
    _add(state, blocked, lease.worker.depth, -lease.lent)
    if not blocked.lent:
        del lane.job.blocked_tasks[lane.pool]
    return _admit(state, blocked)


def must_wait(lane: Lane) -> bool:
    blocked = lane.job.blocked_tasks.get(lane.pool)
    if blocked is None or blocked.lent < LENT_FREELY * lane.pool.cpus:
        return False
    depth, amounts = blocked.depths.get(lane.client.depth + 1), dict(lane.spec.needs.amounts)
    # GPUs are never lent, so they bound their tasks already.
    return depth is not None and depth.lent >= depth.allowance and "CPU" in amounts and "GPU" not in amounts


def defer(state: State, lane: Lane) -> None:
    blocked = lane.deferred_by = lane.job.blocked_tasks[lane.pool]
    blocked.deferred[lane] = state.deferring[blocked] = None
    state.review_soon()


def stop_deferring(state: State, lane: Lane) -> None:
    blocked, lane.deferred_by = lane.deferred_by, None
    if blocked is not None:
        del blocked.deferred[lane]
        if not blocked.deferred:
            del state.deferring[blocked]


def review(state: State) -> list[Lane]:
    """Raise the allowances of depths that have stalled, and return the lanes that this lets in."""
    admitted = []
    for blocked in list(state.deferring):
        for number, lane in {lane.client.depth + 1: lane for lane in blocked.deferred}.items():
            if must_wait(lane) and _has_stalled(state, blocked, number, lane):
                depth = blocked.depths[number]
                depth.allowance, depth.changed_at = 2 * depth.lent, state.now
        admitted += _admit(state, blocked)
    if state.deferring:
        state.review_soon()
    return admitted


def _add(state: State, blocked: BlockedTasks, number: int, cpus: int) -> None:
    depth = blocked.depths[number]
    depth.lent += cpus
    blocked.lent += cpus
    depth.changed_at = blocked.changed_at = state.now
    if not depth.lent:
        del blocked.depths[number]


def _admit(state: State, blocked: BlockedTasks) -> list[Lane]:
    admitted = [lane for lane in blocked.deferred if not must_wait(lane)]
    for lane in admitted:
        stop_deferring(state, lane)
    return admitted


def _has_stalled(state: State, blocked: BlockedTasks, number: int, lane: Lane) -> bool:
    depth = blocked.depths[number]
    patience = PATIENCE_SECONDS * max(1, depth.lent / max(1, LENT_FREELY * lane.pool.cpus))
    if state.now - blocked.changed_at < patience or _runs_deeper_tasks(lane.job, number):
        patience *= PATIENCE_WHILE_BUSY
    return state.now - depth.changed_at >= patience


def _runs_deeper_tasks(job: Job, depth: int) -> bool:
    return any(
        worker.lease and not worker.blocked and worker.depth > depth for worker in job.workers.values()
    )
