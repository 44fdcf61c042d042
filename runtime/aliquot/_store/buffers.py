"""The buffers of one value while it is pickled."""

from __future__ import annotations

from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

from aliquot._store.layout import INLINE_LIMIT

_TINY = 512  # Cheaper to copy than to keep track of, however many there are.


class Buffers:
    """Decides which buffers stay in the pickle stream, and collects the others.

    The reader may write to a small buffer, and to one that a function or a class has captured.
    """

    __slots__ = ("_deferred", "capturing", "in_band", "out_of_band", "storages")

    def __init__(self) -> None:
        self._deferred: dict[PickleBuffer, Callable[[], memoryview]] = {}
        self.capturing = 0  # How many functions and classes the pickler is inside.
        self.in_band = 0
        self.out_of_band: list[tuple[PickleBuffer, bool]] = []  # Each with whether it is writable.
        self.storages: dict[tuple[int, int], Any] = {}  # Of torch, by address and size.

    def admit(self, size: int) -> bool:
        """Say whether `size` more bytes go in the stream, and count them if so."""
        if size > _TINY and self.in_band + size > INLINE_LIMIT:
            return False
        self.in_band += size
        return True

    def offer(self, buffer: PickleBuffer) -> bool:
        """pickle's `buffer_callback`."""
        size = buffer.raw().nbytes
        if buffer not in self._deferred and self.admit(size):
            return True
        self.out_of_band.append((buffer, size <= INLINE_LIMIT or self.capturing > 0))
        return False

    def defer(self, contents: Callable[[], memoryview]) -> PickleBuffer:
        """Stand in for a buffer that is known only when pickling ends. Its reader may write to it."""
        placeholder = PickleBuffer(bytearray())
        self._deferred[placeholder] = contents
        return placeholder

    def finish(self) -> list[tuple[memoryview, bool]]:
        buffers = [
            (self._deferred.get(buffer, buffer.raw)(), writable) for buffer, writable in self.out_of_band
        ]
        self._deferred.clear()
        self.clear()
        return buffers

    def clear(self) -> None:
        self.in_band = 0
        self.storages.clear()
