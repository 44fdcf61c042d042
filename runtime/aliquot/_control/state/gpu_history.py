"""Each GPU's last hour. It is kept here, and not by the agents, so that it outlasts a lost node."""

import struct
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

KEPT_SECONDS = 3600
UNKNOWN = -1

_TIME, _READING = struct.Struct("d"), struct.Struct("4h2?")


class Reading(NamedTuple):
    """One GPU at one moment. The numbers are in the ledger's units, as parts of the device, or UNKNOWN."""

    held: int
    reserved: int
    memory: int
    utilization: int
    over_budget: bool
    failed: bool


class _Track(NamedTuple):
    stride: int
    packed: bytearray  # A time and each GPU's reading, again and again. Eight GPUs take 32 kB for the hour.


class GpuHistory:
    def __init__(self) -> None:
        self._tracks: OrderedDict[str, _Track] = OrderedDict()  # By node; the longest silent first.

    def add(self, node: str, time: float, readings: Sequence[Reading]) -> None:
        entry = _TIME.pack(time) + b"".join(_READING.pack(*reading) for reading in readings)
        track = self._tracks.pop(node, None) or _Track(len(entry), bytearray())
        self._tracks[node] = track
        track.packed.extend(entry)
        while _time_at(track, 0) < time - KEPT_SECONDS:
            del track.packed[: track.stride]
        while _time_at(stalest := next(iter(self._tracks.values())), -stalest.stride) < time - KEPT_SECONDS:
            self._tracks.popitem(last=False)

    def of(self, node: str, after: float) -> list[tuple[float, list[tuple[int, ...]]]]:
        """The later times, oldest first, each with the fields of a `Reading` for every GPU."""
        if (track := self._tracks.get(node)) is None:
            return []
        return [
            (time, list(_READING.iter_unpack(track.packed[at + _TIME.size : at + track.stride])))
            for at in range(0, len(track.packed), track.stride)
            if (time := _time_at(track, at)) > after
        ]


def _time_at(track: _Track, offset: int) -> float:
    return _TIME.unpack_from(track.packed, offset)[0]
