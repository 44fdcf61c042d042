"""Blobs that only this process holds, and that neither its agent nor the controller has heard of.

A blob in a slot is *local* for as long as it can be, just as a reference is local until it is pickled. It
goes with its handle, and passes to a caller on the same node through the table of slots. It is *announced*,
and is an ordinary blob from then on, when its object is shared, when a call takes it to another node, and
when the agent adopts it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from aliquot._client.shell.connection import Connection
from aliquot._client.state.references import References
from aliquot._client.state.requests import Requests
from aliquot._core import Channel, ClientSlots, LocalBlob
from aliquot._wire import messages, queries
from aliquot._wire.payloads import STORED, Payload, blob_in
from aliquot._wire.specs import Identity


class LocalBlobs:
    """The methods need the lock."""

    def __init__(
        self, connection: Connection, requests: Requests, references: References, identity: Identity, fd: int
    ) -> None:
        self._connection, self._requests, self._references = connection, requests, references
        self.node = identity.node
        self.slots = ClientSlots(
            fd, identity.arena_size, identity.client, connection.defer, self.discard, self._export
        )
        self.find: Callable[[int], Any] = self.slots.find

    def take_over(self, payload: Payload) -> Payload:
        """For a reply whose blob was handed over in the table. `find` has it until the lock is released."""
        _, data, inside = payload
        blob = self.slots.take_over(data[0], data[2])
        self._connection.lock.keep(blob)
        if blob.slot < 0:  # It was adopted on the way.
            self._connection.defer(partial(self._announce, blob))
        return STORED, data, inside

    def announce(self, payload: Payload) -> None:
        """Call before the controller is told of a payload."""
        if (found := blob_in(payload)) and (blob := self.find(found[0])):
            self._announce(blob)

    def announce_all(self) -> None:
        blobs = self.slots.all()
        self._connection.lock.keep(blobs)
        for blob in blobs:
            self._announce(blob)

    def before_sending(self, payloads: Iterable[Payload], channel: Channel) -> None:
        """Another node will ask the controller for these, so `channel` is held back until it knows."""
        for payload in payloads:
            self.announce(payload)
        requests, promises = self._requests, self._requests.promises
        if promises > requests.promises_confirmed and not (barrier := requests.ask(queries.Barrier()))._done:

            def go_on(_: object) -> None:
                requests.confirm(promises)
                channel.uncork()

            channel.cork()
            barrier._listen(go_on)

    def on_adopted(self, message: messages.Adopted) -> None:
        if blob := self.find(message.blob):
            self._announce(blob)

    def _announce(self, blob: LocalBlob) -> None:
        if blob.is_local and blob.become(ref := self._references.new(blob._id)):
            self._references.note_held(ref)
            self._connection.post(messages.Seal(0, blob._id, blob.size))

    def discard(self, blob: int) -> None:
        self._connection.post(messages.Discard(blob))

    def _export(self, blob: LocalBlob) -> Any:
        """A worker that must exit pickles what its unsent calls hold."""
        with self._connection.lock:
            self._announce(blob)
        return blob.reference.__reduce__()
