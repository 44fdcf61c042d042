"""How a pickle stream and its out-of-band buffers lie in one run of bytes.

header | one entry per buffer | pickle stream | buffers, each on a 64-byte boundary
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Sequence
from typing import Any

BARE_PICKLE = 0x80  # The first byte of a value that is a pickle stream and nothing else.
_MAGIC = b"AQO1"  # The digit is the format's version.
_HEADER = struct.Struct("<4sIQ")  # magic, number of buffers, length of the stream
_ENTRY = struct.Struct("<QQ?")  # offset, length, whether the reader gets it writable
ALIGNMENT = 64
INLINE_LIMIT = 100 * 1024  # A larger value goes through the store, and a larger array is read-only.
ON_DISK = 1 << 62  # Added to a position in the spill file, to tell it from an offset in the arena.

Chunk = bytes | bytearray | memoryview


class Pickled:
    """A value that is too large to send inline.

    It still points into the value's own memory, so write it out before the value can change.
    """

    __slots__ = ("parts", "size")

    def __init__(self, stream: Sequence[Chunk], buffers: Sequence[tuple[memoryview, bool]]) -> None:
        header = bytearray(_HEADER.pack(_MAGIC, len(buffers), sum(map(len, stream))))
        self.parts: list[tuple[int, Chunk]] = [(0, header)]
        end = _HEADER.size + _ENTRY.size * len(buffers)
        for chunk in stream:
            self.parts.append((end, chunk))
            end += len(chunk)
        for buffer, writable in buffers:
            end += -end % ALIGNMENT
            header += _ENTRY.pack(end, len(buffer), writable)
            self.parts.append((end, buffer))
            end += len(buffer)
        self.size = end

    @classmethod
    def of_bytes(cls, data: bytes) -> Pickled:
        """For a value that was to be sent inline."""
        pickled = cls.__new__(cls)
        pickled.parts, pickled.size = [(0, data)], len(data)
        return pickled

    def tobytes(self) -> bytes:
        """Return a copy that `loads` accepts."""
        pieces: list[Chunk] = []
        end = 0
        for offset, chunk in self.parts:
            pieces += bytes(offset - end), chunk
            end = offset + len(chunk)
        return b"".join(pieces)


def unpack(data: memoryview) -> Any:
    """Rebuild a value whose buffers are views of `data`, which must be the reader's own to write to."""
    if data[0] == BARE_PICKLE:
        return pickle.loads(data)
    magic, count, stream_size = _HEADER.unpack_from(data)
    if magic != _MAGIC:
        raise pickle.UnpicklingError(f"A stored object starts with {magic!r}, not {_MAGIC!r}.")
    stream_start = _HEADER.size + _ENTRY.size * count
    buffers: list[Chunk] = []
    for offset, size, writable in _ENTRY.iter_unpack(data[_HEADER.size : stream_start]):
        view = data[offset : offset + size]
        buffers.append(view if writable else view.toreadonly())
    return pickle.loads(data[stream_start : stream_start + stream_size], buffers=buffers)
