"""A process's connection to its agent, and everything that hangs from it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from aliquot._client.shell.background import Background
from aliquot._client.shell.values import Objects
from aliquot._client.state import call_status
from aliquot._client.state.actor_lane import ActorLane
from aliquot._client.state.inputs import Inputs
from aliquot._client.state.links import Links
from aliquot._client.state.task_lane import TaskLane
from aliquot._core import Call, Channel, Hub, Ids, ObjectRef, Template, block_on, decode_message
from aliquot._wire import messages, queries
from aliquot._wire.calls import CallSpec
from aliquot._wire.messages import Message, from_frame, to_frame
from aliquot._wire.payloads import Payload, failure, group_removed
from aliquot._wire.specs import Identity, TaskSpec

MOST_TEMPLATES = 4096


class Host(Protocol):
    """What a worker adds to its client."""

    def block(self, wait: Callable[[float], bool], timeout: float) -> bool: ...
    def running(self) -> object: ...


class Client:
    """Mutable state is changed under `guard`. Methods named on_* handle messages, and hold it already."""

    def __init__(self, identity: Identity, arena_fd: int) -> None:
        self.identity = identity
        self.address = identity.address
        self.runtime_env: dict[str, Any] = decode_message(identity.runtime_env)
        self.host: Host | None = None
        self.failure: Payload = None  # Set once the runtime is out of reach.
        self.hub = Hub()
        self.guard = self.hub.guard
        self.background = Background(self.hub)
        self.ids = Ids(identity.id_block, lambda: self.ask(queries.IdBlock()))
        self.objects = Objects(self, arena_fd)
        self.inputs = Inputs(self)
        self.links = Links(self)
        self.task_lanes: dict[TaskSpec, TaskLane] = {}
        self.lanes_by_number: dict[int, TaskLane] = {}
        self.actor_lanes: dict[int, ActorLane] = {}
        self.expected: dict[int, ObjectRef[Any]] = {}  # Resolved by an Answer.
        self.awaited_groups: dict[int, int] = {}  # For each unresolved `ready()`, by id, its group.
        # What a worker's threads are blocked on, and whether nothing short of all of it will do.
        self.waits: dict[int, tuple[list[ObjectRef[Any]], bool]] = {}
        self.promises = self.promises_fenced = 0  # Messages that others will rely on having arrived.
        self.channel = Channel()
        self._templates: dict[tuple[CallSpec, int], Template] = {}
        self.handlers: dict[type, Callable[[Any], None]] = {
            messages.Answer: self.on_answer,
            messages.Leased: self.on_leased,
            messages.LaneFailed: self.on_lane_failed,
            messages.ActorAt: self.on_actor_at,
            messages.ActorDead: self.on_actor_dead,
            messages.SpillFile: self.objects.blobs.on_spill_file,
            messages.Cancel: self.objects.on_cancel,
            messages.Connected: self.links.on_connected,
            messages.HungUp: self.links.on_hung_up,
            messages.LeaseClosed: self.links.on_lease_closed,
            messages.WorkerGone: self.links.on_worker_gone,
            messages.Output: _print_output,
            messages.Inquiry: lambda inquiry: call_status.on_inquiry(self, inquiry),
        }

    def start(self, channel: Channel, early_frames: list[Any]) -> None:
        self.channel = channel
        self.hub.add(channel, channel.fd, self.on_frames, self.on_disconnected)
        self.on_frames(early_frames)
        self.background.start()

    def send(self, message: Message) -> None:
        self.channel.send(to_frame(message))

    def post(self, message: Message) -> None:
        """As `send`, for what can wait a millisecond to share a write."""
        self.channel.post(to_frame(message))

    def request(self, make: Callable[[int], Message]) -> ObjectRef[Any]:
        """Send the message that `make` builds around a reply id, and return a reference to the answer."""
        with self.guard:
            ref: ObjectRef[Any] = ObjectRef(self.objects, self.ids.take_spare())
            if self.failure is not None:
                ref._resolve(self.failure)
            else:
                self.send(make(ref._id))
                self.expected[ref._id] = ref
        return ref

    def ask_later(self, query: queries.Query) -> ObjectRef[Any]:
        return self.request(lambda reply: messages.Ask(reply, query))

    def ask(self, query: queries.Query) -> Any:
        return self.await_answer(self.ask_later(query))

    def await_answer(self, ref: ObjectRef[Any]) -> Any:
        """Unlike `get`, this lends no CPU: the answer does not wait for other work."""
        block_on(self.hub, [ref], 1, -1, False)
        return self.objects.load(ref)

    def fence(self) -> None:
        """Wait until the controller has what this process told it, before others hear of it directly."""
        promises = self.promises
        if promises > self.promises_fenced:
            self.ask(queries.Barrier())
            self.promises_fenced = max(promises, self.promises_fenced)

    def block(self, refs: list[ObjectRef[Any]], needed: int, timeout: float, ends_on_failure: bool) -> bool:
        """Wait for `needed` of `refs`. A negative timeout is none."""
        if self.host is None or timeout == 0:
            return block_on(self.hub, refs, needed, timeout, ends_on_failure)
        self.waits[id(refs)] = refs, needed == len(refs) and timeout < 0
        try:
            return self.host.block(
                lambda left: block_on(self.hub, refs, needed, left, ends_on_failure), timeout
            )
        finally:
            self.waits.pop(id(refs), None)

    def template(self, spec: CallSpec, retries: int) -> Template:
        template = self._templates.get((spec, retries))
        if template is None:
            if len(self._templates) >= MOST_TEMPLATES:
                self._templates.clear()
            template = self._templates[spec, retries] = Template(self.ids.take(), spec, retries)
        return template

    def task_lane(self, spec: TaskSpec) -> TaskLane:
        if lane := self.task_lanes.get(spec):
            return lane
        with self.guard:
            if spec not in self.task_lanes:
                lane = self.task_lanes[spec] = TaskLane(self, self.ids.take_spare(), spec)
                self.lanes_by_number[lane.number] = lane
                self.post(messages.OpenLane(lane.number, spec))
            return self.task_lanes[spec]

    def actor_lane(self, actor: int, ordered: bool, max_pending_calls: int, watch: bool = True) -> ActorLane:
        with self.guard:
            if actor not in self.actor_lanes:
                self.actor_lanes[actor] = ActorLane(self, ordered, max_pending_calls)
                if watch:
                    self.send(messages.WatchActor(actor))
            return self.actor_lanes[actor]

    def remove_group(self, group: int) -> None:
        """No later call of this process slips through to a worker in the group."""
        with self.guard:
            self.send(messages.RemoveGroup(group))
            for lane in self.task_lanes.values():
                if lane.spec.needs.group == group:
                    lane.refuse(group_removed())
        if self.actor_lanes:  # Only the controller knows their groups. Their deaths come before its answer.
            block_on(self.hub, [self.ask_later(queries.Barrier())], 1, -1, False)

    def unfinished_calls(self) -> list[Call]:
        """Call under the guard."""
        lanes = (*self.task_lanes.values(), *self.actor_lanes.values())
        return [*(call for lane in lanes for call in lane.unsent()), *self.links.calls_in_flight()]

    def report_exactly(self) -> None:
        """Bring the controller up to date, so that a query after this sees what the program has seen."""
        with self.guard:
            self.background.run_chores()
            for lane in self.task_lanes.values():
                lane.return_idle_leases()
                lane.report()

    def on_frames(self, frames: list[Any]) -> None:
        for frame in frames:
            message = from_frame(frame)
            self.handlers[type(message)](message)
        self.hub.flush()

    def on_answer(self, message: messages.Answer) -> None:
        if (ref := self.expected.pop(message.id, None)) is not None:
            ref._resolve(message.payload)

    def on_leased(self, message: messages.Leased) -> None:
        if self.failure is None and (lane := self.lanes_by_number.get(message.lane)):
            lane.on_leased(message)

    def on_lane_failed(self, message: messages.LaneFailed) -> None:
        if lane := self.lanes_by_number.pop(message.lane, None):
            del self.task_lanes[lane.spec]
            lane.refuse(message.failure)

    def on_actor_at(self, message: messages.ActorAt) -> None:
        if lane := self.actor_lanes.get(message.actor):
            lane.move_to(message)

    def on_actor_dead(self, message: messages.ActorDead) -> None:
        if lane := self.actor_lanes.pop(message.actor, None):
            lane.refuse(message.failure)

    def on_disconnected(self) -> None:
        fault = f" {self.channel.fault}" if self.channel.fault else ""
        if self.host is not None:
            print(fault, end="", file=sys.stderr, flush=True)
            os._exit(1)
        self.fail_everything(
            f"The connection to aliquot's agent is lost: it was stopped or killed.{fault} "
            f"Call shutdown(), then init(), to start again."
        )

    def fail_calls(self, reason: str) -> None:
        if self.failure is None:
            self.failure = failure("RaySystemError", reason)
            for lane in (*self.task_lanes.values(), *self.actor_lanes.values()):
                lane.refuse(self.failure)
            self.links.fail_all(self.failure)

    def fail_everything(self, reason: str) -> None:
        self.fail_calls(reason)
        while self.expected:
            self.expected.popitem()[1]._resolve(self.failure)

    def close(self) -> None:
        with self.guard:
            self.fail_everything("The runtime was shut down, and its calls, actors and objects with it.")
            self.background.stopped = True
            self.hub.close()
        self.background.join()
        self.objects.close()

    def abandon(self) -> None:
        """In a forked child, where nothing may touch the parent's sockets or wait for its threads."""
        self.failure = failure(
            "RaySystemError",
            "This reference or handle came through fork(), and works only in the parent process. "
            "Pass values to the child, or have it call init() and get_actor().",
        )
        self.background.stopped = True
        self.hub.abandon()
        for lane in (*self.task_lanes.values(), *self.actor_lanes.values()):
            lane.direct = False


def _print_output(message: messages.Output) -> None:
    stream = sys.stdout if message.stream == 1 else sys.stderr
    prefix = f"({message.label}) " if message.label else ""
    text = "".join(f"{prefix}{line}\n" for line in message.lines)
    with suppress(OSError, ValueError, AttributeError):  # The program may have closed the stream.
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(text.encode("ascii", "backslashreplace").decode())
        stream.flush()
