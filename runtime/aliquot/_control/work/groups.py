"""Placement groups: reserved whole, removed with everything in them, given back once empty."""

from collections.abc import Sequence

from aliquot._control.state import priorities, queues
from aliquot._control.state.records import Actor, Asker, Client, Group, GroupState, Lane, Pool, Request
from aliquot._control.state.state import HISTORY, LATER, State
from aliquot._control.work import actors, leases, workers
from aliquot._core import MAX_BUNDLES, FrameError, NodeSet, Shape
from aliquot._wire import messages, queries
from aliquot._wire.payloads import Payload, failure, group_removed
from aliquot._wire.specs import GroupSpec

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
_Terms = tuple[list[Shape], str, int, list[NodeSet | None] | None]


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


def missing_bundles(state: State, group: Group) -> list[int]:
    """The indices of those that it wants, and does not hold."""
    number = group.inside.number
    return [
        index
        for index, amounts in enumerate(group.spec.bundles)
        if amounts and (number is None or state.ledger.bundle_node(number, index) < 0)
    ]


def next_bundles(state: State, group: Group) -> list[int]:
    """Those to be placed together next. Lost ones do not wait for new ones, which may never fit."""
    missing = missing_bundles(state, group)
    lost = [index for index in missing if index < group.first_new]
    return lost if lost and group.inside.number is not None else missing


def holds_up(state: State, group: Group, request: Request) -> bool:
    """Whether a request inside the group could use a bundle that the group is waiting for."""
    needs = request.queue.needs if request.queue and group.inside.number else None
    missing = missing_bundles(state, group)
    return bool(missing) and not (needs and needs.bundles and set(missing).isdisjoint(needs.bundles))


def try_reserve(state: State, group: Group) -> bool:
    """Reserve all the group's bundles, or else its `next_bundles`."""
    inside, nodes = group.inside, queues.bundle_nodes(state, group)
    assert group.pool.number is not None
    if inside.number is not None:
        return state.ledger.repair(inside.number, nodes, max(next_bundles(state, group), default=-1) + 1)
    inside.number = state.ledger.reserve(group.shapes, group.spec.strategy, group.pool.number, nodes) or None
    group.pool.reservations += inside.number is not None
    return inside.number is not None


def unplace(state: State, group: Group, indices: Sequence[int]) -> None:
    """Undo the `try_reserve` that has just placed these bundles of a group that had others."""
    assert group.inside.number is not None
    for index in indices:
        state.ledger.displace(group.inside.number, index)
    state.ledger.return_retired()


def could_reserve(state: State, group: Group, after: list[int]) -> bool:
    """Whether `try_reserve` would succeed once these grants had ended."""
    return state.ledger.could_reserve(*_missing_part(state, group), after)


def could_reserve_later(state: State, group: Group) -> bool:
    """Whether it would once the grants that are expected to end had ended."""
    return state.ledger.could_reserve_later(*_missing_part(state, group))


def nodes_left(state: State, group: Group, indices: Sequence[int]) -> set[int] | None:
    """Where a strict strategy lets these bundles go, given where the others are. None allows every node."""
    number, strategy = group.inside.number, group.spec.strategy
    if number is None or not strategy.startswith("STRICT"):
        return None
    others = set(range(len(group.shapes))).difference(indices)
    hosts = {state.ledger.bundle_node(number, index) for index in others} - {-1}
    if not hosts:
        return None
    return hosts if strategy == "STRICT_PACK" else state.nodes_by_number.keys() - hosts


def terms_for(state: State, group: Group, indices: Sequence[int]) -> _Terms:
    """What to ask the ledger about some of a group's bundles."""
    assert group.pool.number is not None
    selected = queues.bundle_nodes(state, group)
    nodes = [selected[index] if selected else None for index in indices]
    if (left := nodes_left(state, group, indices)) is not None:
        narrowed = {
            allowed: NodeSet(node for node in left if allowed is None or node in allowed)
            for allowed in dict.fromkeys(nodes)
        }
        nodes = [narrowed[allowed] for allowed in nodes]
    return [group.shapes[index] for index in indices], group.spec.strategy, group.pool.number, nodes


def _missing_part(state: State, group: Group) -> _Terms:
    assert group.pool.number is not None
    if group.inside.number is None:
        return group.shapes, group.spec.strategy, group.pool.number, queues.bundle_nodes(state, group)
    return terms_for(state, group, next_bundles(state, group))


def give_back(state: State, group: Group) -> None:
    assert group.inside.number is not None
    return_retired(state)
    state.ledger.unreserve(group.inside.number)
    group.inside.number = None
    group.pool.reservations -= 1
    priorities.remove_holder(group, group)


def return_retired(state: State) -> None:
    """A bundle that was removed or moved keeps its devices until the last process on them is gone."""
    if returned := state.ledger.return_retired():
        pools = {pool.number: pool for pool in state.pools()}
        for number, node in returned:
            if pool := pools.get(number):
                pool.gainers.add(node)
                pool.waitlist.wake_sleepers()
                state.unsettled[pool] = None


def announce(state: State, group: Group) -> None:
    queues.dequeue(state, group)
    priorities.add_holder(group, group)
    if group.inside.queues:
        group.inside.waitlist.wake_all()
        state.unsettled[group.inside] = None
    if group.first_new and missing_bundles(state, group):
        queues.enqueue(state, group, None, keep_age=True)
        return
    group.state, group.first_new = GroupState.CREATED, 0
    state.changed(group)
    _tell_waiters(state, group, True)


def lose_bundles(state: State, group: Group) -> None:
    if group.state is GroupState.CREATED:
        group.state, group.warned = GroupState.RESCHEDULING, False
        queues.enqueue(state, group, None, keep_age=True)
    elif group.queue is not None:
        group.pool.waitlist.wake(group.queue)
        state.unsettled[group.pool] = None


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
    is_sound = is_sound and all(spec.bundles)
    if not is_sound or not spec.id or spec.id in state.groups or spec.id in state.removed_groups:
        raise FrameError("A group has an unknown strategy, the wrong number of bundles, or an id in use.")


def _tell_waiters(state: State, group: Group, payload: Payload) -> None:
    for asker in group.when_ready:
        state.reply(asker, payload)
    group.when_ready.clear()
