"""How this process's unfinished calls stand, for whoever asks. Everything here needs the guard."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aliquot._client.state.task_lane import TaskLane
from aliquot._core import Call, ObjectRef
from aliquot._wire import messages, queries

if TYPE_CHECKING:
    from aliquot._client.client import Client

Standing = dict[str, Any]


def on_inquiry(client: Client, inquiry: messages.Inquiry) -> None:
    for lane in client.task_lanes.values():
        lane.report()  # The asker's next question is for the controller.
    value: object = None
    match inquiry.question:
        case queries.FindCall(id):
            value = by_id(client, id)
        case queries.UnfinishedCalls(most):
            value = listed(client, most)
        case queries.Awaited():
            value = awaited(client)
    client.send(messages.Finding(inquiry.asker, inquiry.reply, value))


def listed(client: Client, most: int) -> list[Standing]:
    actors = {lane: actor for actor, lane in client.actor_lanes.items()}
    recorded = [call for call in client.unfinished_calls() if call.template.spec.recorded]
    return [_brief(call, actors.get(call.lane, 0)) for call in recorded[:most]]


def by_id(client: Client, id: int) -> Standing | None:
    if id in client.awaited_groups:
        return {"elsewhere": client.awaited_groups[id]}
    calls = (c for c in client.unfinished_calls() if 0 <= id - c.id < max(c.template.spec.num_returns, 1))
    call = next(calls, None)
    return None if call is None else of_call(client, call)


def awaited(client: Client) -> tuple[Standing, bool] | None:
    """What a worker is blocked on, and whether it will wait for that however long it takes."""
    for refs, for_ever in list(client.waits.values()):
        if (ref := next((ref for ref in refs if not ref._done), None)) is not None:
            return of_reference(client, ref), for_ever
    return None


def of_reference(client: Client, ref: ObjectRef[Any]) -> Standing:
    if ref._call is not None:
        return of_call(client, ref._call)
    return {"elsewhere": client.awaited_groups.get(ref._id, ref._id)}


def of_call(client: Client, call: Call) -> Standing:
    """If it waits for an argument, `source` is the far end of that chain, and `between` counts the rest."""
    actor = next((actor for actor, lane in client.actor_lanes.items() if lane is call.lane), 0)
    found = _brief(call, actor) | {"caller": client.identity.client}
    if not call.unresolved:
        first = next((other for other in call.lane.queue if not other.cancelled), None)
        if call.link is None and first is not None and first.unresolved:
            found["behind"] = of_call(client, first)
        return found
    (place, ref), between = _missing_argument(call), 0
    while ref._call is not None and ref._call.unresolved:
        ref, between = _missing_argument(ref._call)[1], between + 1
    return found | {"argument": place, "between": between, "source": _end_of_chain(client, ref)}


def _end_of_chain(client: Client, ref: ObjectRef[Any]) -> Standing:
    """Named by id if it is held up in turn, so that no answer nests without bound."""
    call = ref._call
    if call is not None and call.link is None and call.lane.ordered:
        return {"elsewhere": ref._id, "caller": client.identity.client}
    return of_reference(client, ref)


def _missing_argument(call: Call) -> tuple[int | str, ObjectRef[Any]]:
    return next((place, ref) for place, ref in call.inputs if not ref._done)


def _brief(call: Call, actor: int) -> Standing:
    return {
        "id": call.id,
        "name": call.template.spec.name,
        "actor": actor,
        "lane": call.lane.number if isinstance(call.lane, TaskLane) else 0,
        "worker": call.link.worker if call.link is not None else 0,
        "unready": bool(call.unresolved),
    }
