"""Large values in the node's arena. A blob has an id and a reference of its own."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from typing import Any

from aliquot._client.shell.connection import Connection
from aliquot._client.shell.waiting import Waiting
from aliquot._client.state.references import References
from aliquot._client.state.requests import Requests
from aliquot._core import ObjectRef
from aliquot._store.layout import ON_DISK
from aliquot._store.mapping import ArenaMapping
from aliquot._store.serialization import Pickled
from aliquot._wire import local, messages
from aliquot._wire.payloads import STORED, Payload
from aliquot._wire.specs import Identity


class _Pin:
    """Undoes a Pin when the last view goes, or when whoever asked for it gave up waiting."""

    def __init__(self, connection: Connection, blob: int) -> None:
        self._connection, self._blob = connection, blob

    def release(self) -> None:
        blob, self._blob = self._blob, 0
        if blob:
            self._connection.defer(partial(self._connection.post, messages.Unpin(blob)))

    __del__ = release


class Blobs:
    def __init__(
        self,
        connection: Connection,
        requests: Requests,
        references: References,
        waiting: Waiting,
        identity: Identity,
        arena_fd: int,
    ) -> None:
        self._connection, self._waiting = connection, waiting
        self._requests, self._references = requests, references
        self.may_be_remote = local.role_of(identity.address) is not None
        self._fd = arena_fd
        self._spill_fd = -1
        self._spilled = ArenaMapping(-1, 0)
        self._mapping: ArenaMapping | None = ArenaMapping(arena_fd, identity.arena_size)

    def store(self, pickled: Pickled) -> ObjectRef[Any]:
        requests, size = self._requests, pickled.size
        blob = self._references.new()
        with self._connection.lock:
            self._connection.background.run_chores()  # What was just dropped makes room, in warm pages.
        offset = self._waiting.answer(
            requests.request(lambda reply: messages.Allocate(reply, blob._id, size))
        )
        try:
            self._open_mapping().write(offset, pickled)
        finally:  # Even half written, it is sealed: dropping its reference is what frees it.
            with self._connection.lock:
                self._references.note_held(blob)
                promises = requests.promises
                sealed = requests.request(lambda reply: messages.Seal(reply, blob._id, size))
        self._waiting.answer(sealed)
        requests.confirm(promises)
        return blob

    def prefetch(self, payloads: Iterable[Payload]) -> None:
        """Have the agent start copying from other nodes what is about to be read one by one."""
        blobs = {payload[1]: None for payload in payloads if type(payload) is tuple and payload[0] == STORED}
        if len(blobs) > 1:
            self._connection.send(messages.Prefetch(tuple(blobs)))

    def pin(self, blob: int) -> ObjectRef[Any]:
        """A reference that resolves once the blob is in this node's memory."""
        with self._connection.lock:
            pinned = self._requests.request(lambda reply: messages.Pin(reply, blob))
            pinned._contained = _Pin(self._connection, blob)
        return pinned

    def read(self, pinned: ObjectRef[Any]) -> Any:
        offset, size = self._waiting.answer(pinned)
        mapping = self._open_mapping()
        if offset >= ON_DISK:
            mapping, offset = self._spilled, offset - ON_DISK
        return mapping.read(offset, size, pinned._contained.release)  # type: ignore[attr-defined]

    def on_spill_file(self, message: messages.SpillFile) -> None:
        fd = self._connection.channel.take_descriptor()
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
            self._requests.raise_if_failed()
        assert mapping is not None
        return mapping
