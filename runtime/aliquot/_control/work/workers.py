"""Starting workers, giving them grants, keeping idle ones, and ending them."""

from zlib import crc32

from aliquot._control.state import priorities
from aliquot._control.state.records import Actor, Client, Job, Lane, Node, Pool, Request, Worker
from aliquot._control.state.state import State
from aliquot._core import GPU_MEMORY, WHOLE, encode_message
from aliquot._wire import messages
from aliquot._wire.payloads import Payload
from aliquot._wire.specs import Grant, Needs

IDLE_SECONDS = 3.0  # How long idle workers beyond a node's CPU count stay.


def describe_grant(state: State, needs: Needs, grants: list[int]) -> Grant:
    amounts: dict[str, int] = {}
    shares: dict[int, int] = {}
    for grant in grants:
        for name, units in state.ledger.grant_amounts(grant).items():
            amounts[name] = amounts.get(name, 0) + units
        for device, share in state.ledger.grant_devices(grant):
            shares[device] = shares.get(device, 0) + share
    return Grant(amounts, tuple(sorted(shares.items())), needs.group, needs.bundles)


def node_of(state: State, grant: int) -> Node:
    return state.nodes_by_number[state.ledger.grant_node(grant)]


def threads_for(grant: Grant) -> int:
    return max(1, grant.amounts.get("CPU", 0) // WHOLE)


def start(
    state: State,
    request: Lane | Actor,
    node: Node,
    runtime_env: bytes,
    visible_gpus: tuple[int, ...],
    held: Grant,
) -> Worker:
    job, is_actor = request.job, isinstance(request, Actor)
    worker = Worker(state.new_id_block(), node, job, state.time_of_day)
    state.clients[worker.id] = state.workers[worker.id] = worker
    node.clients[worker.id] = job.workers[worker.id] = worker
    introduce(state, job, node)
    order = messages.StartWorker(
        worker.id,
        job.id,
        runtime_env,
        visible_gpus,
        threads_for(held),
        is_actor,
        gpu_shares=held.gpus,
        gpu_memory=dict(request.spec.needs.amounts).get(GPU_MEMORY, 0) // WHOLE,
        class_digest=crc32(encode_message(request.spec.cls)) if isinstance(request, Actor) else 0,
    )
    state.tell_agent(node, order)
    return worker


def introduce(state: State, job: Job, node: Node) -> None:
    if node.spec.id not in job.nodes:
        job.nodes[node.spec.id] = node
        state.tell_agent(node, messages.AddJob(job.id, job.spec, job.public_id))


def charge(state: State, worker: Worker, request: Request, grants: list[int]) -> None:
    worker.pool, worker.grants = request.pool, grants
    worker.parent, worker.label = request.client, request.name
    request.pool.holders[worker.id] = worker
    priorities.add_holder(request, worker)
    worker.node.uses += 1
    if worker.actor is not None:
        state.changed(worker.actor)
    _list_in(state, worker, request.pool.running if worker.actor is None else None)


def relist(state: State, worker: Worker) -> None:
    """Call when a holder blocks or resumes, falls idle, or begins to end."""
    pool = worker.pool
    if pool is None:
        return
    was_expected = worker.listed_in is not None
    if worker.ending:
        _list_in(state, worker, pool.ending)
    elif worker.idle_since is not None:
        _list_in(state, worker, pool.kept)
    else:
        _list_in(state, worker, pool.running if worker.actor is None and not worker.blocked else None)
    if worker.listed_in is not None and not was_expected:
        _wake_sleepers(state, worker, pool)
    if worker.blocked or worker.idle_since is not None:  # It lends its CPUs.
        pool.gainers.add(worker.node.number)
    state.unsettled[pool] = None


def add_caller(worker: Worker, caller: Client) -> None:
    worker.callers[caller.id] = caller
    caller.callees[worker.id] = worker


def on_hung_up(state: State, worker: Worker, message: messages.HungUp) -> None:
    if caller := state.clients.get(message.caller):
        state.tell(caller, message._replace(worker=worker.id))


def release(state: State, worker: Worker) -> None:
    """Give a worker's grants back. With a GPU among them, only once its whole tree is gone."""
    pool, worker.pool = worker.pool, None
    if pool is None:
        return
    if worker.listed_in is None:
        _wake_sleepers(state, worker, pool)
    _list_in(state, worker, None)
    for grant in worker.grants:
        state.ledger.release(grant)
    worker.grants, worker.blocked = [], False
    del pool.holders[worker.id]
    pool.gainers.add(worker.node.number)
    state.unsettled[pool] = None


def holds_gpu(state: State, worker: Worker) -> bool:
    return any(map(state.ledger.grant_devices, worker.grants))


def park(state: State, worker: Worker) -> None:
    """Keep a worker for later requests with its key. One with a GPU keeps its grant, less the CPUs."""
    worker.idle_since, worker.parent = state.now, None
    worker.node.uses += 1
    state.idle_workers.setdefault(worker.key, {})[worker.id] = worker
    if worker.pool is None:
        worker.node.idle_workers[worker.id] = worker
        if len(worker.node.idle_workers) > _idle_allowance(worker.node):
            state.review_soon()
        return
    if not worker.blocked:
        state.ledger.lend(worker.grants[0])
    worker.blocked = False
    relist(state, worker)


def unpark(state: State, worker: Worker) -> None:
    if worker.idle_since is None:
        return
    worker.idle_since = None
    worker.node.idle_workers.pop(worker.id, None)
    alike = state.idle_workers[worker.key]
    del alike[worker.id]
    if not alike:
        del state.idle_workers[worker.key]


def mark_ending(state: State, worker: Worker, cause: Payload = None, retriable: bool = True) -> None:
    unpark(state, worker)
    if cause is not None and (worker.cause is None or not retriable):
        worker.cause = cause
    worker.ending, worker.retriable = True, worker.retriable and retriable
    if worker.actor is not None:
        state.changed(worker.actor)
    relist(state, worker)


def kill(state: State, worker: Worker, cause: Payload = None, retriable: bool = True) -> None:
    mark_ending(state, worker, cause, retriable)
    state.tell_agent(worker.node, messages.KillWorker(worker.id, 0.0))


def retire(state: State, worker: Worker) -> None:
    """Let a worker exit by itself, after the calls that it made and that others wait for."""
    mark_ending(state, worker)
    state.tell(worker, messages.Retire())


def retire_surplus(state: State, node: Node) -> None:
    surplus = len(node.idle_workers) - _idle_allowance(node)
    for worker in list(node.idle_workers.values())[: max(surplus, 0)]:
        assert worker.idle_since is not None
        if state.now - worker.idle_since < IDLE_SECONDS:
            state.review_soon()
            return
        retire(state, worker)


def _list_in(state: State, worker: Worker, listing: dict[int, Worker] | None) -> None:
    if listing is worker.listed_in:
        return
    for grant in worker.grants:
        if worker.listed_in is not None:
            del worker.listed_in[grant]
        if listing is not None:
            listing[grant] = worker
        state.ledger.expect_end(grant, listing is not None)
    worker.listed_in = listing


def _wake_sleepers(state: State, worker: Worker, pool: Pool) -> None:
    """The worker's grants were not expected back. A task's CPUs always are: it lends them if it blocks."""
    if pool.waitlist.has_sleepers:
        held = {name for grant in worker.grants for name in state.ledger.grant_amounts(grant)}
        pool.waitlist.wake_sleepers(name for name in held if name != "CPU" or worker.actor is not None)


def _idle_allowance(node: Node) -> int:
    return max(2, node.spec.amounts.get("CPU", 0) // WHOLE)
