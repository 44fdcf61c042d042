"""Placement groups: reserved whole, removed with everything in them, given back once empty."""

from aliquot._control.state import priorities, queues
from aliquot._control.state.records import Actor, Asker, Client, Group, GroupState, Lane, Pool
from aliquot._control.state.state import HISTORY, LATER, State
from aliquot._control.work import actors, leases, workers
from aliquot._core import MAX_BUNDLES, FrameError, NodeSet, Shape
from aliquot._wire import messages, queries
from aliquot._wire.payloads import Payload, failure, group_removed
from aliquot._wire.specs import GroupSpec

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


def on_create_group(state: State, client: Client, message: messages.CreateGroup) -> None:
    spec, job = message.spec, client.job
    _check_spec(state, spec)
    if spec.name and (job.spec.namespace, spec.name) in state.group_names:
        state.answer(Asker(client, message.reply), False)
        return
    shapes = {amounts: queues.checked_shape(state, dict(amounts)) for amounts in dict.fromkeys(spec.bundles)}
    group = Group(
        name=spec.name or f"{spec.id:016x}",
        job=job,
        client=client,
        pool=job.pool,
        spec=spec,
        shapes=[shapes[amounts] for amounts in spec.bundles],
        inside=Pool(None),
    )
    group.inside.group = state.groups[spec.id] = group
    group.pool.users[group] = None
    state.changed(group)
    if spec.name:
        state.group_names[job.spec.namespace, spec.name] = group
    if not spec.detached:
        job.groups[spec.id] = group
    state.answer(Asker(client, message.reply), True)
    if job.ended or job.pool.removed:
        remove(state, group)
    else:
        queues.enqueue(state, group, None)


def on_remove_group(state: State, client: Client, message: messages.RemoveGroup) -> None:
    if group := state.groups.get(message.group):
        remove(state, group)


def await_ready(state: State, asker: Asker, query: queries.GroupReady) -> object:
    found = state.groups.get(query.group)
    if found is None:
        state.reply(asker, removed(query.group))
    elif found.state is GroupState.CREATED:
        return True
    else:
        found.when_ready.append(asker)
    return LATER


def fix_indices(state: State, group_id: int) -> None:
    """The program is about to see where these bundles are, or for 0 where all are, so none may swap."""
    for group in state.find_groups(group_id):
        if group.inside.number is not None:
            state.ledger.pin(group.inside.number)


def try_reserve(state: State, group: Group) -> bool:
    """Reserve the group's bundles, or those that it lost with a node."""
    inside, nodes = group.inside, queues.bundle_nodes(state, group)
    assert group.pool.number is not None
    if inside.number is not None:
        return state.ledger.repair(inside.number, nodes)
    inside.number = state.ledger.reserve(group.shapes, group.spec.strategy, group.pool.number, nodes) or None
    group.pool.reservations += inside.number is not None
    return inside.number is not None


def could_reserve(state: State, group: Group, after: list[int]) -> bool:
    """Whether `try_reserve` would succeed once these grants had ended."""
    return state.ledger.could_reserve(*_missing_part(state, group), after)


def could_reserve_later(state: State, group: Group) -> bool:
    """Whether it would once the grants that are expected to end had ended."""
    return state.ledger.could_reserve_later(*_missing_part(state, group))


def _missing_part(state: State, group: Group) -> tuple[list[Shape], str, int, list[NodeSet | None] | None]:
    number, shapes, nodes = group.inside.number, group.shapes, queues.bundle_nodes(state, group)
    assert group.pool.number is not None
    if number is not None:
        hosts = [state.ledger.bundle_node(number, index) for index in range(len(shapes))]
        lost = [index for index, host in enumerate(hosts) if host < 0]
        shapes, nodes = [shapes[index] for index in lost], [nodes[index] if nodes else None for index in lost]
        if group.spec.strategy == "STRICT_SPREAD":
            vacant = state.nodes_by_number.keys() - hosts
            nodes = [
                NodeSet(node for node in vacant if allowed is None or node in allowed) for allowed in nodes
            ]
    return shapes, group.spec.strategy, group.pool.number, nodes


def give_back(state: State, group: Group) -> None:
    assert group.inside.number is not None
    state.ledger.unreserve(group.inside.number)
    group.inside.number = None
    group.pool.reservations -= 1
    priorities.remove_holder(group, group)


def announce(state: State, group: Group) -> None:
    queues.dequeue(state, group)
    group.state = GroupState.CREATED
    state.changed(group)
    priorities.add_holder(group, group)
    if group.inside.queues:
        group.inside.waitlist.wake_all()
        state.unsettled[group.inside] = None
    _tell_waiters(state, group, True)


def lose_bundles(state: State, group: Group) -> None:
    if group.state is GroupState.CREATED:
        group.state, group.warned = GroupState.RESCHEDULING, False
        queues.enqueue(state, group, None, keep_age=True)


def remove(state: State, group: Group) -> None:
    spec, inside = group.spec, group.inside
    group.state = GroupState.REMOVED
    queues.dequeue(state, group)
    del state.groups[spec.id], group.pool.users[group]
    group.job.groups.pop(spec.id, None)
    state.changed(group)
    if spec.name:
        del state.group_names[group.job.spec.namespace, spec.name]
    _tell_waiters(state, group, removed(spec.id))
    for user in list(inside.users):
        if isinstance(user, Lane):
            leases.close_lane(state, user, group_removed())
        elif isinstance(user, Actor):
            actors.end(state, user, actors.group_removed(user))
        elif isinstance(user, Group):
            remove(state, user)
    for worker in list(inside.kept.values()):
        workers.kill(state, worker)
    state.removed_groups[spec.id] = group
    _forget_oldest(state)
    give_back_if_empty(state, inside)


def give_back_if_empty(state: State, pool: Pool) -> None:
    """A removed group keeps its devices until the last process on them is gone."""
    while pool.removed and pool.number is not None and not pool.holders and not pool.reservations:
        group, number = pool.group, pool.number
        assert group is not None
        pool = group.pool
        if pool.queues:
            pool.gainers.update(state.ledger.bundle_node(number, at) for at in range(len(group.shapes)))
        give_back(state, group)
        if pool.waitlist.has_sleepers:
            pool.waitlist.wake_sleepers(queues.resources_of(group))
        state.unsettled[pool] = None


def removed(group: int) -> Payload:
    return failure("TaskPlacementGroupRemoved", f"The placement group {group:016x} was removed.")


def _forget_oldest(state: State) -> None:
    """One that still holds devices stays, so that `status` can say who has them."""
    while len(state.removed_groups) > HISTORY:
        for group in state.removed_groups.values():
            if group.inside.number is None:
                break
        else:
            return
        del state.removed_groups[group.spec.id]
        group.inside = Pool(None)  # With their cycle, the two would wait for a full garbage collection.


def _check_spec(state: State, spec: GroupSpec) -> None:
    """The API lets none of this through. Later, in a pass over the queues, it would fail for everyone."""
    count = len(spec.bundles)
    is_sound = spec.strategy in _STRATEGIES and 0 < count <= MAX_BUNDLES and len(spec.selectors) in (0, count)
    if not is_sound or not spec.id or spec.id in state.groups or spec.id in state.removed_groups:
        raise FrameError("A group has an unknown strategy, the wrong number of bundles, or an id in use.")


def _tell_waiters(state: State, group: Group, payload: Payload) -> None:
    for asker in group.when_ready:
        state.reply(asker, payload)
    group.when_ready.clear()
