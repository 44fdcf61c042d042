"""An actor's life: its inputs, its place, its restarts and its death."""

from typing import Any

from aliquot._control.state import priorities, queues
from aliquot._control.state.records import Actor, ActorState, Asker, Client, Job, Pool, Worker
from aliquot._control.state.state import LATER, State
from aliquot._control.work import deaths, objects, workers
from aliquot._wire import messages, queries
from aliquot._wire.payloads import Payload, failure, failure_text, overflow_of, references_in
from aliquot._wire.specs import Grant, Needs

SHUTDOWN_GRACE_SECONDS = 10.0


def on_create_actor(state: State, client: Client, message: messages.CreateActor) -> None:
    spec = message.spec
    queues.check_needs(state, spec.needs)
    objects.check_unused(state, spec.id)
    if spec.name and (spec.namespace, spec.name) in state.actor_names:
        state.answer(Asker(client, message.reply), False)
        return
    pool = queues.pool_for(state, client.job, spec.needs.group)
    job = _detached_copy(state, client.job) if spec.detached else client.job
    actor = Actor(name=spec.class_name, job=job, client=client, pool=pool or Pool(None), spec=spec)
    state.actors[spec.id] = job.actors[spec.id] = actor
    actor.pool.users[actor] = None
    if spec.name:
        state.actor_names[spec.namespace, spec.name] = actor
    objects.create(state, spec.id, client)
    state.changed(actor)
    carried = [id for payload in (spec.cls, spec.arguments) for id in references_in(payload)]
    actor.pins = (*carried, *(id for _, id in spec.inputs), *([spec.id] if spec.detached else []))
    objects.pin(state, actor.pins)
    state.answer(Asker(client, message.reply), True)
    on_watch_actor(state, client, messages.WatchActor(spec.id))
    if pool is None:
        end(state, actor, group_removed(actor))
    elif client.job.ended:
        end(state, actor, died(actor, "its job has ended"))
    else:
        await_inputs(state, actor)


def on_watch_actor(state: State, client: Client, message: messages.WatchActor) -> None:
    actor = state.actors.get(message.actor)
    if actor is None:
        id = f"{message.actor:016x}"
        cause = failure("ActorDiedError", f"The actor {id} is dead: its last handle was gone.", actor_id=id)
        state.tell(client, messages.ActorDead(message.actor, cause))
    elif actor.state is ActorState.DEAD:
        state.tell(client, messages.ActorDead(message.actor, actor.death))
    else:
        actor.watchers[client.id] = client
        client.watched[message.actor] = actor
        if actor.worker is not None:
            _introduce(state, actor, client)


def on_kill_actor(state: State, client: Client, message: messages.KillActor) -> None:
    actor = state.actors.get(message.actor)
    if actor is None:
        return
    if message.no_restart or not may_restart(actor):
        end(state, actor, died(actor, "kill() was called on it"))
    elif actor.worker is not None:
        workers.kill(state, actor.worker, died(actor, "kill() was called on it"))


def on_constructed(state: State, worker: Worker, message: messages.Constructed) -> None:
    actor = worker.actor
    if actor is None or actor.state is ActorState.DEAD:
        return
    actor.state, worker.own_repr = ActorState.ALIVE, message.own_repr
    state.changed(actor)
    if not (may_restart(actor) or priorities.may_be_preempted(actor)):
        _keep_only(state, actor, (actor.spec.id,) if actor.spec.detached else ())


def await_death(state: State, asker: Asker, query: queries.ActorDeath) -> object:
    found = state.actors.get(query.actor)
    if found is None or found.state is ActorState.DEAD:
        return failure_text(found.death) if found else "The actor died: its last handle was gone."
    found.when_dead.append(asker)
    return LATER


def hold_by_name(state: State, asker: Asker, query: queries.NamedActor) -> tuple[int, Any] | None:
    found = state.actor_names.get((query.namespace, query.name))
    if found is None:
        return None
    objects.hold(state, found.spec.id, asker.client)
    return found.spec.id, found.spec.interface


def await_inputs(state: State, actor: Actor) -> None:
    """Queue the actor once its constructor's arguments exist, so that it holds nothing meanwhile."""
    if actor.state is not ActorState.DEPENDENCIES_UNREADY:
        return
    for _, id in actor.spec.inputs:
        record = state.objects.get(id)
        if record is not None and record.producer is not None:
            record.dependents.append(actor)
            return
    if overflow := overflow_of([objects.value_of(state, id) for _, id in actor.spec.inputs], "arguments"):
        end(state, actor, died(actor, overflow))
        deaths.record_refusal(state, actor)
        return
    actor.state = ActorState.PENDING_CREATION
    queues.enqueue(state, actor, actor.spec.needs)


