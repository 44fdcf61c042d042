"""Values into payloads and back, and this process's part in counting references.

A reference is local until it is pickled. Then the controller is told, and a fence makes sure that it
knows before anyone else can. Whoever passes a reference on keeps it alive until the receiver's own
hold is on record: a caller until the reply, which a worker sends only after a fence of its own.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Generator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from aliquot._client import current
from aliquot._client.shell.blobs import Blobs
from aliquot._core import ObjectRef, is_scalar
from aliquot._store import errors
from aliquot._store.serialization import dumps, loads
from aliquot._wire import messages
from aliquot._wire.payloads import PICKLED, PLAIN, RAISED, STORED, Payload, references_in

if TYPE_CHECKING:
    from concurrent.futures import Future

    from aliquot._client.client import Client
    from aliquot._client.shell.awaiting import Awaiting

Ref = ObjectRef[Any]


class _Packing(threading.local):
    found: dict[int, Ref] | None = None  # The references met so far, while this thread packs a value.


_packing = _Packing()


class Hold:
    """The controller counts this process `times` among an object's holders, until this is collected."""

    __slots__ = ("client", "id", "times")

    def __init__(self, client: Client, id: int, times: int) -> None:
        self.client, self.id, self.times = client, id, times

    def __del__(self) -> None:
        self.client.background.defer(partial(self.client.post, messages.Drop(((self.id, self.times),))))


class Unseen:
    """Prints an error when the last reference to it goes before anybody has looked."""

    __slots__ = ("client", "payload")

    def __init__(self, client: Client, payload: Payload) -> None:
        self.client, self.payload = client, payload

    def __del__(self) -> None:
        if self.payload is not None and os.environ.get("RAY_IGNORE_UNHANDLED_ERRORS") != "1":
            self.client.background.defer(partial(_print_unseen, self.payload))


