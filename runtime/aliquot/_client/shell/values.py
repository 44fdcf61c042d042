"""Values into payloads, and back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from aliquot._client.shell import remote_values
from aliquot._client.shell.blobs import Blobs
from aliquot._client.shell.waiting import Waiting
from aliquot._client.state.ports import Ports
from aliquot._client.state.references import Ref, References, mark_seen
from aliquot._client.state.requests import Requests, answer_in
from aliquot._core import Finalizer, LocalBlob, is_scalar, put_if_tiny
from aliquot._store import errors
from aliquot._store.serialization import Pickled, dumps, loads
from aliquot._wire import messages
from aliquot._wire.payloads import (
    ALWAYS_INLINE,
    HANDED_OVER,
    PICKLED,
    RAISED,
    STORED,
    Payload,
    inline_bytes,
    inline_size,
    references_in,
)
from aliquot.exceptions import ObjectLostError

MOST_KEPT_INLINE = 32 << 20  # Bytes of small values that a process has put. The rest go to the store.


class _Packing(threading.local):
    found: dict[int, Ref] | None = None  # The references met so far, while this thread packs a value.


_packing = _Packing()


class _Allowance:
    """How many more bytes of small values this process may keep outside the store."""

    def __init__(self, size: int) -> None:
        self._left = size
        self._refunds: list[Callable[[], object]] = []

    def take(self, size: int) -> object | None:
        """Return something that uses up `size` for as long as it lives, or None if less is left."""
        while self._refunds:
            try:
                self._refunds.pop()()
            except IndexError:  # Another thread took the last.
                break
        if size > self._left:
            return None
        self._left -= size
        return Finalizer(self._refunds.append, partial(self._refund, size))

    def _refund(self, size: int) -> None:
        self._left += size


class Values:
    restore_reference: Callable[..., Ref]  # What a pickled reference calls. `current` sets these two.
    origin: tuple[str, str, int]

    def __init__(
        self, ports: Ports, requests: Requests, references: References, waiting: Waiting, blobs: Blobs
    ) -> None:
        self._ports, self._requests, self._references, self._waiting = ports, requests, references, waiting
        self._put_if_tiny = partial(put_if_tiny, requests.owner, requests.ids, ALWAYS_INLINE)
        self.blobs = blobs
        self._kept_for_life: dict[int, Ref] = {}
        self._allowance = _Allowance(MOST_KEPT_INLINE)

    def put(self, value: object) -> Ref:
        if (ref := self._put_if_tiny(value)) is not None:
            return ref
        ref = self._references.new()
        contained: Any
        payload, contained = self.pack_local(value)
        if (size := inline_size(payload)) > ALWAYS_INLINE:
            if charge := self._allowance.take(size):
                contained = contained, charge
            else:
                payload, contained = self._store(Pickled.of_bytes(inline_bytes(payload)), contained)
        ref._contained = contained
        ref._resolve(payload)
        return ref

    def pack(self, value: object) -> tuple[Payload, Sequence[Ref]]:
        """The payload, and the references that must live for as long as it may be read."""
        payload, contained = self.pack_local(value)
        if contained and type(blob := contained[-1]) is LocalBlob:
            with self._ports.lock:
                self.blobs.local.announce(payload)
            self._waiting.barrier()
            return payload, [*contained[:-1], blob.reference]
        return payload, contained

    def pack_local(self, value: object) -> tuple[Payload, Sequence[Any]]:
        """As `pack`, for a payload that goes in a call or to `hand_over`. Its blob may be a local one."""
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
            self._waiting.barrier()
            return (PICKLED, data, tuple(found)), list(found.values())
        return self._store(data, found.values())

    def hand_over(self, payload: Payload, receiver: int, is_local: bool) -> Payload:
        """Hold what is inside a payload in another process's name, and return the payload to send it.

        A barrier must come before that is sent. `is_local` says whether the receiver is on this node.
        """
        held = references_in(payload)
        if is_local and held and payload[0] == STORED:
            blob = self.blobs.local.find(held[-1])
            if blob is not None and blob.hand_over(receiver):
                payload, held = (HANDED_OVER, payload[1], held), held[:-1]
        if held:
            with self._ports.lock:
                self.blobs.local.announce(payload)
                self._ports.post(messages.Hold(held, receiver))
                self._requests.promises += 1
        return payload

    def load(self, ref: Ref) -> Any:
        mark_seen(ref)
        return self.unpack(ref._payload)

    def unpack(self, payload: Payload, waits_if_lost: bool = True) -> Any:
        """Return the value, or raise the error that stands in its place."""
        if type(payload) is not tuple:
            return payload
        kind, data, inside = payload
        if kind == PICKLED:
            if inside:  # In another runtime, their ids are other objects'.
                self._requests.raise_if_failed()
            return loads(data)
        if kind == STORED:
            try:
                return self.blobs.load(data[0])
            except ObjectLostError as lost:
                new = remote_values.replacement(self._waiting, self._requests, payload, lost, waits_if_lost)
            return self.unpack(new, waits_if_lost)
        if kind == RAISED:
            raise errors.restore(self.unpack(data))
        return answer_in(payload)

    def export(self, ref: Ref) -> tuple[Any, ...]:
        """`ObjectRef.__reduce__`."""
        self._references.share(ref)
        if _packing.found is not None:
            _packing.found[ref._id] = ref
            return self.restore_reference, (ref._id,)
        # The program pickled it itself, so there is no telling where it will turn up.
        self._kept_for_life[ref._id] = ref
        self._waiting.barrier()
        return self.restore_reference, (ref._id, *self.origin)

    def close(self) -> None:
        self._kept_for_life.clear()

    def _store(self, pickled: Pickled, inside: Iterable[Ref]) -> tuple[Payload, Sequence[Any]]:
        refs = [*inside, self.blobs.store(pickled)]
        if len(refs) > 1:
            self._waiting.barrier()
        return (STORED, (refs[-1]._id, self.blobs.node, pickled.size), tuple([ref._id for ref in refs])), refs
