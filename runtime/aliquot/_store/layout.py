"""How a pickle stream and its out-of-band buffers lie in one run of bytes.

header | one entry per buffer | pickle stream | buffers, each on a 64-byte boundary
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Sequence
from typing import Any

_MAGIC = b"AQO1"  # The digit is the format's version. A bare pickle stream starts with 0x80 instead.
_HEADER = struct.Struct("<4sIQ")  # magic, number of buffers, length of the stream
_ENTRY = struct.Struct("<QQ?")  # offset, length, whether the reader gets it writable
ALIGNMENT = 64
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

    def tobytes(self) -> bytes:
        """Return a copy that `loads` accepts."""
        pieces: list[Chunk] = []
        end = 0
        for offset, chunk in self.parts:
            pieces += bytes(offset - end), chunk
            end = offset + len(chunk)
        return b"".join(pieces)


def unpack(data: memoryview) -> Any:
    """Rebuild a value whose buffers are views of `data`."""
    magic, count, stream_size = _HEADER.unpack_from(data)
    if magic != _MAGIC:
        raise pickle.UnpicklingError(f"A stored object starts with {magic!r}, not {_MAGIC!r}.")
    stream_start = _HEADER.size + _ENTRY.size * count
    buffers: list[Chunk] = []
    for offset, size, writable in _ENTRY.iter_unpack(data[_HEADER.size : stream_start]):
        view = data[offset : offset + size]
        if not writable:
            buffers.append(view.toreadonly())
        else:
            buffers.append(bytearray(view) if view.readonly else view)
    return pickle.loads(data[stream_start : stream_start + stream_size], buffers=buffers)
