"""Connections to workers, and what becomes of their calls when one closes."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, Protocol

from aliquot._client.state.deadlines import Deadlines
from aliquot._client.state.lanes import CallLane
from aliquot._client.state.ports import Ports
from aliquot._client.state.references import Contained, References
from aliquot._client.state.streams import Stream
from aliquot._core import Call, FrameDecoder, Link
from aliquot._wire import calls, messages
from aliquot._wire.payloads import HANDED_OVER, Payload, failure

# A closed socket does not say why. The controller does, once the worker's tree or node is known to be gone.
NOTICE_SECONDS = 20.0


class LineageKeeper(Protocol):
    def note_result(self, call: Call, position: int, payload: Payload) -> None: ...
    def resubmit(self, call: Call) -> None: ...


class Graph(Protocol):
    """This process's part of a compiled graph, which sends values on a link."""

    def on_value(self, run: int, slot: int, payload: Payload, contained: Contained) -> None: ...
    def on_break(self, cause: Payload) -> None: ...
    def actors_behind(self, id: int) -> list[int]:
        """The graph's actors, if this is the id of one of its unfinished results."""


def deliver_value(references: References, graph: Graph | None, run: int, slot: int, payload: Payload) -> None:
    """Take over what the sender held for this process, even if the graph has been closed meanwhile."""
    contained = None
    if type(payload) is tuple and payload[2]:
        if payload[0] == HANDED_OVER and references.local_blobs is not None:
            payload = references.local_blobs.take_over(payload)
        contained = references.receive(payload)
    if graph is not None:
        graph.on_value(run, slot, payload, contained)


class WorkerLink(Link):
    def __init__(
        self, references: References, deadlines: Deadlines, lineage: LineageKeeper, worker: int, node: str
    ) -> None:
        super().__init__()
        self._lineage, self.node = lineage, node
        self._references, self._deadlines, self.worker = references, deadlines, worker
        self.owner: CallLane | None = None  # For an actor's worker, its lane, even while `lane` is None.
        self.notice: messages.WorkerGone | None = None
        self.closed_lease = self.last_turn = 0  # The latest lease known to be closed, and its last call.
        self.graphs: dict[int, Graph] = {}
        self.silent = False  # Nothing more will come from the socket.

    def detach(self) -> None:
        """Send no more calls this way."""
        lane, self.lane = self.lane, None
        if lane is not None:
            lane.withdraw(self)
            lane.on_detached(self)

    def on_other_frame(self, frame: tuple[Any, ...]) -> None:
        kind, call = frame[0], self.in_flight.get(frame[1])
        if kind == calls.VALUE:
            deliver_value(self._references, self.graphs.get(frame[1]), *frame[2])
            return
        if kind == calls.GRAPH_BROKE:
            if graph := self.graphs.get(frame[1]):
                graph.on_break(frame[2])
            return
        if kind == calls.BEGAN:
            if call is not None:
                self._deadlines.start(self, call)
            return
        if kind == calls.ITEM:
            contained = self._references.receive(frame[3])
            if call is not None and isinstance(call.returns, Stream):
                self._lineage.note_result(call, frame[2], frame[3])
                call.returns.add(frame[2], frame[3], contained)
            return
        payloads = frame[2] if kind == calls.RESULTS else (frame[2],)
        outcomes = [(payload, self._references.receive(payload)) for payload in payloads]
        if call is None:
            return
        del self.in_flight[call.id]
        call.link = None
        if kind != calls.FAILED:
            for position, payload in enumerate(payloads):
                self._lineage.note_result(call, position, payload)
            call.lane.succeed(call, outcomes)
        elif frame[3] == calls.ARGUMENT_LOST:
            self._lineage.resubmit(call)
        elif frame[3] and call.lane.spend_retry(call):
            call.lane.requeue([call])
        else:
            call.lane.fail(call, *outcomes[0])

    def take_back(self, lease: int, started: int) -> None:
        """Requeue the calls that the worker will never start."""
        unstarted = [call for call in self.in_flight.values() if call.lease == lease and call.turn >= started]
        for call in unstarted:
            del self.in_flight[call.id]
        if unstarted:
            unstarted[0].lane.requeue(unstarted)


