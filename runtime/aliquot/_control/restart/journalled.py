"""A controller whose successor can carry on: it says what to write down, and what agents are to remember.

The journal has what changes seldom: nodes, jobs, actors, groups, keys and long-lived objects. Leases and
references change with every call, so only the agents remember those, each for its own clients.

An agent also keeps each message that it sends until a *checkpoint* shows that it will not be needed again.
A round of checkpoints begins once every node has answered the last. So the messages before a node's answer
in one round have been handled when the second begins, and what they led to has been written and delivered
when the third does.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from aliquot._control.controller import FROM_WORKERS, Controller
from aliquot._control.restart import rows
from aliquot._control.restart.placeholders import Placeholders
from aliquot._control.restart.recovery import Event, Recovery
from aliquot._control.restart.restoring import Restoration
from aliquot._control.restart.rows import Rows, Writes
from aliquot._control.state.keys import KeyStore
from aliquot._control.state.records import Actor, Group, Send
from aliquot._control.state.state import Changes
from aliquot._control.work import actors, objects
from aliquot._wire import messages
from aliquot._wire.specs import Epoch

RESERVED_AT_ONCE = 1 << 12  # Of ids, so that taking one seldom needs a write.
SKIPPED_AT_A_START = 1 << 16  # A machine that loses power forgets its last reservations.


class JournalledController(Controller):
    """After each `settle`, store `take_writes()` before sending anything. Call `checkpoint` now and then."""

    def __init__(self, epoch: Epoch, stored: Rows, first_block: int = 1, clock_zero: float = 0.0) -> None:
        super().__init__(first_block, clock_zero)
        state, stored = self.state, defaultdict(dict, stored)
        state.epoch = epoch
        self._writes: Writes = {}
        self._changes = Changes()
        self._groups: dict[int, Group] = {}  # By their numbers in the ledger.
        self._stored_objects = set(stored["object"])
        self._freed: set[int] = set()  # Their rows stay for a round, until their makers have surely heard.
        self._unanswered: set[str] = set()  # The nodes that have yet to answer this round's checkpoint.
        self._receipts: dict[str, dict[int, Any]] = defaultdict(dict)
        for (node, serial), replies in stored["receipt"].items():
            self._receipts[node][serial] = replies
        for name in ("id_blocks", "job_ids", "numbers"):
            first = (
                stored["counter"][name] + SKIPPED_AT_A_START
                if stored["counter"]
                else next(getattr(state, name))
            )
            self._writes["counter", name] = first
            setattr(state, name, self._reserving(name, first))
        state.keys = _JournalledKeys(self._writes, self._changes)
        placeholders = Placeholders(state)
        Restoration(state, placeholders).run(stored)
        for key in stored["key"]:
            del self._writes["key", key]
        state.changes = self._changes
        for id, row in stored["group"].items():
            if row.get("vacating"):  # It has come back as an ordinary group.
                state.changed(state.groups[id])
        self._changes.objects |= state.objects.keys() - self._stored_objects
        self._groups = {group.inside.number: group for group in state.groups.values() if group.inside.number}
        owners = {owner for _, owner in stored["key"].values()}
        self._recovery: Recovery | None = Recovery(state, placeholders, owners, self._carry_out)
        self._advance()

    def handle(self, now: float, node_id: str, client_id: int, message: Any, serial: int = 0) -> None:
        """`serial` is 0 for a message that will never be repeated."""
        self.state.now = now
        if type(message) is messages.Checkpointed and not client_id:
            self._unanswered.discard(node_id)
            self._forget_receipts(node_id, message.forgotten)
        elif self._recovery is None:
            self._carry_out(Event(node_id, client_id, message, serial))
        else:
            self._recovery.handle(Event(node_id, client_id, message, serial))
            self._advance()

    def take_report(self, now: float, node_id: str, report: Sequence[tuple[int, Any, int]]) -> None:
        """An awaited node's report: the client, message and serial of each part, up to the NodeReport."""
        assert self._recovery is not None
        self.state.now = now
        node = self.state.awaited_nodes[node_id]
        self._recovery.take_report(node, [Event(node_id, *part) for part in report])
        self._advance()

    def settle(self, now: float) -> list[Send]:
        actions = super().settle(now)
        if self._recovery is not None:
            actions = self._recovery.deliverable(actions)
        return list(self._annotated(actions))

    def checkpoint(self) -> None:
        """Begin another round, unless a node is behind. All that was written must be on the disk by now."""
        state = self.state
        if state.awaited_nodes or not self._unanswered.isdisjoint(state.nodes):
            return
        freed = self._changes.objects - state.objects.keys()
        for id in (self._changes.objects - freed) | self._freed:
            self._write_object(id)
        self._freed = freed
        self._changes.objects.clear()
        for gone in self._receipts.keys() - state.nodes.keys():
            self._forget_receipts(gone, max(self._receipts[gone], default=0))
        self._unanswered = set(state.nodes)
        for node in state.nodes.values():
            state.tell_agent(node, messages.Checkpoint())

    def take_writes(self) -> Writes:
        state, changed = self.state, self._changes.records
        for record in changed:
            if isinstance(record, Group) and record.inside.number:
                self._groups[record.inside.number] = record
        for number in state.ledger.take_changed_groups():
            if number in self._groups:
                changed[self._groups[number]] = None
        for record in changed:
            self._writes |= rows.describe(state, record)
            if isinstance(record, Actor):
                self._write_inputs(record)
        changed.clear()
        if len(self._groups) > 2 * len(state.groups):
            self._groups = {number: each for number, each in self._groups.items() if not each.inside.removed}
        writes = self._writes.copy()
        self._writes.clear()
        return writes

    def _write_inputs(self, actor: Actor) -> None:
        """The next head may construct it before the maker of its arguments has reported."""
        for _, id in actor.spec.inputs:
            record = self.state.objects.get(id)
            if id in self._changes.objects and record is not None and record.producer is None:
                self._changes.objects.remove(id)
                self._write_object(id)

    def _write_object(self, id: int) -> None:
        if record := self.state.objects.get(id):
            self._stored_objects.add(id)
            self._writes["object", id] = rows.describe_object(record)
        elif id in self._stored_objects:
            self._stored_objects.remove(id)
            self._writes["object", id] = None

    def _carry_out(self, event: Event) -> None:
        state, (node, client, message, serial) = self.state, event
        if serial in self._receipts.get(node, ()):
            state.actions += (
                Send(node, client, messages.from_frame(each)) for each in self._receipts[node][serial]
            )
            return
        if type(message) is messages.Hold:
            self._hold(event)
            return
        if type(message) is messages.ReturnLease and (lease := state.leases.get(message.lease)):
            state.tell_agent(lease.worker.node, messages.LeaseReturned(lease.worker.id, lease.id))
        while state.unreferenced_actors:  # Left by recovery. Their ends must not count as this message's.
            actors.forget_unreferenced(state, state.unreferenced_actors.pop())
        changes, first = self._changes.count, len(state.actions)
        super().handle(state.now, node, client, message)
        if serial and client and (changes != self._changes.count or type(message) is messages.KillActor):
            self._write_receipt(event, state.actions[first:])

    def _hold(self, event: Event) -> None:
        """A holder's agent keeps its count, so it must hear of the holds that others make in its name."""
        state, hold = self.state, event.message
        if holder := state.clients.get(hold.holder):
            objects.on_hold(state, holder, hold)
            if holder.node.spec.id != event.node:
                state.tell_agent(
                    holder.node, messages.HeldFor(holder.id, hold.objects, event.node, event.serial)
                )

    def _write_receipt(self, event: Event, consequences: list[Send]) -> None:
        """So that a message which changed the journal is not carried out twice, and has the same answer."""
        reply = getattr(event.message, "reply", 0)
        replies = tuple(
            messages.to_frame(message)
            for _, client, message in consequences
            if client == event.client
            if type(message) is messages.Welcome or (type(message) is messages.Answer and message.id == reply)
        )
        if type(event.message) not in FROM_WORKERS and (replies or not reply):  # Or its answer comes later.
            self._receipts[event.node][event.serial] = replies
            self._writes["receipt", (event.node, event.serial)] = replies

    def _forget_receipts(self, node: str, last: int) -> None:
        receipts = self._receipts.pop(node, {})
        for serial in [serial for serial in receipts if serial <= last]:
            del receipts[serial]
            self._writes["receipt", (node, serial)] = None
        if receipts:
            self._receipts[node] = receipts

    def _annotated(self, actions: list[Send]) -> Iterator[Send]:
        state = self.state
        for action in actions:
            if type(action.message) is messages.BeginLease and (
                lease := state.leases.get(action.message.lease)
            ):
                worker, lane = lease.worker, lease.lane
                lent = messages.Lent(
                    worker.id,
                    lane.client.id,
                    lane.client.node.spec.id,
                    messages.to_frame(messages.OpenLane(lane.number, lane.spec)),
                    lease.name,
                    rows.group_of(lane.pool),
                    state.ledger.grant_place(worker.grants[0]),
                    worker.depth,
                    worker.key,
                )
                yield Send(action.node, 0, lent)
            yield action

    def _advance(self) -> None:
        assert self._recovery is not None
        self._recovery.advance()
        if self._recovery.is_over:
            self._recovery = None

    def _reserving(self, name: str, start: int) -> Iterator[int]:
        for first in itertools.count(start, RESERVED_AT_ONCE):
            self._writes["counter", name] = first + RESERVED_AT_ONCE
            yield from range(first, first + RESERVED_AT_ONCE)


class _JournalledKeys(KeyStore):
    def __init__(self, writes: Writes, changes: Changes) -> None:
        super().__init__()
        self._writes, self._changes = writes, changes

    def put(self, namespace: bytes, key: bytes, value: bytes, owner: int = 0) -> None:
        super().put(namespace, key, value, owner)
        self._note(namespace, key, (value, owner))

    def delete(self, namespace: bytes, key: bytes) -> bool:
        if existed := super().delete(namespace, key):
            self._note(namespace, key, None)
        return existed

    def _note(self, namespace: bytes, key: bytes, row: tuple[bytes, int] | None) -> None:
        self._writes["key", (namespace, key)] = row
        self._changes.count += 1
