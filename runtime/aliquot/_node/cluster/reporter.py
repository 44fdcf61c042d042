"""What an agent remembers for the next head. Everything between its node and the controller passes through.

Clients take no part in a head's restart, since one may be suspended, or deep in C code. The agent has seen
all that they said and heard, and speaks for them. There is no I/O here, so the simulator runs it too.
"""

from __future__ import annotations

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any

from aliquot._core import WHOLE
from aliquot._wire import messages, queries
from aliquot._wire.payloads import PLAIN, failure

MOST_UNSENT_PRINTS = 10_000  # While there is no head. Later ones are dropped.

Part = tuple[int, Any, int]  # A client or 0, a message, and its serial.

# A report shows the outcome of these, or they no longer matter, so they are never repeated.
_NOT_REPEATED = {
    *(messages.OpenLane, messages.Want, messages.ReturnLease, messages.WatchActor, messages.Fetch),
    *(messages.Drop, messages.Finding, messages.BlobCopied, messages.MemoryShort),
    *(messages.Started, messages.Constructed, messages.Blocked, messages.Ending),
}
# The latest of each of these is a fact about the client that sent it, or about the worker that it was for.
_FACTS = {
    *(messages.Welcome, messages.Started, messages.Constructed, messages.Ending, messages.Retire),
    *(messages.StartWorker, messages.KillWorker, messages.WorkerExited, messages.Preempt),
}
_FACTS_OF_A_LEASE = (messages.Blocked, messages.LeaseClosed, messages.LeaseDone, messages.LeaseReturned)
_FOR_THE_NEXT_HEAD = (messages.Lent, messages.LeaseReturned, messages.HeldFor, messages.Checkpoint)

log = logging.getLogger("aliquot")


class _Client:
    def __init__(self) -> None:
        self.facts: dict[type, Any] = {}
        self.lanes: dict[int, messages.OpenLane] = {}
        self.leases_had: Counter[int] = Counter()  # By lane.
        self.holds: dict[int, int] = {}
        self.fetching: set[int] = set()
        self.watched: set[int] = set()
        self.callees: dict[int, str] = {}
        self.leases: dict[int, int] = {}
        self.made: dict[int, tuple[messages.Made, int]] = {}  # The blobs that it could make again.
        self.unanswered: dict[int, tuple[Any, int]] = {}  # With their serials, by `reply`, or 0 for Join.

    def count(self, ids: Iterable[int], change: int = 1) -> None:
        for id in ids:
            if total := self.holds.pop(id, 0) + change:
                self.holds[id] = total

    def report(self) -> messages.ClientReport:
        return messages.ClientReport(
            tuple(map(messages.to_frame, self.facts.values())),
            tuple(
                (messages.to_frame(opening), self.leases_had[lane]) for lane, opening in self.lanes.items()
            ),
            dict(self.holds),
            tuple(sorted(self.fetching)),
            tuple(sorted(self.watched)),
            dict(self.callees),
            dict(self.leases),
        )