class Links:
    lineage: LineageKeeper  # It makes calls, so it is built later.

    def __init__(self, ports: Ports, references: References) -> None:
        self._ports, self._references = ports, references
        self._links: dict[int, WorkerLink] = {}
        self._deadlines = Deadlines(ports, references)

    def to(self, worker: int, node: str, address: str) -> WorkerLink:
        """The link to a worker. Calls can go on it at once; they leave when its socket arrives."""
        link = self._links.get(worker)
        if link is None:
            link = WorkerLink(self._references, self._deadlines, self.lineage, worker, node)
            self._links[worker] = link
            link.lead_to(node, self._references.local_blobs)
            self._ports.post(messages.Connect(worker, node, address))
        return link

    def to_actor(self, lane: CallLane) -> WorkerLink | None:
        """The link to the actor's present worker, if it has one that is not known to be gone."""
        return next((link for link in self._links.values() if link.lane is lane), None)

    def graphs(self) -> Iterator[Graph]:
        return (graph for link in self._links.values() for graph in link.graphs.values())

    def calls_in_flight(self) -> Iterator[Call]:
        return (call for link in self._links.values() for call in link.in_flight.values())

    def unload(self, function: int) -> None:
        for link in self._links.values():
            if link.owner is None:
                link.forget(function)

    def kill_if_forced(self, link: WorkerLink) -> None:
        """Kill the worker if the last call of its closed lease was cancelled with force."""
        last = link.closed_lease, link.last_turn
        if any(call.forced and (call.lease, call.turn) == last for call in link.in_flight.values()):
            self._ports.send(messages.KillLease(link.closed_lease))

    def on_connected(self, message: messages.Connected) -> None:
        link = self._links.get(message.worker)
        if link is None or link.silent:
            if message.has_socket:
                self._ports.discard_socket()
        elif not (message.has_socket or message.error):
            self._on_silence(link)
        elif not message.has_socket:
            self._give_up(link, _unreachable(message.error), False)
        elif not self._ports.attach(link.channel, link.on_frames, lambda: self._on_silence(link)):
            reason = "this process has too many open files. Close some, or raise `ulimit -n`"
            self._give_up(link, _unreachable(reason), False)

    def on_hung_up(self, message: messages.HungUp) -> None:
        if link := self._links.get(message.worker):
            self._give_up(link, self._connection_lost(link, message.reason), True)

    def on_lease_closed(self, message: messages.LeaseClosed) -> None:
        link = self._links.get(message.worker)
        if link is None:
            return
        if link.lease == message.lease:
            link.detach()
        link.closed_lease, link.last_turn = message.lease, message.started - 1
        link.take_back(message.lease, message.started)
        self.kill_if_forced(link)

    def on_worker_gone(self, message: messages.WorkerGone) -> None:
        """Replies may still be on their way, so the calls are judged only once the socket is silent too."""
        if link := self._links.get(message.worker):
            link.notice = message
            link.detach()
            if link.silent or message.unreachable:
                self._finish(link, message)
            else:
                self._give_up_later(link)

    def fail_all(self, cause: Payload) -> None:
        for link in list(self._links.values()):
            self._finish(link, _notice(link, cause, False))

    def _on_silence(self, link: WorkerLink) -> None:
        link.silent = True
        link.detach()
        if link.notice is not None:
            self._finish(link, link.notice)
        elif link.channel.fault:
            self._give_up(link, self._connection_lost(link), True)
        else:
            self._give_up_later(link)

    def _give_up_later(self, link: WorkerLink) -> None:
        watched = weakref.ref(link)  # Nearly every link finishes long before, and need not be kept.

        def give_up() -> None:
            if unfinished := watched():
                self._give_up(unfinished, self._connection_lost(unfinished), True)

        self._ports.call_later(NOTICE_SECONDS, give_up)

    def _connection_lost(self, link: WorkerLink, reason: str = "") -> Payload:
        error = "WorkerCrashedError" if link.owner is None else "ActorUnavailableError"
        text = f"The connection to the call's worker broke. {reason or link.channel.fault}"
        return failure(error, text.strip())

    def _give_up(self, link: WorkerLink, cause: Payload, retriable: bool) -> None:
        if self._links.get(link.worker) is not link:
            return
        if link.notice is None and link.lease:
            self._ports.post(messages.KillLease(link.lease))
        self._finish(link, link.notice or _notice(link, cause, retriable))

    def _finish(self, link: WorkerLink, notice: messages.WorkerGone) -> None:
        del self._links[link.worker]
        link.silent = True
        link.detach()
        self._ports.close(link.channel)
        link.on_frames(FrameDecoder().feed(notice.last_replies))
        lost = list(link.in_flight.values())
        link.in_flight.clear()
        again: dict[CallLane, list[Call]] = {}
        for call in lost:
            call.link = None
            unstarted = call.lease == notice.lease and call.turn >= notice.started
            if unstarted or call.cancelled or (notice.retriable and call.lane.spend_retry(call)):
                again.setdefault(call.lane, []).append(call)
            else:
                call.lane.fail(call, notice.failure)
        for lane, its_calls in again.items():
            lane.requeue(its_calls)
        while link.graphs:
            link.graphs.popitem()[1].on_break(notice.failure)
        if link.owner is not None:
            link.owner.on_link_finished()


def _notice(link: WorkerLink, cause: Payload, retriable: bool) -> messages.WorkerGone:
    return messages.WorkerGone(link.worker, link.lease, calls.EVERYTHING, cause, retriable, b"", True)


def _unreachable(reason: str) -> Payload:
    return failure("RaySystemError", f"The call could not reach its worker: {reason}.")
