"""Large values in the node's arena. A blob has an id and a reference of its own."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from aliquot._core import ObjectRef
from aliquot._store.layout import ON_DISK
from aliquot._store.mapping import ArenaMapping
from aliquot._store.serialization import Pickled
from aliquot._wire import local, messages
from aliquot._wire.payloads import STORED, Payload

if TYPE_CHECKING:
    from aliquot._client.client import Client


class _Pin:
    """Undoes a Pin when the last view goes, or when whoever asked for it gave up waiting."""

    def __init__(self, client: Client, blob: int) -> None:
        self._client, self._blob = client, blob

    def release(self) -> None:
        blob, self._blob = self._blob, 0
        if blob:
            self._client.background.defer(partial(self._client.post, messages.Unpin(blob)))

    __del__ = release


class Blobs:
    def __init__(self, client: Client, arena_fd: int) -> None:
        self._client = client
        self.may_be_remote = local.role_of(client.identity.address) is not None
        self._fd = arena_fd
        self._spill_fd = -1
        self._spilled = ArenaMapping(-1, 0)
        self._mapping: ArenaMapping | None = ArenaMapping(arena_fd, client.identity.arena_size)

    def store(self, pickled: Pickled) -> ObjectRef[Any]:
        client, size = self._client, pickled.size
        blob: ObjectRef[Any] = ObjectRef(client.objects, client.ids.take())
        with client.guard:
            client.background.run_chores()  # What was just dropped makes room, in pages that are warm.
        offset = client.await_answer(client.request(lambda reply: messages.Allocate(reply, blob._id, size)))
        try:
            self._open_mapping().write(offset, pickled)
        finally:  # Even half written, it is sealed: dropping its reference is what frees it.
            with client.guard:
                client.objects.note_held(blob)
                promises = client.promises
                sealed = client.request(lambda reply: messages.Seal(reply, blob._id, size))
        client.await_answer(sealed)
        client.promises_fenced = max(promises, client.promises_fenced)
        return blob

    def prefetch(self, payloads: Iterable[Payload]) -> None:
        """Have the agent start copying from other nodes what is about to be read one by one."""
        blobs = {payload[1]: None for payload in payloads if type(payload) is tuple and payload[0] == STORED}
        if len(blobs) > 1:
            self._client.send(messages.Prefetch(tuple(blobs)))

    def pin(self, blob: int) -> ObjectRef[Any]:
        """A reference that resolves once the blob is in this node's memory."""
        with self._client.guard:
            pinned = self._client.request(lambda reply: messages.Pin(reply, blob))
            pinned._contained = _Pin(self._client, blob)  # type: ignore[assignment]
        return pinned

    def read(self, pinned: ObjectRef[Any]) -> Any:
        offset, size = self._client.await_answer(pinned)
        mapping = self._open_mapping()
        if offset >= ON_DISK:
            mapping, offset = self._spilled, offset - ON_DISK
        return mapping.read(offset, size, pinned._contained.release)  # type: ignore[union-attr]

    def on_spill_file(self, message: messages.SpillFile) -> None:
        fd = self._client.channel.take_descriptor()
        if self._spill_fd < 0:
            self._spill_fd, self._spilled = fd, ArenaMapping(fd, 0)
        elif fd >= 0:
            os.close(fd)

    def close(self) -> None:
        if self._spill_fd >= 0:
            os.close(self._spill_fd)
        self._mapping = None
        os.close(self._fd)

    def _open_mapping(self) -> ArenaMapping:
        mapping = self._mapping
        if mapping is None:
            self._client.objects.unpack(self._client.failure)
        assert mapping is not None
        return mapping
