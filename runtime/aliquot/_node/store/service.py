"""The store as the agent's clients see it: their messages, and the answers."""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from aliquot._node.store.garbage import Client, GarbageCollections
from aliquot._node.store.object_store import ObjectStore
from aliquot._store.layout import ON_DISK
from aliquot._wire import messages, payloads
from aliquot._wire.payloads import ALWAYS_INLINE, STORED, Payload, failure, plain
from aliquot.exceptions import RayError

_SMALL_BLOB = 1 << 62  # Added to an object's id, which never has this bit, to name the blob for its value.

_Pin = tuple[int, asyncio.Task[tuple[int, int]] | None]  # A blob, and the task if it took waiting.


class StoreService:
    """A request takes effect before the client's next message is read, since that may be its undoing."""

    def __init__(
        self,
        node: str,
        capacity: int,
        spill_directory: str | None,
        fetch: Callable[[int], Awaitable[None]],
        clients: Mapping[int, Client],
        uplink: Callable[[int, Any], None],
    ) -> None:
        self._node, self._clients, self._uplink = node, clients, uplink
        self._garbage = GarbageCollections(clients)
        self.joining = self._garbage.joining
        self.store = ObjectStore(capacity, spill_directory, fetch, self._garbage)
        self.store.on_adopted = self._on_adopted
        self._pins: defaultdict[int, dict[int, _Pin]] = defaultdict(dict)  # By client, then by `reply`.
        self._keeps_small_values = False
        self.from_clients: dict[type, Callable[[int, Any], None]] = {
            messages.Allocate: self._on_allocate,
            messages.Discard: lambda client, message: self.store.discard(message.blob, client),
            messages.Seal: self._on_seal,
            messages.Pin: self._on_pin,
            messages.Unpin: self._on_unpin,
            messages.GarbageCollected: lambda client, message: self._garbage.on_collected(client),
            messages.Share: self._on_value,
            messages.Resolve: self._on_value,
        }
        self.from_controller: dict[type, Callable[[Any], object]] = {
            messages.FreeBlob: lambda message: self.store.free(message.blob),
            messages.KeepSmallValues: self._on_keep_small_values,
        }

    def forget_client(self, client: int) -> None:
        for _, task in self._pins.pop(client, {}).values():
            if task is not None:
                task.cancel()
        self.store.forget_client(client)
        self.joining.discard(client)
        self._garbage.on_collected(client)

    def _on_allocate(self, client: int, message: messages.Allocate) -> None:
        placed = self.store.allocate(message.blob, message.size, client)
        if placed.done():
            self._answer(client, message.reply, plain(placed.result()))
            self.store.add_spare_slots(message.size)
        else:
            placed.add_done_callback(partial(self._answer_with_place, client, message.reply))

    def _on_seal(self, client: int, message: messages.Seal) -> None:
        self.store.seal(message.blob)
        self.store.offer(message.blob)
        self._uplink(client, message)

    def _on_pin(self, client: int, message: messages.Pin) -> None:
        task = None
        if found := self.store.pin_if_in_memory(message.blob, client):
            self._answer(client, message.reply, plain(found))
            self.store.offer(message.blob)
        else:
            task = asyncio.create_task(self.store.pin(message.blob, client))
            task.add_done_callback(partial(self._answer_with_place, client, message.reply))
        self._pins[client][message.reply] = message.blob, task

    def _on_unpin(self, client: int, message: messages.Unpin) -> None:
        """Only a pin that was granted is undone: the client may have others on the same blob."""
        if pin := self._pins[client].pop(message.pin, None):
            blob, task = pin
            if task is None or not (task.cancel() or task.exception()):
                self.store.unpin(blob, client)

    def _on_adopted(self, blob: int, holder: int) -> None:
        if peer := self._clients.get(holder):
            peer.send(messages.Adopted(blob))
        else:  # It was handed to a caller that had ended.
            self.store.discard(blob, holder)

    def _on_keep_small_values(self, message: messages.KeepSmallValues) -> None:
        self._keeps_small_values = message.keep

    def _on_value(self, client: int, message: messages.Share | messages.Resolve) -> None:
        """While the head is full of small values, keep this one here, as if the client had stored it."""
        payload, blob = message.payload, message.object | _SMALL_BLOB
        if self._keeps_small_values and (size := self._add_small(blob, payload)):
            stored = (STORED, (blob, self._node, size), (*payloads.references_in(payload), blob))
            self._uplink(client, messages.Seal(0, blob, size))
            self._uplink(client, message._replace(payload=stored))
            self._uplink(client, messages.Drop(((blob, 1),)))
        else:
            self._uplink(client, message)

    def _add_small(self, blob: int, payload: Payload) -> int:
        """Return the blob's size, or 0 if the value stays inline."""
        if payloads.inline_size(payload) <= ALWAYS_INLINE or self.store.holds(blob):
            return 0
        data = payloads.inline_bytes(payload)
        try:
            self.store.add_small(blob, data)
        except OSError:  # The value exists, and nobody is waiting to be told of an error.
            return 0
        return len(data)

    def _answer_with_place(self, client: int, reply: int, done: asyncio.Future[Any]) -> None:
        try:
            result = done.result()
            place = result if isinstance(result, int) else result[0]
            if place >= ON_DISK and (peer := self._clients.get(client)):
                peer.send(messages.SpillFile(), os.dup(self.store.spill_fd))
            payload = plain(result)
        except asyncio.CancelledError:
            payload = failure("RaySystemError", "The request was withdrawn.")
        except RayError as error:
            payload = failure(type(error).__name__, str(error))
        except MemoryError as error:
            payload = failure("ObjectStoreFullError", f"The node's agent cannot hold the object. {error}")
        except Exception as error:
            payload = failure("RaySystemError", f"The object store failed: {error!r}")
        self._answer(client, reply, payload)

    def _answer(self, client: int, reply: int, payload: Payload) -> None:
        if peer := self._clients.get(client):
            peer.send(messages.Answer(reply, payload))