class Objects:
    def __init__(self, client: Client, arena_fd: int) -> None:
        self.client = client
        self.blobs = Blobs(client, arena_fd)
        self._shared: weakref.WeakValueDictionary[int, Ref] = weakref.WeakValueDictionary()
        self._kept_for_life: dict[int, Ref] = {}
        self._awaiting: Awaiting | None = None

    def put(self, value: object) -> Ref:
        ref: Ref = ObjectRef(self, self.client.ids.take())
        payload, ref._contained = self.pack(value)
        ref._resolve(payload)
        return ref

    def pack(self, value: object) -> tuple[Payload, Sequence[Ref]]:
        """The payload, and the references that must live for as long as it may be read."""
        if is_scalar(value):
            return value, ()
        found: dict[int, Ref] = {}
        outer, _packing.found = _packing.found, found
        try:
            data = dumps(value)
        finally:
            _packing.found = outer
        if isinstance(data, bytes):
            if not found:
                return (PICKLED, data, ()), ()
            self.client.fence()
            return (PICKLED, data, tuple(found)), list(found.values())
        blob = self.blobs.store(data)  # Its round trip is a fence too.
        found[blob._id] = blob
        return (STORED, blob._id, tuple(found)), list(found.values())

    def load(self, ref: Ref) -> Any:
        if ref._unseen is not None:
            ref._unseen.payload = None
        return self.unpack(ref._payload)

    def unpack(self, payload: Payload) -> Any:
        """Return the value, or raise the error that stands in its place."""
        if type(payload) is not tuple:
            return payload
        kind, data, inside = payload
        if kind == PICKLED:
            if inside and self.client.hub.closed:  # In another runtime, their ids are other objects'.
                self.unpack(self.client.failure)
            return loads(data)
        if kind == STORED:
            return self.blobs.read(self.blobs.pin(data))
        if kind == PLAIN:
            return data
        if kind == RAISED:
            raise errors.restore(self.unpack(data))
        raise errors.from_runtime(*data)

    def export(self, ref: Ref) -> tuple[Any, ...]:
        """`ObjectRef.__reduce__`."""
        self.share(ref)
        if _packing.found is not None:
            _packing.found[ref._id] = ref
        else:  # The program pickled it itself, so there is no telling where it will turn up.
            self._kept_for_life[ref._id] = ref
            self.client.fence()
        return _restore_reference, (ref._id,)

    def share(self, ref: Ref) -> None:
        client = self.client
        if client.failure is not None:
            raise ValueError(
                f"{ref} belongs to a runtime that was shut down, or to the process that this one was "
                f"forked from. Make the value or the actor again."
            )
        if ref._hold is not None:
            return
        with client.guard:
            if ref._hold is None:
                self.note_held(ref)
                client.post(messages.Share(ref._id, ref._done, ref._payload))
                if not ref._done:
                    ref._listen(self.publish)
                elif ref._unseen is not None:
                    ref._unseen.payload = None

    def publish(self, ref: Ref) -> None:
        if ref._unseen is not None:
            ref._unseen.payload = None  # Others may be the ones to look.
        self.client.send(messages.Resolve(ref._id, ref._payload))

    def note_held(self, ref: Ref) -> None:
        """The message that is about to be sent makes this process a holder."""
        ref._hold = Hold(self.client, ref._id, 1)
        self._shared[ref._id] = ref
        self.client.promises += 1

    def adopt(self, id: int) -> Ref:
        """The reference for an id that was found in a value."""
        with self.client.guard:
            ref = self._shared.get(id)
            if ref is None:
                ref = ObjectRef(self, id)
                ref._unfetched = True
                self.note_held(ref)
                self.client.post(messages.Hold((id,), self.client.identity.client))
            return ref

    def inherit(self, id: int) -> Ref:
        """The reference for an id that someone has already held in this process's name. Needs the guard."""
        ref = self._shared.get(id)
        if ref is None:
            ref = self._shared[id] = ObjectRef(self, id)
            ref._unfetched, ref._hold = True, Hold(self.client, id, 0)
        ref._hold.times += 1
        return ref

    def settle(self, ref: Ref, payload: Payload, contained: Sequence[Ref] | None) -> None:
        """Give a call's outcome to its reference. Needs the guard."""
        ref._contained = contained
        if type(payload) is tuple and payload[0] == RAISED:
            ref._unseen = Unseen(self.client, payload)
        ref._resolve(payload)

    def receive(self, payload: Payload) -> list[Ref] | None:
        """Take over the holds that a worker made for the references in its reply. Needs the guard."""
        return [self.inherit(id) for id in references_in(payload)] or None

    def fetch(self, refs: Sequence[Ref]) -> None:
        client = self.client
        with client.guard:
            wanted = [ref for ref in refs if ref._unfetched]
            for ref in wanted:
                ref._unfetched = False
                if client.failure is not None:
                    ref._resolve(client.failure)
                else:
                    client.expected[ref._id] = ref
            if wanted:
                client.send(messages.Fetch(tuple(ref._id for ref in wanted)))

    def cancel(self, ref: Ref, force: bool, recursive: bool) -> None:
        with self.client.guard:
            if ref._call is not None:
                ref._call.lane.cancel(ref._call, force, recursive)
            elif not ref._done and ref._hold is not None:
                self.client.send(messages.Cancel(ref._id, force, recursive))

    def on_cancel(self, message: messages.Cancel) -> None:
        ref = self._shared.get(message.object)
        if ref is not None and ref._call is not None:
            lane = ref._call.lane
            lane.cancel(ref._call, message.force and lane.can_force, message.recursive)

    def awaiting(self) -> Awaiting:
        if self._awaiting is None:
            from aliquot._client.shell.awaiting import Awaiting  # A program without asyncio does not load it.

            with self.client.guard:
                self._awaiting = self._awaiting or Awaiting(self.client)
        return self._awaiting

    def awaited(self, ref: Ref) -> Generator[Any, None, Any]:
        return (self._awaiting or self.awaiting()).value_of(ref)

    def future(self, ref: Ref) -> Future[Any]:
        return self.awaiting().future(ref)

    def close(self) -> None:
        self._kept_for_life.clear()
        self.blobs.close()
        if self._awaiting is not None:
            self._awaiting.close()


def _restore_reference(id: int) -> Ref:
    return current.client().objects.adopt(id)


def _print_unseen(payload: Payload) -> None:
    inner = payload[1]
    if inner[0] == PICKLED and not inner[2]:  # Anything else needs the agent, and this thread cannot wait.
        error = errors.restore(loads(inner[1]))
        print(f"Unhandled error (RAY_IGNORE_UNHANDLED_ERRORS=1 hides these): {error}", file=sys.stderr)
