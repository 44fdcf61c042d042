"""Large values in the node's arena. A blob has an id of its own.

They are written in a free slot and pinned in the table if possible, and otherwise through the agent.
"""

from __future__ import annotations

import _thread
import gc
import os
import traceback
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn

from aliquot._client.shell.connection import Connection
from aliquot._client.shell.local_blobs import LocalBlobs
from aliquot._client.shell.waiting import Waiting
from aliquot._client.state.references import References
from aliquot._client.state.requests import Requests
from aliquot._core import DirectStore, Finalizer, LocalBlob, ObjectRef, Pickled, Region, unpack
from aliquot._store.layout import ON_DISK
from aliquot._store.mapping import DetachedError, StoreFile
from aliquot._wire import local, messages
from aliquot._wire.payloads import Payload, blob_in
from aliquot._wire.specs import Identity
from aliquot._wire.tuples import NamedTuple
from aliquot.exceptions import RaySystemError

_LEAD = 64 << 10  # A whole number of pages on any machine.


class _Draft(NamedTuple):
    """A blob that is allocated and not sealed. The program has its memory from `lead` on."""

    blob: ObjectRef[Any]
    file: StoreFile
    offset: int
    lead: int  # Room for the rest of the value.
    keeps: list[object]  # Cleared when the program lets go of the memory.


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
        self.node = identity.node
        self.may_be_remote = local.role_of(identity.address) is not None
        self._arena = StoreFile(arena_fd, identity.arena_size)
        self._spilled: StoreFile | None = None
        self.local = references.local_blobs = LocalBlobs(connection, requests, references, identity, arena_fd)
        self._slots = self.local.slots
        self._drafts: dict[weakref.ref[Region], _Draft] = {}
        self.direct = DirectStore(self._slots, self._arena, requests.ids, self.node, self._drafts)

    def store(self, pickled: Pickled) -> LocalBlob | ObjectRef[Any]:
        """The blob lasts for as long as what this returns."""
        if self._drafts and (built := self._store_around_draft(pickled)) is not None:
            return built
        if (blob := self.direct.write(pickled)) is not None:
            return blob
        if (blob := self._slots.take(self._requests.ids.take(), pickled.size)) is None:
            return self._store_through_agent(pickled)
        try:
            if self._arena.is_claimed(blob.offset, blob.size):  # By a forked child of its last reader.
                blob.release()
                return self._store_through_agent(pickled)
            self._arena.write(blob.offset, pickled)
            if not blob.end_writing():
                raise DetachedError
        except BaseException as error:
            blob.release()  # A traceback may keep it for long.
            if isinstance(error, DetachedError):
                self._raise_detached()
            raise
        return blob

    def load(self, blob: int) -> Any:
        if (window := self.direct.view(blob)) is not None:
            try:
                return unpack(window)
            except BaseException as error:
                del window  # A traceback may keep this frame for long, and those below, which hold views.
                traceback.clear_frames(error.__traceback__)
                raise
        if (pin := self._slots.pin(blob)) is None:
            return self.read(self.pin(blob))
        try:
            return self._arena.read(pin.offset, pin.size, pin.release)
        except DetachedError:
            self._raise_detached()
        finally:
            del pin  # A traceback may keep this frame for long.

    def is_at_hand(self, blob: int) -> bool:
        """Whether `load` would have to wait for nothing, as things stand."""
        return self._slots.pin(blob) is not None

    def draft(self, size: int) -> Region:
        """Memory in the store. The first value that is mostly made of it is stored around it."""
        lead = _LEAD + size // 256 // _LEAD * _LEAD
        blob = self._references.new()
        keeps: list[object] = [Finalizer(self._connection.defer, partial(self.local.discard, blob._id))]
        try:
            file, offset = self._allocate(blob._id, lead + size)
            memory = file.map_for_writing(offset + lead, size, keeps.clear)
        except BaseException as error:
            keeps.clear()
            if isinstance(error, DetachedError):
                self._raise_detached()
            raise
        self._drafts[weakref.ref(memory, self._drafts.pop)] = _Draft(blob, file, offset, lead, keeps)
        return memory

    def prefetch(self, payloads: Iterable[Payload]) -> None:
        """Have the agent start copying from other nodes what is about to be read one by one."""
        blobs = {found[0]: None for found in map(blob_in, payloads) if found}
        if len(blobs) > 1:
            self._connection.send(messages.Prefetch(tuple(blobs)))

    def pin(self, blob: int) -> ObjectRef[Any]:
        """A reference that resolves once the blob is on this node. Dropping it unread undoes the pin."""
        connection = self._connection
        with connection.lock:
            pinned = self._requests.request(lambda reply: messages.Pin(reply, blob))
            unpin = partial(connection.post, messages.Unpin(pinned._id))
            pinned._contained = [Finalizer(connection.defer, unpin)]
        return pinned

    def read(self, pinned: ObjectRef[Any]) -> Any:
        pin: Any = pinned._contained  # Clearing it unpins, and runs no bytecode that Ctrl-C could cut short.
        try:
            place, size = self._waiting.answer(pinned)
            file, offset = self._locate(place)
        except BaseException:
            pin.clear()  # A traceback may keep it for long.
            raise
        try:
            return file.read(offset, size, pin.clear)
        except DetachedError:
            self._raise_detached()

    def on_spill_file(self, message: messages.SpillFile) -> None:
        fd = self._connection.channel.take_descriptor()
        if fd >= 0 and self._spilled is None:
            self._spilled = StoreFile(fd)
        elif fd >= 0:
            os.close(fd)

    def on_collect_garbage(self, message: messages.CollectGarbage) -> None:
        try:  # Finalizers are the program's code, and `Thread.start` would block.
            _thread.start_new_thread(self._collect_garbage, ())
        except RuntimeError:
            self._connection.send(messages.GarbageCollected())

    def detach(self) -> None:
        """Call before the connection closes, since the agent then forgets this process's pins."""
        self._slots.detach()
        self._arena.detach()
        if self._spilled is not None:
            self._spilled.detach()

    def _store_through_agent(self, pickled: Pickled) -> ObjectRef[Any]:
        blob = self._references.new()
        try:
            file, offset = self._allocate(blob._id, pickled.size)
            self._write_and_seal(blob, file, offset, pickled)
        except BaseException:
            self._connection.defer(partial(self.local.discard, blob._id))  # No effect once it is sealed.
            raise
        return blob

    def _store_around_draft(self, pickled: Pickled) -> ObjectRef[Any] | None:
        for watched, (blob, file, offset, lead, keeps) in self._drafts.copy().items():
            if (memory := watched()) is None or not pickled.can_build_around(memory, lead):
                continue
            self._drafts.pop(watched, None)
            if file.stop_sharing(memory, offset + lead):
                keeps.append(self.pin(blob._id))  # Before the Seal, after which it could be spilled.
                pickled.build_around(memory, lead)
                self._write_and_seal(blob, file, offset, pickled)
                return blob
        return None

    def _allocate(self, blob: int, size: int) -> tuple[StoreFile, int]:
        with self._connection.lock:
            self._connection.background.run_chores()  # What was just dropped makes room, in warm pages.
            allocated = self._requests.request(lambda reply: messages.Allocate(reply, blob, size))
        return self._locate(self._waiting.answer(allocated))

    def _write_and_seal(self, blob: ObjectRef[Any], file: StoreFile, offset: int, pickled: Pickled) -> None:
        requests, id, size = self._requests, blob._id, pickled.size
        try:
            file.write(offset, pickled)
            with self._connection.lock:
                self._references.note_held(blob)
                promises = requests.promises
                sealed = requests.request(lambda reply: messages.Seal(reply, id, size))
            self._waiting.answer(sealed)
            requests.confirm(promises)
        except BaseException as error:
            blob._hold = None  # A traceback may keep the reference for long.
            if isinstance(error, DetachedError):
                self._raise_detached()
            raise

    def _collect_garbage(self) -> None:
        gc.collect()
        done = partial(self._connection.send, messages.GarbageCollected())
        self._connection.defer(done)  # After the drops.

    def _locate(self, place: int) -> tuple[StoreFile, int]:
        if place < ON_DISK:
            return self._arena, place
        self._requests.raise_if_failed()
        if self._spilled is None:
            raise RaySystemError(
                "The object is on disk, and this process has too many open files to reach it. "
                "Close some, or raise `ulimit -n`."
            )
        return self._spilled, place - ON_DISK

    def _raise_detached(self) -> NoReturn:
        self._requests.raise_if_failed()
        raise RaySystemError("This process has left the runtime, so it cannot use the object store.")