class Reporter:
    def __init__(self, deliver: Callable[[int, Any], None]) -> None:
        self._deliver = deliver
        self.send: Callable[[int, Any, int], None] | None = None  # To the head, while there is one.
        self._clients: dict[int, _Client] = {}
        self._jobs: dict[int, messages.AddJob] = {}
        self._blobs: set[int] = set()
        self._locating: set[int] = set()
        self._holds_heard: dict[str, int] = {}
        self._shares: dict[int, tuple[tuple[int, int], ...]] = {}  # Of each worker whose tree may still live.
        self._lent: messages.Lent | None = None  # For the BeginLease that comes next.
        self._serial = 0
        self._recent: deque[Part] = deque()
        self._prints = 0  # Among those.
        self._marks: deque[int] = deque(maxlen=2)  # The serial at each of the last two checkpoints.

    def report_to(self, send: Callable[[int, Any, int], None]) -> None:
        """Give a new head the node's report, and every later message."""
        parts = [*self._recent, *((0, messages.Locate(blob), 0) for blob in sorted(self._locating))]
        for id, client in self._clients.items():
            parts += ((id, message, serial) for message, serial in client.unanswered.values())
            parts += ((id, message, serial) for message, serial in client.made.values())
            send(id, client.report(), 0)
        for part in sorted(parts, key=lambda part: part[2]):
            send(*part)
        jobs = tuple(map(messages.to_frame, self._jobs.values()))
        send(0, messages.NodeReport(jobs, tuple(sorted(self._blobs)), dict(self._holds_heard)), 0)
        self._recent = deque(part for part in self._recent if type(part[1]) is not messages.Printed)
        self.send, self._prints = send, 0
        self._marks.clear()

    def from_node(self, id: int, message: Any) -> None:
        """Pass a client's message on to the head, or for 0 the agent's own."""
        self._serial += 1
        if self._note_client(id, message) if id else self._note_agent(message):
            self._recent.append((id, message, self._serial))
        if self.send is not None:
            self.send(id, message, self._serial)

    def from_head(self, id: int, message: Any) -> None:
        """Pass the controller's message on to a client, or for 0 to the agent."""
        kind = type(message)
        if not id:
            self._note_order(message)
        elif kind in (messages.BeginLease, messages.BecomeActor) and self._would_overdraw(id, message):
            return
        elif client := self._clients.get(id):
            self._note_news(client, message)
        if kind not in _FOR_THE_NEXT_HEAD:
            self._deliver(id, message)

    def _note_client(self, id: int, message: Any) -> bool:
        """Return whether the message may have to be repeated, as one that has no answer."""
        if type(message) is messages.Join:
            self._clients.setdefault(id, _Client()).unanswered[0] = message, self._serial
            return False
        if (client := self._clients.get(id)) is None:
            return False
        self._note_fact(client, message)
        match message:
            case messages.Share(object=made):
                client.count([made])
            case messages.Seal(blob=made):
                client.count([made])
                self._blobs.add(made)
            case messages.CreateActor(spec=spec):
                client.count([spec.id])
                client.watched.add(spec.id)
            case messages.Hold(objects=ids, holder=holder) if holder in self._clients:
                self._clients[holder].count(ids)
                return False
            case messages.Drop(holds=holds):
                for held, times in holds:
                    client.count([held], -times)
            case messages.Made(blob=blob, refusal=""):
                client.made[blob] = message, self._serial
                return False
            case messages.Fetch(objects=ids):
                client.fetching.update(ids)
            case messages.OpenLane(lane=lane):
                client.lanes[lane] = message
            case messages.ReturnLease(lease=lease):
                client.leases.pop(lease, None)
            case messages.WatchActor(actor=actor):
                client.watched.add(actor)
        if reply := getattr(message, "reply", 0) if type(message) is not messages.Finding else 0:
            client.unanswered[reply] = message, self._serial
            if type(message) is messages.Seal:  # Its size is not on the disk until the next checkpoint.
                self._recent.append((id, message._replace(reply=0), self._serial))
            return False
        return type(message) not in _NOT_REPEATED

    def _note_agent(self, message: Any) -> bool:
        match message:
            case messages.Printed():
                self._prints += self.send is None
                return self.send is None and self._prints <= MOST_UNSENT_PRINTS
            case messages.Locate(blob=blob):
                self._locating.add(blob)
                return False
            case messages.BlobCopied(blob=blob):
                self._blobs.add(blob)
            case messages.WorkerExited(worker=worker) | messages.LeaseClosed(worker=worker):
                if type(message) is messages.WorkerExited:
                    self._shares.pop(worker, None)
                if client := self._clients.get(worker):
                    self._note_fact(client, message)
        return type(message) not in _NOT_REPEATED

    def _note_order(self, message: Any) -> None:
        match message:
            case messages.Checkpoint():
                self._checkpoint()
            case messages.Lent():
                self._lent = message
            case messages.HeldFor(holder=holder, objects=ids, node=node, serial=serial):
                self._holds_heard[node] = serial
                if holder in self._clients:
                    self._clients[holder].count(ids)
            case messages.AddJob(job=job):
                self._jobs[job] = message
            case messages.DropJob(job=job):
                self._jobs.pop(job, None)
            case messages.FreeBlob(blob=blob):
                self._blobs.discard(blob)
            case messages.Located(blob=blob):
                self._locating.discard(blob)
            case messages.StartWorker(worker=worker):
                self._note_fact(self._clients.setdefault(worker, _Client()), message)
            case messages.KillWorker(worker=worker) | messages.LeaseReturned(worker=worker):
                if worker in self._clients:
                    self._note_fact(self._clients[worker], message)

    def _note_news(self, client: _Client, message: Any) -> None:
        self._note_fact(client, message)
        match message:
            case messages.Answer(id=id, payload=payload):
                client.fetching.discard(id)
                request, _ = client.unanswered.pop(id, (None, 0))
                if type(getattr(request, "query", None)) is queries.NamedActor and payload[0] == PLAIN:
                    client.count(payload[1][:1] if payload[1] else ())
                elif type(request) is messages.CreateActor and not payload[1]:  # Its name was taken.
                    client.watched.discard(request.spec.id)
            case messages.Unneeded(blob=blob):
                client.made.pop(blob, None)
            case messages.Welcome():
                client.unanswered.pop(0, None)
            case messages.BeginLease():
                for kind in _FACTS_OF_A_LEASE:
                    client.facts.pop(kind, None)
                client.facts |= {messages.Lent: self._lent, messages.BeginLease: message}
            case messages.BecomeActor(spec=spec):
                brief = spec._replace(cls=None, arguments=None, interface=())
                client.facts[messages.BecomeActor] = message._replace(spec=brief, inputs=())
            case messages.Leased(lane=lane, lease=lease, worker=worker, node=node):
                client.leases_had[lane] += 1
                client.leases[lease], client.callees[worker] = worker, node
            case messages.LeaseClosed(lease=lease):
                client.leases.pop(lease, None)
            case messages.LaneFailed(lane=lane):
                client.lanes.pop(lane, None)
                del client.leases_had[lane]
            case messages.ActorAt(worker=worker, node=node):
                client.callees[worker] = node
            case messages.ActorDead(actor=actor):
                client.watched.discard(actor)
            case messages.WorkerGone(worker=worker):
                client.callees.pop(worker, None)
                client.leases = {lease: each for lease, each in client.leases.items() if each != worker}

    def _note_fact(self, client: _Client, message: Any) -> None:
        kind = type(message)
        if kind in _FACTS:
            client.facts[kind] = message
        elif kind in _FACTS_OF_A_LEASE:
            begun = client.facts.get(messages.BeginLease)
            if message.lease == (begun.lease if begun else 0):
                client.facts[kind] = message

    def _would_overdraw(self, worker: int, order: messages.BeginLease | messages.BecomeActor) -> bool:
        """The agent has the last word: whatever a head says, no device is shared out past 1."""
        if not order.grant.gpus or worker not in self._clients:
            return False
        if messages.WorkerExited in self._clients[worker].facts:
            return False
        taken: Counter[int] = Counter()
        for shares in {**self._shares, worker: order.grant.gpus}.values():
            taken.update(dict(shares))
        if all(taken[device] <= WHOLE for device, _ in order.grant.gpus):
            self._shares[worker] = order.grant.gpus
            return False
        text = "The node refused a GPU share that another process still holds. This is a bug in aliquot."
        log.error("aliquot: %s", text)
        self.from_node(worker, messages.Ending(failure("RaySystemError", text)))
        self.from_head(0, messages.KillWorker(worker, 0.0))
        return True

    def _checkpoint(self) -> None:
        forgotten = self._marks[0] if len(self._marks) == 2 else 0
        while self._recent and self._recent[0][2] <= forgotten:
            match self._recent.popleft()[1]:
                case messages.WorkerExited(worker=gone) | messages.DriverLeft(client=gone):
                    self._clients.pop(gone, None)
        self._marks.append(self._serial)
        if self.send is not None:
            self.send(0, messages.Checkpointed(forgotten), 0)
