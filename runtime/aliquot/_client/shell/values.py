"""Values into payloads, and back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from aliquot._client.shell.blobs import Blobs
from aliquot._client.shell.waiting import Waiting
from aliquot._client.state.references import Ref, References, mark_seen
from aliquot._client.state.requests import Requests, answer_in
from aliquot._core import is_scalar
from aliquot._store import errors
from aliquot._store.serialization import dumps, loads
from aliquot._wire.payloads import PICKLED, RAISED, STORED, Payload


class _Packing(threading.local):
    found: dict[int, Ref] | None = None  # The references met so far, while this thread packs a value.


_packing = _Packing()


class Values:
    restore_reference: Callable[[int], Ref]  # What a pickled reference calls. `current` sets it.

    def __init__(self, requests: Requests, references: References, waiting: Waiting, blobs: Blobs) -> None:
        self._requests, self._references, self._waiting = requests, references, waiting
        self.blobs = blobs
        self._kept_for_life: dict[int, Ref] = {}

    def put(self, value: object) -> Ref:
        ref = self._references.new()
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
            self._waiting.barrier()
            return (PICKLED, data, tuple(found)), list(found.values())
        blob = self.blobs.store(data)  # Its round trip is a barrier too.
        found[blob._id] = blob
        return (STORED, blob._id, tuple(found)), list(found.values())

    def load(self, ref: Ref) -> Any:
        mark_seen(ref)
        return self.unpack(ref._payload)

    def unpack(self, payload: Payload) -> Any:
        """Return the value, or raise the error that stands in its place."""
        if type(payload) is not tuple:
            return payload
        kind, data, inside = payload
        if kind == PICKLED:
            if inside:  # In another runtime, their ids are other objects'.
                self._requests.raise_if_failed()
            return loads(data)
        if kind == STORED:
            return self.blobs.read(self.blobs.pin(data))
        if kind == RAISED:
            raise errors.restore(self.unpack(data))
        return answer_in(payload)

    def export(self, ref: Ref) -> tuple[Any, ...]:
        """`ObjectRef.__reduce__`."""
        self._references.share(ref)
        if _packing.found is not None:
            _packing.found[ref._id] = ref
        else:  # The program pickled it itself, so there is no telling where it will turn up.
            self._kept_for_life[ref._id] = ref
            self._waiting.barrier()
        return self.restore_reference, (ref._id,)

    def close(self) -> None:
        self._kept_for_life.clear()
        self.blobs.close()
