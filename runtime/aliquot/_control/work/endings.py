"""What follows when a worker, a driver or a whole job ends."""

import signal

from aliquot._control.state import priorities
from aliquot._control.state.records import ActorState, Client, Job, Node, Worker
from aliquot._control.state.state import State
from aliquot._control.work import actors, deaths, groups, leases, objects, workers
from aliquot._core import FrameError
from aliquot._wire import messages
from aliquot._wire.calls import EVERYTHING
from aliquot._wire.payloads import FAILURE, Payload, failure, failure_text


def on_ending(state: State, worker: Worker, message: messages.Ending) -> None:
    if type(message.failure) is not tuple or message.failure[0] != FAILURE:
        raise FrameError("A worker's reason for ending is not a failure.")
    workers.mark_ending(state, worker, message.failure, retriable=False)
    if worker.actor is not None:
        actors.end(state, worker.actor, message.failure, gently=True)


def on_worker_exited(state: State, node: Node, exit: messages.WorkerExited) -> None:
    worker = state.workers.get(exit.worker)
    if worker is None:
        return
    if exit.start_error:
        workers.mark_ending(state, worker, _could_not_start(worker, exit.start_error), retriable=False)
    if exit.code != 0:
        _charge_for_cut_calls(worker)
    state.history.add_calls(state.ledger, worker, exit.history)
    # A lease that was still on its way to the agent has started nothing.
    started = exit.started if worker.lease is not None and worker.lease.id == exit.lease else 0
    if started > 0 and exit.history and exit.history[-1][5]:
        worker.label = exit.history[-1][2]  # A lease carries any function; this is the one that it died in.
    if worker.out_of_memory:
        work = worker.label if worker.lease or worker.actor else "an idle worker"
        state.warn(worker.job, f"Out of memory: ended {work}. {failure_text(worker.out_of_memory)}")
    forget_worker(state, worker, _how_it_ended(worker, exit), started, exit.last_replies)


def forget_worker(
    state: State, worker: Worker, how: str, started: int = EVERYTHING, last_replies: bytes = b""
) -> None:
    """The worker's tree is gone, or its node is: tell its callers, and only now release its grants."""
    lease, actor = worker.lease, worker.actor
    deaths.record_exit(state, worker, how)
    if worker.node.death:
        _charge_for_cut_calls(worker)
    workers.mark_ending(state, worker)
    if actor is not None:
        # Calls that never met a constructed actor lose none of their retries.
        unconstructed = actor.state in (ActorState.PENDING_CREATION, ActorState.RESTARTING)
        started = 0 if unconstructed and not worker.node.death else EVERYTHING
        cause = actors.after_exit(state, actor, worker, how)
    else:
        crash = f"The worker that ran {worker.label} {how}" + ("" if "\n" in how else ".")
        cause = worker.cause or failure("NodeDiedError" if worker.node.death else "WorkerCrashedError", crash)
        if not worker.pid or not worker.retriable:
            started = max(started, 1)  # Or a worker that cannot start would be tried for ever.
    if worker.leaves_for_free:
        started = 0  # Its callers send all its calls again, as if none had begun.
    notice = messages.WorkerGone(
        worker.id,
        lease.id if lease else 0,
        started,
        cause,
        worker.retriable,
        last_replies,
        bool(worker.node.death),
    )
    for caller in worker.callers.values():
        del caller.callees[worker.id]
        state.tell(caller, notice)
    worker.callers.clear()
    if state.notices is not None:
        state.notices.setdefault(worker.id, notice)
    if lease is not None:
        leases.forget(state, lease)
    workers.release(state, worker)
    del state.workers[worker.id], worker.job.workers[worker.id]
    forget_client(state, worker, how.partition("\n")[0].rstrip("."))
    _forget_job_if_gone(state, worker.job)


def on_driver_left(state: State, node: Node, message: messages.DriverLeft) -> None:
    if driver := state.clients.get(message.client):
        forget_client(state, driver, "has ended")
        end_job(state, driver.job)


