"""A function or a class on its way to workers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from aliquot._core import Finalizer
from aliquot._store.serializers import with_serializers
from aliquot._wire.payloads import Payload

if TYPE_CHECKING:
    from aliquot._client.client import Client


class _Captured(list[object]):
    """The references in a function. Once nothing here can call it, workers let go of them too."""

    def __init__(self, refs: Sequence[object], client: Client, function: int) -> None:
        super().__init__(refs)
        self._finalizer = Finalizer(client.defer, partial(client.links.unload, function))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class Code:
    """Pickled at its first call on each runtime, and shared by every `.options()` of it."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.id = int.from_bytes(os.urandom(7), "big")  # Survives pickling, so a worker loads it once.
        self._packed: tuple[Client, Payload, Sequence[object]] | None = None

    def packed(self, client: Client) -> tuple[Payload, Sequence[object]]:
        """The payload, and the references that its closure and globals hold."""
        packed = self._packed
        if packed is None or packed[0] is not client:
            payload, refs = client.values.pack(with_serializers(self.target))
            packed = self._packed = (client, payload, _Captured(refs, client, self.id) if refs else ())
        return packed[1:]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_packed": None}