def begin(state: State, actor: Actor, grants: list[int]) -> None:
    queues.dequeue(state, actor)
    spec, node = actor.spec, workers.node_of(state, grants[0])
    held = workers.describe_grant(state, spec.needs, grants)
    visible = _visible_gpus(state, actor, held, node.number)
    worker = workers.start(state, actor, node, spec.runtime_env, visible, held)
    worker.actor, actor.worker = actor, worker
    workers.charge(state, worker, actor, grants)
    inputs = tuple((place, objects.value_of(state, id)) for place, id in spec.inputs)
    state.tell(worker, messages.BecomeActor(spec, inputs, held, actor.restarts + actor.preemptions))
    for watcher in actor.watchers.values():
        _introduce(state, actor, watcher)


def after_exit(state: State, actor: Actor, worker: Worker, how: str) -> Payload:
    """Restart the actor or end it, before its grant is released. Return the error for calls in flight."""
    actor.worker = None
    priorities.remove_holder(actor, worker)
    if actor.state is ActorState.DEAD:
        return actor.death
    if not worker.retriable:
        end(state, actor, worker.cause)
        return actor.death
    cause = worker.cause or died(actor, f"its process {how}")
    if worker.leaves_for_free:
        actor.preemptions += 1
    elif may_restart(actor):
        actor.restarts += 1
    else:
        end(state, actor, cause)
        return cause
    actor.state = ActorState.RESTARTING
    state.changed(actor)
    # It keeps its age, so it is ahead of whatever waited for the share that it is giving back.
    queues.enqueue(state, actor, _needs_for_restart(state, actor, worker), keep_age=True)
    return failure_of(actor, "ActorUnavailableError", f"{failure_text(cause)}\nThe actor is restarting.")


def end(state: State, actor: Actor, cause: Payload, gently: bool = False) -> None:
    if actor.state is ActorState.DEAD:
        return
    spec = actor.spec
    actor.state, actor.death = ActorState.DEAD, cause
    queues.dequeue(state, actor)
    del actor.pool.users[actor], actor.job.actors[spec.id]
    if spec.name:
        del state.actor_names[spec.namespace, spec.name]
    for watcher in actor.watchers.values():
        del watcher.watched[spec.id]
        state.tell(watcher, messages.ActorDead(spec.id, cause))
    for asker in actor.when_dead:
        state.reply(asker, failure_text(cause))
    actor.watchers, actor.when_dead = {}, []
    if actor.worker is not None and gently:
        workers.retire(state, actor.worker)
        state.tell_agent(actor.worker.node, messages.KillWorker(actor.worker.id, SHUTDOWN_GRACE_SECONDS))
    elif actor.worker is not None:
        workers.kill(state, actor.worker)
    actor.spec = spec._replace(cls=None, arguments=None, interface=())
    state.dead_actors.append(actor)
    state.changed(actor)
    if spec.detached:
        state.orphaned_jobs.append(actor.job)
    _keep_only(state, actor, ())


def forget_unreferenced(state: State, actor: Actor) -> None:
    end(state, actor, died(actor, "its last handle was gone"), gently=actor.state is ActorState.ALIVE)
    del state.actors[actor.spec.id]
    state.changed(actor)


def died(actor: Actor, reason: str, error: str = "ActorDiedError") -> Payload:
    stop = "" if "\n" in reason else "."
    return failure_of(actor, error, f"The actor {actor.name} ({actor.spec.id:016x}) died: {reason}{stop}")


def failure_of(actor: Actor, error: str, text: str) -> Payload:
    return failure(error, text, actor_id=f"{actor.spec.id:016x}")


def group_removed(actor: Actor) -> Payload:
    return died(actor, "its placement group was removed", "ActorPlacementGroupRemoved")


def may_restart(actor: Actor) -> bool:
    return actor.spec.max_restarts == -1 or actor.restarts < actor.spec.max_restarts


def _needs_for_restart(state: State, actor: Actor, worker: Worker) -> Needs:
    needs = actor.spec.needs
    has_a_bundle = worker.grants and not worker.preempted  # That of a preempted one is spoken for.
    if needs.group and not needs.bundles and has_a_bundle:
        return needs._replace(bundles=(state.ledger.grant_bundle(worker.grants[0]),))
    return needs


def _keep_only(state: State, actor: Actor, kept: tuple[int, ...]) -> None:
    released, actor.pins = actor.pins, kept
    objects.pin(state, kept)
    objects.unpin(state, released)


def _introduce(state: State, actor: Actor, client: Client) -> None:
    assert actor.worker is not None
    node = actor.worker.node.spec
    workers.add_caller(actor.worker, client)
    state.tell(client, messages.ActorAt(actor.spec.id, actor.worker.id, node.id, node.address))


def _visible_gpus(state: State, actor: Actor, held: Grant, node: int) -> tuple[int, ...]:
    group, number = actor.pool.group, actor.pool.number
    if not actor.spec.needs.show_group_gpus or group is None or number is None:
        return tuple(device for device, _ in held.gpus)
    here = [index for index in range(len(group.shapes)) if state.ledger.bundle_node(number, index) == node]
    return tuple(sorted({device for index in here for device, _, _ in state.ledger.devices(number, index)}))


def _detached_copy(state: State, job: Job) -> Job:
    copy = Job(next(state.job_ids), job.public_id, job.spec, job.pool, job.driver)
    state.jobs[copy.id] = copy
    state.changed(copy)
    return copy
