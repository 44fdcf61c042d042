"""What this process's unfinished calls are waiting for, for whoever asks. Everything needs the lock."""

from __future__ import annotations

from typing import Any

from aliquot._client.state.actor_lane import ActorLane
from aliquot._client.state.links import Links
from aliquot._client.state.ports import Ports
from aliquot._client.state.routes import Routes
from aliquot._client.state.task_lane import TaskLane
from aliquot._core import Call, ObjectRef
from aliquot._wire import messages, queries

Status = dict[str, Any]


class CallStatus:
    def __init__(self, ports: Ports, routes: Routes, links: Links, client: int) -> None:
        self._ports, self._routes, self._links, self._client = ports, routes, links, client
        self.awaited_groups: dict[int, int] = {}  # For each unresolved `ready()`, by id, its group.
        # What a worker's threads are blocked on, and whether nothing short of all of it will do.
        self.waits: dict[int, tuple[list[ObjectRef[Any]], bool]] = {}

    def on_inquiry(self, inquiry: messages.Inquiry) -> None:
        for lane in self._routes.task_lanes.values():
            lane.report()  # The asker's next question is for the controller.
        value: object = None
        match inquiry.question:
            case queries.FindCall(id):
                value = self._by_id(id)
            case queries.UnfinishedCalls(most):
                value = self._listed(most)
            case queries.HeldUpCalls(most):
                value = self._held_up(most)
            case queries.Awaited():
                value = self._awaited()
        self._ports.send(messages.Finding(inquiry.asker, inquiry.reply, value))

    def of_reference(self, ref: ObjectRef[Any]) -> Status:
        if ref._call is not None:
            return self._of_call(ref._call)
        return self._in_graph(ref._id) or {"elsewhere": self.awaited_groups.get(ref._id, ref._id)}

    def _in_graph(self, id: int) -> Status | None:
        actors = next(filter(None, (graph.actors_behind(id) for graph in self._links.graphs())), None)
        return {"graph": actors} if actors else None

    def _listed(self, most: int) -> list[Status]:
        recorded = [call for call in self._routes.unfinished_calls() if call.template.spec.recorded]
        return [_brief(call) for call in recorded[:most]]

    def _held_up(self, most: int) -> tuple[int, list[tuple[int, int, Status]]]:
        """A batch is the calls of one name that lack an argument, or those that were sent to one actor.

        Each is given as its size, the id of its oldest call, and its newest call.
        """
        calls = self._routes.unfinished_calls()
        batches: dict[object, list[Call]] = {}
        for call in calls:
            if call.unresolved:
                batches.setdefault(call.template.spec.name, []).append(call)
            elif call.link is not None and isinstance(call.lane, ActorLane):
                batches.setdefault(call.lane, []).append(call)
        recorded = (batch for batch in batches.values() if batch[-1].template.spec.recorded)
        ranked = sorted(recorded, key=lambda batch: (bool(batch[0].unresolved), len(batch)), reverse=True)
        return len(calls), [(len(batch), batch[0].id, _brief(batch[-1])) for batch in ranked[:most]]

    def _by_id(self, id: int) -> Status | None:
        if id in self.awaited_groups:
            return {"elsewhere": self.awaited_groups[id]}
        for call in self._routes.unfinished_calls():
            if 0 <= id - call.id < max(call.template.spec.num_returns, 1):
                return self._of_call(call)
        return self._in_graph(id)

    def _awaited(self) -> tuple[Status, bool] | None:
        """What a worker is blocked on, and whether it will wait for that however long it takes."""
        for refs, for_ever in list(self.waits.values()):
            if (ref := next((ref for ref in refs if not ref._done), None)) is not None:
                return self.of_reference(ref), for_ever
        return None

    def _of_call(self, call: Call) -> Status:
        """If it waits for an argument, `source` is the far end of that chain, and `between` its length."""
        found = _brief(call) | {"caller": self._client, "timeout": call.template.spec.timeout}
        if not call.unresolved:
            first = next((other for other in call.lane.queue if not other.cancelled), None)
            if call.link is None and first is not None and first.unresolved:
                found["behind"] = self._of_call(first)
            return found
        (place, ref), between = _missing_argument(call), 0
        while ref._call is not None and ref._call.unresolved:
            ref, between = _missing_argument(ref._call)[1], between + 1
        return found | {"argument": place, "between": between, "source": self._end_of_chain(ref)}

    def _end_of_chain(self, ref: ObjectRef[Any]) -> Status:
        """Named by id if it is held up in turn, so that no answer nests without bound."""
        call = ref._call
        if call is not None and call.link is None and call.lane.ordered:
            return {"elsewhere": ref._id, "caller": self._client}
        return self.of_reference(ref)


def _missing_argument(call: Call) -> tuple[int | str, ObjectRef[Any]]:
    return next((place, ref) for place, ref in call.inputs or () if not ref._done)


def _brief(call: Call) -> Status:
    return {
        "id": call.id,
        "name": call.template.spec.name,
        "actor": call.lane.actor if isinstance(call.lane, ActorLane) else 0,
        "lane": call.lane.number if isinstance(call.lane, TaskLane) else 0,
        "worker": call.link.worker if call.link is not None else 0,
        "unready": bool(call.unresolved),
    }
