"""Rebuilds the controller's state from the journal. Every node is then closed, until it has reported."""

from typing import Any

from aliquot._control.restart.placeholders import Placeholders
from aliquot._control.restart.rows import Row, Rows, fields_from, rebuild
from aliquot._control.state import queues
from aliquot._control.state.records import (
    Actor,
    ActorState,
    Client,
    Group,
    GroupState,
    Job,
    Node,
    Pool,
    SharedObject,
    Worker,
)
from aliquot._control.state.state import State
from aliquot._control.work import actors, groups, membership, objects, workers
from aliquot._wire import messages
from aliquot._wire.payloads import references_in
from aliquot._wire.specs import GroupSpec, Needs


class Restoration:
    def __init__(self, state: State, placeholders: Placeholders) -> None:
        self._state, self._placeholders = state, placeholders

    def run(self, rows: Rows) -> None:
        """Each kind of row refers only to the kinds before it, and a group only to an older one."""
        state = self._state
        for row in rows["node"].values():
            self._node(row)
        for row in rows["job"].values():
            self._job(row)
        for row in rows["group"].values():
            self._group(row)
        for id, row in rows["job"].items():
            state.jobs[id].pool = self._pool(row["pool"])
            state.jobs[id].driver = row["driver"] and state.clients.get(row["driver"][0])
        for row in rows["actor"].values():
            self._actor(row)
        for id, row in rows["object"].items():
            self._object(id, row)
        for (namespace, key), (value, owner) in rows["key"].items():
            state.keys.put(namespace, key, value, owner)
        for actor in list(state.actors.values()):
            actors.await_inputs(state, actor)

    def _node(self, row: Row) -> None:
        state, fields = self._state, fields_from(Node, row)
        membership.add_node(state, messages.NodeJoined(fields["spec"]))
        node = state.awaited_nodes[fields["spec"].id] = state.nodes[fields["spec"].id]
        _assign(node, fields)
        if not node.spec.guest:
            state.ledger.set_open(node.number, False)
        for device in node.failed_devices:
            state.ledger.remove_device(node.number, device)

    def _job(self, row: Row) -> None:
        state = self._state
        job = state.jobs[row["id"]] = Job(**fields_from(Job, row), pool=state.cluster)
        if row["driver_fields"]:
            node = state.nodes[row["driver"][1]]
            driver = Client(**fields_from(Client, row["driver_fields"]), node=node, job=job)
            state.clients[driver.id] = node.clients[driver.id] = driver

    def _group(self, row: Row) -> None:
        state, fields = self._state, fields_from(Group, row)
        spec, job = fields.pop("spec"), self._placeholders.job(*row["job"])
        fields["vacating"] = False  # The scheduler chooses it again if its room is still needed.
        shapes = [queues.checked_shape(state, dict(amounts)) for amounts in spec.bundles]
        pool, client = self._pool(row["pool"]), self._creator(row, job)
        group = Group(
            **fields, job=job, client=client, pool=pool, spec=spec, shapes=shapes, inside=Pool(None)
        )
        group.inside.group = state.groups[spec.id] = group
        pool.users[group] = None
        if spec.name:
            state.group_names[job.spec.namespace, spec.name] = group
        if not spec.detached:
            job.groups[spec.id] = group
        queues.enqueue(state, group, None)
        if row["layout"]:
            self._reserve(group, row["layout"])

    def _reserve(self, group: Group, named: tuple[tuple[str, Any], ...]) -> None:
        state = self._state
        assert group.pool.number is not None
        layout = tuple((state.nodes[node].number if node else -1, rest) for node, rest in named)
        allowed = queues.bundle_nodes(state, group)
        number = state.ledger.restore_group(
            group.shapes, group.spec.strategy, group.pool.number, allowed, layout
        )
        if not number:
            raise ValueError(f"the group {group.name} does not fit where it was")
        group.inside.number = number
        group.pool.reservations += 1
        groups.announce(state, group)
        if groups.missing_bundles(state, group):
            groups.lose_bundles(state, group)

    def _actor(self, row: Row) -> None:
        state, job = self._state, self._placeholders.job(*row["job"])
        actor = Actor(
            **fields_from(Actor, row), job=job, client=self._creator(row, job), pool=self._pool(row["pool"])
        )
        spec, actor.pins = actor.spec, row["pinned"]
        state.actors[spec.id], actor.age = actor, next(state.numbers)
        self._placeholders.keep_object(spec.id).producer = None
        for id in actor.pins:
            self._placeholders.keep_object(id).pins += 1
        if actor.state is ActorState.DEAD:
            state.dead_actors.append(actor)
        else:
            job.actors[spec.id], actor.pool.users[actor] = actor, None
            if spec.name:
                state.actor_names[spec.namespace, spec.name] = actor
        if row["queued_needs"]:
            queues.enqueue(state, actor, rebuild(Needs, row["queued_needs"]))
        if row["worker"]:
            self._house(actor, row["worker"], row["places"])

    def _house(self, actor: Actor, row: Row, places: tuple[Any, ...]) -> None:
        state, node, number = self._state, self._state.nodes[row["node"]], actor.pool.number
        worker = actor.worker = self._placeholders.worker(row["id"], node, actor.job)
        worker.actor = actor
        _assign(worker, fields_from(Worker, row))
        if number is None:  # Its group was removed. It is ending, and its node stays closed until it has.
            return
        grants = [state.ledger.restore_grant(number, node.number, place) for place in places]
        if not all(grants):
            if not worker.ending:
                raise ValueError(f"the actor {actor.name} does not fit where it was")
            for grant in filter(None, grants):  # The same goes if its GPU failed, or its bundle was removed.
                state.ledger.release(grant)
            return
        workers.charge(state, worker, actor, grants)
        workers.relist(state, worker)

    def _object(self, id: int, row: Row) -> None:
        state, record, fields = (
            self._state,
            self._placeholders.keep_object(id),
            fields_from(SharedObject, row),
        )
        payload = fields.pop("payload")
        if row["producer"] is None:
            for inner in references_in(payload):
                self._placeholders.keep_object(inner)
            objects.resolve(state, id, payload)
        elif producer := self._placeholders.client(*row["producer"]):
            record.producer = producer
            producer.promised.add(id)
        _assign(record, fields)

    def _creator(self, row: Row, job: Job) -> Client:
        return self._placeholders.client(*row["client"]) or self._placeholders.departed(row["client"][0], job)

    def _pool(self, group: int) -> Pool:
        return pool_of(self._state, self._placeholders, group)


def pool_of(state: State, placeholders: Placeholders, group: int) -> Pool:
    """The cluster's pool for 0. A group that the journal lacks was removed."""
    if not group or group in state.groups:
        return state.groups[group].inside if group else state.cluster
    nobody, pool, spec = placeholders.nobody, Pool(None), GroupSpec(group, (), "PACK", (), "", False)
    pool.group = Group(
        name=f"{group:016x}",
        job=nobody.job,
        client=nobody,
        pool=state.cluster,
        spec=spec,
        shapes=[],
        inside=pool,
        state=GroupState.REMOVED,
    )
    return pool


def _assign(record: object, fields: Row) -> None:
    for name, value in fields.items():
        setattr(record, name, value)
