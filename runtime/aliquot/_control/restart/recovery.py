"""Merges the agents' reports into the restored state, each as it comes.

The old head died with messages on their way, to it and from it. An agent therefore repeats what it is not
sure had its effect, and says what its clients believe. What involves a node that has yet to report is put
aside until it has, so one silent node holds up nothing but what depends on it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from aliquot._control.restart.placeholders import Placeholders
from aliquot._control.restart.processes import Facts, Processes, never_started
from aliquot._control.state.records import Client, Node, Send
from aliquot._control.state.state import State
from aliquot._control.work import actors, draining, losses, objects, workers
from aliquot._core import FrameError
from aliquot._wire import messages, queries
from aliquot._wire.calls import EVERYTHING
from aliquot._wire.payloads import failure, references_in

MOST_HELD_PRINTS = 10_000


class Event(NamedTuple):
    node: str
    client: int
    message: Any
    serial: int = 0


class _Claim(NamedTuple):
    """A caller's belief that it may be calling a worker, under these leases."""

    caller: Client
    worker: int
    node: str
    leases: list[int]


# They make what a report's lanes, holds and watches may refer to, so they are repeated before those.
_FOUNDING = (
    *(messages.Join, messages.CreateActor, messages.CreateGroup),
    *(messages.Share, messages.Seal, messages.Promise, messages.Resolve),
)


