"""Finds workers that hold what their own descendants, or each other's, are waiting for."""

from collections.abc import Collection

from aliquot._control.state import queues
from aliquot._control.state.records import Client, Pool, Queue, Request, Worker
from aliquot._control.state.state import State


def blocked_ancestors(request: Request) -> list[Worker]:
    """Of the chain of workers that each wait for the one before, those with a part of the request's pool."""
    chain: list[Worker] = []
    client: Client | None = request.client
    while isinstance(client, Worker) and (client.blocked or client.ending) and client not in chain:
        chain.append(client)
        client = client.parent
    return [worker for worker in chain if worker.pool is request.pool]


def fits_beside(state: State, queue: Queue, staying: Collection[Worker]) -> bool:
    """Whether the queue's requests would fit once every holder but these had ended."""
    pool = queue.head.pool
    assert queue.needs is not None and queue.shape is not None and pool.number is not None
    ending = [grant for worker in pool.holders.values() if worker not in staying for grant in worker.grants]
    bundle, nodes = queues.bundle_of(queue.needs), queues.allowed_nodes(state, queue)
    return state.ledger.fit_after(queue.shape, pool.number, bundle, nodes, ending) is not None


def stuck_workers(state: State, pool: Pool) -> dict[Worker, None]:
    """The largest set in which each waits for a request that cannot fit while all of them stay."""
    waiters = {
        queue: [worker for request in queue.requests for worker in blocked_ancestors(request)]
        for queue in pool.queues.values()
        if queue.needs is not None
    }
    while True:
        stuck = {worker: None for workers in waiters.values() for worker in workers}
        hopeful = [queue for queue in waiters if not waiters[queue] or fits_beside(state, queue, stuck)]
        if not hopeful:
            return stuck
        for queue in hopeful:
            del waiters[queue]
