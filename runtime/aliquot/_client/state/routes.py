"""The tables that say which way a call goes: a lane for each shape of task, and for each actor."""

from __future__ import annotations

from aliquot._client.state.actor_lane import ActorLane
from aliquot._client.state.lanes import CallLane
from aliquot._client.state.links import Links
from aliquot._client.state.ports import Ports
from aliquot._client.state.references import References
from aliquot._client.state.requests import Requests
from aliquot._client.state.task_lane import TaskLane
from aliquot._core import Call, Template
from aliquot._wire import messages
from aliquot._wire.calls import CallSpec
from aliquot._wire.payloads import Payload, blob_in, group_removed
from aliquot._wire.specs import TaskSpec

MOST_TEMPLATES = 4096
WORTH_FOLLOWING = 100 << 10  # Bytes of arguments on one node.


class Routes:
    def __init__(
        self, ports: Ports, requests: Requests, references: References, links: Links, node: str
    ) -> None:
        self._node = node
        self._ports, self._requests, self._references, self._links = ports, requests, references, links
        self.task_lanes: dict[TaskSpec, TaskLane] = {}
        self.actor_lanes: dict[int, ActorLane] = {}
        self._by_number: dict[int, TaskLane] = {}
        self._by_worker: dict[int, ActorLane] = {}
        self._templates: dict[tuple[CallSpec, int], Template] = {}

    def template(self, spec: CallSpec, retries: int) -> Template:
        template = self._templates.get((spec, retries))
        if template is None:
            if len(self._templates) >= MOST_TEMPLATES:
                self._templates.clear()
            template = self._templates[spec, retries] = Template(self._requests.ids.take(), spec, retries)
        return template

    def task_lane(self, spec: TaskSpec) -> TaskLane:
        if lane := self.task_lanes.get(spec):
            return lane
        with self._ports.lock:
            if spec not in self.task_lanes:
                lane = TaskLane(self._ports, self._references, self._links, self._requests.ids.take(), spec)
                self.task_lanes[spec] = self._by_number[lane.number] = lane
                self._ports.post(messages.OpenLane(lane.number, spec))
                self._refuse_if_failed(lane)
            return self.task_lanes[spec]

    def actor_lane(self, actor: int, ordered: bool, max_pending_calls: int, watch: bool = True) -> ActorLane:
        """The process that creates an actor hears of it without asking, and passes `watch=False`."""
        with self._ports.lock:
            if actor not in self.actor_lanes:
                lane = ActorLane(
                    self._ports.lock, self._references, self._links, actor, ordered, max_pending_calls
                )
                self.actor_lanes[actor] = lane
                if watch:
                    self._ports.send(messages.WatchActor(actor))
                self._refuse_if_failed(lane)
            return self.actor_lanes[actor]

    # The rest need the lock.

    def lanes(self) -> list[CallLane]:
        return [*self.task_lanes.values(), *self.actor_lanes.values()]

    def near_inputs(self, call: Call) -> CallLane:
        """The lane for a call whose arguments have values: a task prefers the node that has most of them."""
        lane = call.lane
        sizes: dict[str, int] = {}
        for _, payload in call.inputs or ():
            if blob := blob_in(payload):
                sizes[blob[1]] = sizes.get(blob[1], 0) + blob[2]
        if not sizes or not isinstance(lane, TaskLane) or lane.failure is not None:
            return lane
        node, needs = max(sizes, key=sizes.__getitem__), lane.spec.needs
        if node == self._node or sizes[node] < WORTH_FOLLOWING or needs.node or needs.spread:
            return lane
        return self.task_lane(lane.spec._replace(needs=needs._replace(near=node)))

    def unfinished_calls(self) -> list[Call]:
        return [*(call for lane in self.lanes() for call in lane.unsent()), *self._links.calls_in_flight()]

    def report_exactly(self) -> None:
        for lane in self.task_lanes.values():
            lane.return_idle_leases()
            lane.report()

    def kill_actor(self, actor: int, death: Payload) -> None:
        """Later calls fail with `death`. If that is None, the actor may restart, and they wait for it."""
        self._ports.send(messages.KillActor(actor, death is not None))
        lane = self.actor_lanes.get(actor)
        if lane is not None and death is not None:
            lane.refuse(death)
        elif lane is not None:
            lane.expect_restart()

    def remove_group(self, group: int) -> None:
        self._ports.send(messages.RemoveGroup(group))
        for lane in list(self.task_lanes.values()):
            if lane.spec.needs.group == group:
                lane.refuse(group_removed())

    def on_leased(self, message: messages.Leased) -> None:
        if self._requests.failure is None and (lane := self._by_number.get(message.lane)):
            lane.on_leased(message)

    def on_recount(self, message: messages.Recount) -> None:
        for lane in self.task_lanes.values():
            lane.recount()

    def on_lane_failed(self, message: messages.LaneFailed) -> None:
        if lane := self._by_number.pop(message.lane, None):
            del self.task_lanes[lane.spec]
            lane.refuse(message.failure)

    def on_actor_at(self, message: messages.ActorAt) -> None:
        if lane := self.actor_lanes.get(message.actor):
            self._by_worker[message.worker] = lane
            lane.move_to(message)

    def on_worker_gone(self, message: messages.WorkerGone) -> None:
        if lane := self._by_worker.pop(message.worker, None):
            lane.leave(message.worker)
        self._links.on_worker_gone(message)

    def on_actor_dead(self, message: messages.ActorDead) -> None:
        if lane := self.actor_lanes.pop(message.actor, None):
            lane.refuse(message.failure)

    def _refuse_if_failed(self, lane: CallLane) -> None:
        if self._requests.failure is not None:
            lane.refuse(self._requests.failure)
