"""Groups that gain and lose bundles. A removed bundle keeps its index, with no amounts, so no other moves."""

from collections.abc import Collection

from aliquot._control.state import queues
from aliquot._control.state.records import Actor, Asker, Group, GroupState, Lane, Worker
from aliquot._control.state.state import State
from aliquot._control.work import actors, groups, leases, workers
from aliquot._core import MAX_BUNDLES, FrameError
from aliquot._wire import queries
from aliquot._wire.payloads import failure
from aliquot._wire.specs import GroupSpec

_GONE = "the group has been removed"


def add_bundles(state: State, asker: Asker, query: queries.AddBundles) -> int | str:
    """Answer with the first new index, or with why there is none."""
    added = query.bundles
    if not (added and all(added) and len(query.selectors) in (0, len(added))):
        raise FrameError("A group is to gain no bundle, an empty one, or the wrong number of selectors.")
    group = state.groups.get(query.group)
    if group is None:
        return _GONE
    spec, first = group.spec, len(group.shapes)
    if (earlier := dict(spec.additions).get(query.request)) is not None:
        return earlier
    if first + len(added) > MAX_BUNDLES:
        return f"a group has at most {MAX_BUNDLES:,} bundles, counting the removed ones. Make another"
    selectors = spec.selectors
    if selectors or query.selectors:
        selectors = (selectors or ((),) * first) + (query.selectors or ((),) * len(added))
    additions = (*spec.additions, (query.request, first))
    _adopt(
        state, group, spec._replace(bundles=spec.bundles + added, selectors=selectors, additions=additions)
    )
    if group.inside.number is not None:
        group.first_new = group.first_new or first
    if group.state is GroupState.CREATED:
        group.state, group.warned = GroupState.RESCHEDULING, False
        queues.enqueue(state, group, None)  # A new request, so it goes behind those that wait.
    return first


def remove_bundles(state: State, asker: Asker, query: queries.RemoveBundles) -> str:
    """Answer with why not, or with nothing."""
    group, indices = state.groups.get(query.group), set(query.indices)
    if group is None:
        return ""  # So are its bundles.
    if strays := sorted(index for index in indices if not 0 <= index < len(group.shapes)):
        return f"it has no bundle {strays[0]}, only 0 to {len(group.shapes) - 1}"
    bundles = tuple(() if index in indices else amounts for index, amounts in enumerate(group.spec.bundles))
    if not any(bundles):
        return "it would have none left. Use remove_placement_group()"
    _end_users(state, group, indices)
    _adopt(state, group, group.spec._replace(bundles=bundles))
    if group.queue is not None and not groups.missing_bundles(state, group):
        groups.announce(state, group)
    return ""


def lose_places(state: State, numbers: Collection[int], why: str) -> None:
    """The ledger has retired bundles of these groups: end the work in those, and have them placed again."""
    for group in [group for group in state.groups.values() if group.inside.number in numbers]:
        _empty_retired(state, group, why)
        groups.lose_bundles(state, group)


def end_work(state: State, worker: Worker, why: str) -> None:
    """As if it had crashed, so its task is retried, or its actor restarted, if that is allowed."""
    if worker.actor is not None:
        workers.kill(state, worker, actors.died(worker.actor, why))
    else:
        workers.kill(
            state, worker, failure("WorkerCrashedError", f"The task {worker.label} was ended: {why}.")
        )


def _adopt(state: State, group: Group, spec: GroupSpec) -> None:
    shapes = {amounts: queues.checked_shape(state, dict(amounts)) for amounts in dict.fromkeys(spec.bundles)}
    was_waiting = group.queue is not None
    queues.dequeue(state, group)  # Its queue was for groups like it, and knows what those need.
    group.resize(spec, [shapes[amounts] for amounts in spec.bundles])
    state.changed(group)
    if was_waiting:
        queues.enqueue(state, group, None, keep_age=True)
    if group.inside.number is None:
        return
    inner = state.ledger.resize(group.inside.number, group.shapes, queues.bundle_nodes(state, group))
    why = f"its bundle was removed from the placement group {group.name}"
    _empty_retired(state, group, why)
    lose_places(state, inner, why)
    groups.return_retired(state)


def _empty_retired(state: State, group: Group, why: str) -> None:
    inside = group.inside
    for worker in list(inside.holders.values()):
        if any(map(state.ledger.is_retired, worker.grants)):
            end_work(state, worker, why)
    for queue in inside.queues.values():
        queue.minimums = None  # Which CPUs are waived may have changed.
    inside.waitlist.wake_all()
    state.unsettled[inside] = None


def _end_users(state: State, group: Group, indices: set[int]) -> None:
    """The actors that are in these bundles or bound to them, and the tasks that are bound to them."""
    for user in list(group.inside.users):
        if isinstance(user, Lane) and (gone := indices.intersection(user.spec.needs.bundles)):
            text = f"Bundle {min(gone)} was removed from the placement group {group.name}."
            leases.close_lane(state, user, failure("TaskPlacementGroupRemoved", text))
        elif isinstance(user, Actor) and (gone := indices.intersection(_bundles_of(state, user))):
            reason = f"its bundle {min(gone)} was removed from the placement group {group.name}"
            actors.end(state, user, actors.died(user, reason, "ActorPlacementGroupRemoved"))


def _bundles_of(state: State, actor: Actor) -> Collection[int]:
    if actor.worker is not None and actor.worker.grants:
        return [state.ledger.grant_bundle(grant) for grant in actor.worker.grants]
    needs = actor.queue.needs if actor.queue else None  # A restart binds it to the bundle that it had.
    return (needs or actor.spec.needs).bundles