class Recovery:
    def __init__(
        self,
        state: State,
        placeholders: Placeholders,
        key_owners: set[int],
        carry_out: Callable[[Event], None],
    ) -> None:
        self._key_owners = key_owners  # The clients that have ephemeral keys.
        self._state, self._placeholders, self._carry_out = state, placeholders, carry_out
        self._processes = Processes(state, placeholders)
        self._closed = [node for node in state.nodes.values() if not node.spec.guest]
        self._claims: list[_Claim] = []
        self._put_aside: list[Event] = []
        self._drops: list[Event] = []
        self._held_prints: list[Send] = []
        self._started: dict[int, int] = {}  # For each lease that has closed, how many of its calls began.
        self._holds_heard: dict[str, dict[str, int]] = {}
        self._awaited = len(state.awaited_nodes) + 1  # As of the last `advance`.
        state.notices = {}

    @property
    def is_over(self) -> bool:
        return not (self._state.awaited_nodes or self._closed)

    def take_report(self, node: Node, events: Sequence[Event]) -> None:
        state, summary = self._state, events[-1].message
        reports = {
            each.client: each.message for each in events if type(each.message) is messages.ClientReport
        }
        repeated = [each for each in events[:-1] if type(each.message) is not messages.ClientReport]
        facts = {id: _facts(report) for id, report in reports.items()}
        del state.awaited_nodes[node.spec.id]
        self._holds_heard[node.spec.id] = summary.holds_heard
        state.tell_agent(node, messages.KeepSmallValues(state.agents_keep_small_values))
        self._processes.recognise(node, list(map(messages.from_frame, summary.jobs)), facts)
        for event in repeated:
            if type(event.message) in _FOUNDING:
                self._repeat(event)
        for blob in summary.blobs:
            self._placeholders.keep_object(blob)
            objects.on_blob_copied(state, node, messages.BlobCopied(blob))
        for id, report in reports.items():
            if client := state.clients.get(id):
                self._resume_caller(client, report)
        running = [id for id in facts if id in state.workers and messages.WorkerExited not in facts[id]]
        for id in running:
            self._processes.resume(state.workers[id], facts[id])
        for own in facts.values():
            for kind in (messages.LeaseClosed, messages.LeaseDone):
                self._note_closing(own.get(kind))
        self._take_up_again()
        for event in repeated:
            if type(event.message) is messages.WorkerExited:
                if worker := state.workers.get(event.message.worker):
                    self._processes.record_exit(worker, facts[worker.id])
            elif type(event.message) in (messages.LeaseClosed, messages.LeaseDone):
                self._note_closing(event.message)
            elif type(event.message) not in _FOUNDING:
                self._repeat(event)
        self.advance()

    def handle(self, event: Event) -> None:
        """Carry out a message, new or repeated, unless it depends on what a silent node may yet report."""
        state, message = self._state, event.message
        if state.notices is None:  # Every report is in.
            self._carry_out(event)
            return
        self._note_closing(message)
        if state.awaited_nodes and self._must_wait(event):
            self._put_aside.append(event)
            for id in _objects_in(message):
                self._placeholders.keep_object(id)
            return
        for id in _objects_in(message):
            if id not in state.objects:
                self._placeholders.keep_object(id)
        if type(message) is messages.CreateActor and message.spec.id not in state.actors:
            self._placeholders.forget_object(message.spec.id)  # A report may have shown a hold on it.
        if type(message) is messages.Drop and any(self._placeholders.is_kept(id) for id, _ in message.holds):
            self._drops.append(event)  # The hold that it undoes may be in another node's report.
        elif not (self._is_counted(event) or self._fill_in(event)):
            self._carry_out(event)

    def advance(self) -> None:
        """Call after any event: it may have been a node's loss, or a stray worker's exit."""
        state = self._state
        for id in [id for id, node in state.awaited_nodes.items() if node.death]:
            del state.awaited_nodes[id]
        if len(state.awaited_nodes) != self._awaited:
            self._awaited = len(state.awaited_nodes)
            self._take_up_again()
            self._answer_claims()
            state.actions += self._held_prints
            self._held_prints = []
            if not state.awaited_nodes:
                self._finish_merging()
        for node in [node for node in self._closed if node.spec.id not in state.awaited_nodes]:
            if all(worker.gone for worker in self._processes.strays.get(node, ())):
                self._closed.remove(node)
                self._open(node)

    def deliverable(self, actions: list[Send]) -> list[Send]:
        """A silent node is told nothing now. Its report will show what it has to hear."""
        awaited = self._state.awaited_nodes
        prints = (each for each in actions if each.node in awaited and type(each.message) is messages.Output)
        self._held_prints += prints
        del self._held_prints[:-MOST_HELD_PRINTS]
        return [each for each in actions if each.node not in awaited]

    def _repeat(self, event: Event) -> None:
        try:
            self.handle(event)
        except FrameError:  # The old head refused it too, but may have died before it could say so.
            self._state.actions.append(Send(event.node, 0, messages.Disconnect(event.client)))

    def _resume_caller(self, client: Client, report: messages.ClientReport) -> None:
        state = self._state
        for frame, leases_had in report.lanes:
            opening = messages.from_frame(frame)
            if opening.lane not in client.lanes:
                self._repeat(Event(client.node.spec.id, client.id, opening))
            if lane := client.lanes.get(opening.lane):
                lane.leases_given = leases_had
        if report.lanes:
            state.tell(client, messages.Recount())
        for id in sorted(client.held | report.holds.keys()):
            self._set_holds(client, id, report.holds.get(id, 0))
        self.handle(Event(client.node.spec.id, client.id, messages.Fetch(report.fetching)))
        for actor in report.watched:
            actors.on_watch_actor(state, client, messages.WatchActor(actor))
        claims = {worker: _Claim(client, worker, node, []) for worker, node in report.callees.items()}
        for lease, worker in report.leases.items():
            claims[worker].leases.append(lease)
        self._claims += claims.values()

    def _set_holds(self, client: Client, id: int, times: int) -> None:
        record = self._placeholders.keep_object(id)
        record.holders.pop(client.id, None)
        client.held.discard(id)
        if times > 0:
            record.holders[client.id] = times
            client.held.add(id)
        elif times < 0:  # It let go of a hold that a worker made for it, before its agent had heard of that.
            self._drops.append(Event(client.node.spec.id, client.id, messages.Drop(((id, -times),))))

    def _must_wait(self, event: Event) -> bool:
        state = self._state
        match event.message:
            case messages.Hold(holder=id) | messages.HungUp(caller=id):
                return id not in state.clients or self._is_silent(state.clients[id])
            case messages.TakeBack(lease=id) | messages.KillLease(lease=id):
                return id not in state.leases and id not in self._started
            case messages.Cancel(object=id):
                producer = state.objects[id].producer if id in state.objects else self._placeholders.nobody
                return producer is self._placeholders.nobody or bool(producer and self._is_silent(producer))
            case messages.Promise(objects=ids):
                return any(self._is_unknown(id) for id in ids)
            case messages.Resolve(object=id) | messages.Made(blob=id):
                return self._is_unknown(id)
            case messages.Locate(blob=id) | messages.Ask(query=queries.Recover(blob=id)):
                return id not in state.objects or not state.objects[id].locations
            case messages.Ask(query=queries.Drain(node=id)):
                return id in state.awaited_nodes
        return False

    def _is_silent(self, client: Client) -> bool:
        return client.node.spec.id in self._state.awaited_nodes

    def _is_unknown(self, id: int) -> bool:
        return id not in self._state.objects or self._state.objects[id].producer is self._placeholders.nobody

    def _is_counted(self, event: Event) -> bool:
        """Whether this is a hold in another's name which was in the total that the holder's agent gave."""
        if type(event.message) is not messages.Hold:
            return False
        holder = self._state.clients.get(event.message.holder)
        heard = self._holds_heard.get(holder.node.spec.id, {}) if holder else {}
        return 0 < event.serial <= heard.get(event.node, 0)

    def _fill_in(self, event: Event) -> bool:
        """Deal with a Share or a Seal whose object has a record already. Its holds are in the report."""
        state, message = self._state, event.message
        if type(message) not in (messages.Share, messages.Seal):
            return False
        id, client = message.object if type(message) is messages.Share else message.blob, event.client
        if id not in state.objects or client not in state.clients:
            return False
        record, maker = state.objects[id], state.clients[client]
        if type(message) is messages.Seal:
            if not record.size:
                objects.resolve(state, id, None)
                record.size = message.size
            if message.reply:
                state.tell(maker, messages.Answer(message.reply, None))
            return True
        if record.producer is self._placeholders.nobody:
            record.producer = maker
            maker.promised.add(id)
            state.changed_object(id)
        if message.done:
            objects.resolve(state, id, message.payload)
        return True

    def _note_closing(self, message: Any) -> None:
        if type(message) in (messages.LeaseClosed, messages.LeaseDone) and message.started >= 0:
            self._started.setdefault(message.lease, message.started)

    def _take_up_again(self) -> None:
        events, self._put_aside = self._put_aside, []
        for event in events:
            self._repeat(event)

    def _answer_claims(self) -> None:
        claims, self._claims = self._claims, []
        for claim in claims:
            if claim.node in self._state.awaited_nodes:
                self._claims.append(claim)
            elif not claim.caller.gone:
                self._answer(claim)

    def _answer(self, claim: _Claim) -> None:
        """Tell a caller what became of its leases and their worker, as the old head may have failed to."""
        state, caller = self._state, claim.caller
        assert state.notices is not None
        worker, notice = state.workers.get(claim.worker), state.notices.get(claim.worker)
        if notice is None and worker is None:
            latest = max(claim.leases, default=0)
            notice = (never_started if claim.node in state.nodes else _lost)(claim.worker, latest)
        for lease in claim.leases:
            is_in_notice = notice is not None and (lease == notice.lease or claim.node not in state.nodes)
            if lease in self._started or not (lease in state.leases or is_in_notice):
                state.tell(caller, messages.LeaseClosed(claim.worker, lease, self._started.get(lease, 0)))
        if notice is not None:
            state.tell(caller, notice)
        elif worker is not None:
            workers.add_caller(worker, caller)

    def _open(self, node: Node) -> None:
        state = self._state
        if not node.death:
            state.ledger.set_open(node.number, True)
            state.cluster.gainers.add(node.number)
            if node.drain_reason:
                draining.resume(state, node)
        for pool in state.pools():
            if pool.queues:
                pool.waitlist.wake_all()
                state.unsettled[pool] = None

    def _finish_merging(self) -> None:
        state = self._state
        for event in self._drops:
            self._carry_out(event)
        self._placeholders.release_objects()
        losses.remake_missing(state)
        for owner in self._key_owners - state.clients.keys():
            state.keys.forget_owner(owner)
        state.notices = None


def _facts(report: messages.ClientReport) -> Facts:
    return {type(message): message for message in map(messages.from_frame, report.facts)}


def _objects_in(message: Any) -> Iterator[int]:
    """Those that a message takes to exist."""
    match message:
        case messages.Hold(objects=ids) | messages.Fetch(objects=ids):
            yield from ids
        case (
            messages.Share(payload=payload)
            | messages.Resolve(payload=payload)
            | messages.Remade(payload=payload)
        ):
            yield from references_in(payload)
        case messages.CreateActor(spec=spec):
            yield from (
                *references_in(spec.cls),
                *references_in(spec.arguments),
                *(id for _, id in spec.inputs),
            )
        case messages.BlobCopied(blob=id) | messages.Ask(query=queries.ObjectFreed(object=id)):
            yield id
        case messages.Drop(holds=holds):
            yield from (id for id, _ in holds)


def _lost(worker: int, lease: int) -> messages.WorkerGone:
    cause = failure("WorkerCrashedError", "The worker was lost with its node, while the head was away.")
    return messages.WorkerGone(worker, lease, EVERYTHING, cause, True, b"", True)
