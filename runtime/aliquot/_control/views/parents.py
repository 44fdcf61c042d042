"""Finds tasks that hold the CPUs which their own calls need, and wait where the runtime cannot see it."""

from aliquot._control.state.records import Lane, Pool, Request, Worker
from aliquot._control.state.state import State
from aliquot._control.views import deadlocks

# A parent may only be busy, so this is longer than the patience for work that surely cannot start.
PATIENCE_SECONDS = 10.0
FIX = (
    "A task lends its CPUs in get, wait and await. If it waits in another way, such as for a queue, a child "
    "process or concurrent.futures.wait, this never starts: use one of those, or give that task num_cpus=0."
)


def running_parent(state: State, request: Request) -> Worker | None:
    """The task that made these calls, itself or in a child process, if it is not lending its CPUs."""
    if not isinstance(request, Lane):
        return None
    caller = request.client
    worker = caller if isinstance(caller, Worker) else state.workers.get(caller.job.spec.parent)
    return worker if worker and worker.lease and not worker.blocked and worker.pool is request.pool else None


def running_parents(state: State, pool: Pool) -> set[Worker]:
    waiting = (request for queue in pool.queues.values() for request in queue.requests)
    return {parent for request in waiting if (parent := running_parent(state, request))}


def lacks_their_cpus(state: State, request: Request, parents: set[Worker]) -> bool:
    queue = request.queue
    assert queue is not None and queue.shape is not None
    return "GPU" not in queue.shape.amounts and not deadlocks.fits_beside(state, queue, parents)