def forget_client(state: State, client: Client, fate: str) -> None:
    client.gone = True
    del state.clients[client.id], client.node.clients[client.id]
    for lane in list(client.lanes.values()):
        leases.close_lane(state, lane, failure("OwnerDiedError", f"The task's caller {fate}."))
    for callee in client.callees.values():
        del callee.callers[client.id]
    for actor in client.watched.values():
        del actor.watchers[client.id]
    client.callees, client.watched = {}, {}
    objects.forget_client(state, client, fate)
    state.keys.forget_owner(client.id)
    state.metrics.forget_owner(client)
    state.history.add_ended(client, state.time_of_day, fate)


def end_job(state: State, job: Job) -> None:
    if not job.ended:
        job.ended, job.capacity_request = True, None
        state.changed(job)
        state.metrics.forget_owner(job)
        if state.planner is job:
            state.plan = state.planner = None
        for actor in list(job.actors.values()):
            actors.end(state, actor, actors.died(actor, "the driver that it belonged to has ended"))
        for group in list(job.groups.values()):
            if group.spec.id in state.groups:  # An outer group takes its inner ones along.
                groups.remove(state, group)
        for client in [*job.workers.values(), job.driver]:
            if client is not None and client.job is job:
                for lane in list(client.lanes.values()):
                    leases.close_lane(state, lane, leases.job_ended())
        for worker in job.workers.values():
            if not (worker.ending and worker.actor is not None and worker.actor.spec.detached):
                workers.kill(state, worker)
    _forget_job_if_gone(state, job)


def on_memory_short(state: State, node: Node, message: messages.MemoryShort) -> None:
    """End the newest retriable task, or else the newest work, before the kernel picks a victim."""
    residents = [client for client in node.clients.values() if isinstance(client, Worker)]
    if not residents or any(worker.out_of_memory for worker in residents):
        return
    victim = max(residents, key=_expendability)
    ended = f"pid {victim.pid}" if victim.pid else "a worker that was starting"
    reason = (
        f"ran out of memory: the node {node.spec.host} was using {message.used / 2**30:.2f} of its "
        f"{message.limit / 2**30:.2f} GiB, so it ended {ended}. "
        f"Give such work memory= or more num_cpus, so that less runs at once"
    )
    if victim.actor is not None:
        victim.out_of_memory = actors.died(victim.actor, f"it {reason}", "OutOfMemoryError")
    else:
        victim.out_of_memory = failure("OutOfMemoryError", f"The task {reason}.")
    workers.kill(state, victim, victim.out_of_memory)


def _charge_for_cut_calls(worker: Worker) -> None:
    """A drain moves an actor for free only if it exits in order. It never agreed to run a call twice."""
    if worker.actor is not None and worker.node.drain_reason:
        worker.preempted &= priorities.may_be_preempted(worker.actor)


def _expendability(worker: Worker) -> tuple[int, int]:
    if worker.lease is not None:
        return (4 if worker.lease.lane.spec.retriable else 2), worker.lease.id
    if worker.actor is not None:
        return (1 if worker.actor.spec.max_restarts else 0), worker.id
    return 3, worker.id


def _forget_job_if_gone(state: State, job: Job) -> None:
    if not job.ended or job.workers:
        return
    for asker in job.when_gone:
        state.answer(asker, None)
    for node in job.nodes.values():
        state.tell_agent(node, messages.DropJob(job.id))
    job.when_gone, job.nodes, job.driver = [], {}, None
    state.jobs.pop(job.id, None)


def _could_not_start(worker: Worker, error: str) -> Payload:
    if worker.actor is not None:
        return actors.died(worker.actor, f"its process could not start: {error.rstrip('.')}")
    return failure("RuntimeEnvSetupError", f"A worker for {worker.label} could not start: {error}")


def _how_it_ended(worker: Worker, exit: messages.WorkerExited) -> str:
    where = f"(pid {exit.pid}, on {worker.node.spec.host})"
    if exit.signal is None:
        how = f"{where} exited with code {exit.code}"
    else:
        known = {member.value: member.name for member in signal.Signals}
        how = f"{where} was killed by {known.get(exit.signal, f'signal {exit.signal}')}"
    if worker.node.drain_reason:  # An engine that stops a node may signal all its processes.
        how += f", while its node was being drained ({worker.node.drain_reason})"
    elif exit.signal == signal.SIGKILL and not worker.ending:
        how += ", which is also how the kernel ends a process when memory runs out"
    return f"{how}.\nIts last lines on stderr:\n{exit.stderr_tail}" if exit.stderr_tail else how
