"""This process's part in counting references.

A reference is local until it is pickled. Then the controller is told, and a barrier makes sure that it
knows before anyone else can. Whoever passes a reference on keeps it alive until the receiver's own
hold is on record: a caller until the reply, which a worker sends only after a barrier of its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from aliquot._client.state.ports import Ports
from aliquot._client.state.requests import Requests
from aliquot._core import Finalizer, ObjectRef
from aliquot._wire import messages
from aliquot._wire.payloads import RAISED, Payload, references_in

Ref = ObjectRef[Any]
Contained = Sequence[Ref] | None  # The references inside a payload, which must live as long as it does.


class LocalBlobs(Protocol):
    """The blobs of this process that the controller has not heard of."""

    node: str
    find: Callable[[int], Any]

    def announce(self, payload: Payload) -> None: ...
    def take_over(self, payload: Payload) -> Payload: ...


class Hold:
    """The controller counts this process `times` among an object's holders. Calling this ends that."""

    __slots__ = ("_drop", "id", "ref", "times")

    def __init__(self, drop: Callable[[Hold], None], ref: Ref) -> None:
        self._drop, self.id, self.ref, self.times = drop, ref._id, weakref.ref(ref), 0

    def __call__(self) -> None:
        self._drop(self)


def mark_seen(ref: Ref) -> None:
    """Somebody has looked at the reference's error, or may, so it need not be reported."""
    if ref._unseen is not None:
        ref._unseen.chore = None


class References:
    def __init__(self, ports: Ports, requests: Requests, client: int) -> None:
        self._ports, self._requests, self._client = ports, requests, client
        self._holds: dict[int, Hold] = {}
        self._named: weakref.WeakValueDictionary[int, Ref] = weakref.WeakValueDictionary()
        self.new = requests.new_reference
        self.local_blobs: LocalBlobs | None = None

    def share(self, ref: Ref) -> None:
        """Tell the controller of a reference that is about to leave this process."""
        if self._requests.failure is not None:
            raise ValueError(
                f"{ref} belongs to a runtime that was shut down, or to the process that this one was "
                f"forked from. Make the value or the actor again."
            )
        if ref._hold is None:
            with self._ports.lock:
                self.register(ref)

    def register(self, ref: Ref) -> None:
        """As `share`, for code that has the lock and must not raise."""
        if ref._hold is None:
            self.note_held(ref)
            self._announce_blob_of(ref)
            self._ports.post(messages.Share(ref._id, ref._done, ref._payload))
            if ref._done:
                mark_seen(ref)
            else:
                ref._listen(self.publish)

    def publish(self, ref: Ref) -> None:
        mark_seen(ref)  # Others may be the ones to look.
        self._announce_blob_of(ref)
        self._ports.send(messages.Resolve(ref._id, ref._payload))

    def note_held(self, ref: Ref) -> None:
        """The message that is about to be sent makes this process a holder. Needs the lock."""
        self._count_hold(ref)
        self._requests.promises += 1

    def note_named(self, ref: Ref) -> None:
        """The program has seen the reference's id, and may come back with it."""
        self._named.setdefault(ref._id, ref)

    def stand_for(self, alias: Ref) -> None:
        """Make `alias` follow the one true reference of its id."""
        with self._ports.lock:
            ref = self._named.get(alias._id) or self.adopt(alias._id)
            self.register(ref)
            alias._contained, alias._hold, alias._task = ref, ref._hold, ref._task
            self.when_done(ref, lambda _: alias._resolve(ref._payload))

    def when_done(self, ref: Ref, listener: Callable[[Ref], object]) -> None:
        """Call `listener`, which must be the runtime's own code, now or later. Needs the lock."""
        if ref._unfetched:
            self.fetch([ref])
        if ref._done:
            listener(ref)
        else:
            ref._listen(listener)

    def adopt(self, id: int) -> Ref:
        """The reference for an id that was found in a value."""
        with self._ports.lock:
            ref = self.find(id)
            if ref is None:
                ref = self.new(id)
                ref._unfetched = True
                self.note_held(ref)
                self._ports.post(messages.Hold((id,), self._client))
            return ref

    def inherit(self, id: int) -> Ref:
        """The reference for an id that someone has already held in this process's name. Needs the lock."""
        ref = self.find(id)
        if ref is None:
            ref = self.new(id)
            ref._unfetched = True
        self._count_hold(ref)
        return ref

    def settle(self, ref: Ref, payload: Payload, contained: Contained) -> None:
        """Give a call's outcome to its reference. Needs the lock."""
        ref._contained = contained
        if type(payload) is tuple and payload[0] == RAISED:
            ref._unseen = Finalizer(self._ports.defer, partial(self._ports.report_unseen, payload))
        ref._resolve(payload)

    def receive(self, payload: Payload) -> Contained:
        """Take over the holds that a worker made for the references in its reply. Needs the lock."""
        local = self.local_blobs
        return [(local and local.find(id)) or self.inherit(id) for id in references_in(payload)] or None

    def fetch(self, refs: Sequence[Ref]) -> None:
        """Ask for the values of those references that another process resolves."""
        requests = self._requests
        with self._ports.lock:
            wanted = [ref for ref in refs if ref._unfetched]
            for ref in wanted:
                ref._unfetched = False
                if requests.failure is not None:
                    ref._resolve(requests.failure)
                else:
                    requests.expected[ref._id] = ref
            if wanted:
                self._ports.send(messages.Fetch(tuple(ref._id for ref in wanted)))

    def cancel(self, ref: Ref, force: bool, recursive: bool) -> None:
        with self._ports.lock:
            if ref._call is not None:
                ref._call.lane.cancel(ref._call, force, recursive)
            elif not ref._done and ref._hold is not None:
                self._ports.send(messages.Cancel(ref._id, force, recursive))

    def on_cancel(self, message: messages.Cancel) -> None:
        ref = self.find(message.object)
        if ref is not None and ref._call is not None:
            lane = ref._call.lane
            lane.cancel(ref._call, message.force and lane.can_force, message.recursive)

    def find(self, id: int) -> Ref | None:
        """The reference by which this process holds the object, if it does. Needs the lock."""
        hold = self._holds.get(id)
        return None if hold is None else hold.ref()

    def _announce_blob_of(self, ref: Ref) -> None:
        if self.local_blobs is not None:
            self.local_blobs.announce(ref._payload)

    def _count_hold(self, ref: Ref) -> None:
        if ref._hold is None:
            hold = self._holds[ref._id] = Hold(self._drop, ref)
            ref._hold = Finalizer(self._ports.defer, hold)
        self._holds[ref._id].times += 1

    def _drop(self, hold: Hold) -> None:
        if self._holds.get(hold.id) is hold:  # Or the id has come back since, with a hold of its own.
            del self._holds[hold.id]
        self._ports.post(messages.Drop(((hold.id, hold.times),)))
