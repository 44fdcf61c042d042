"""Notices that memory runs short before the kernel does."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Mapping

from aliquot._node.machine import limits, linux

_THRESHOLD = "ALIQUOT_MEMORY_THRESHOLD"
_LIMIT = "ALIQUOT_MEMORY_LIMIT"

_FILL_RATE = 4 << 30  # Bytes a second: the next check comes before this rate could use up the headroom.
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_CPU_SHARE = 0.05  # The most that measuring may take; it grows with the number of processes.


class MemoryWatch:
    """Calls `on_pressure(used, limit)`, up to ten times a second, while usage is above the threshold.

    ALIQUOT_MEMORY_THRESHOLD is the fraction of the limit, 0.95 by default; 1 turns the watch off.
    ALIQUOT_MEMORY_LIMIT, in bytes, limits this process's descendants in place of the machine or cgroup.
    """

    def __init__(self, on_pressure: Callable[[int, int], None], environ: Mapping[str, str]) -> None:
        self._on_pressure = on_pressure
        self._threshold = _setting(environ, _THRESHOLD, 1, "a fraction above 0, at most 1, as in 0.9") or 0.95
        self._limit = int(_setting(environ, _LIMIT, 2**63, "a number of bytes, as in 8000000000") or 0)
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if self._timer is None and self._threshold < 1:
            self._check_after(_SHORTEST_PAUSE)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check_after(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    def _check(self) -> None:
        began = time.thread_time()
        try:
            used, limit = min(self._scopes(), key=self._headroom)
        except (KeyError, OSError):  # /proc could not be read: no descriptor is free just now.
            self._check_after(_SHORTEST_PAUSE)
            return
        headroom = self._headroom((used, limit))
        affordable = (time.thread_time() - began) / _CPU_SHARE
        self._check_after(min(max(headroom / _FILL_RATE, affordable, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        if headroom < 0:
            self._on_pressure(used, limit)  # Last, since it may call stop().

    def _scopes(self) -> list[tuple[int, int]]:
        if not self._limit:
            return limits.memory_scopes()
        return [(sum(map(linux.proportional_memory, linux.descendants(os.getpid()))), self._limit)]

    def _headroom(self, scope: tuple[int, int]) -> float:
        used, limit = scope
        return limit * self._threshold - used


def _setting(environ: Mapping[str, str], name: str, most: float, expected: str) -> float | None:
    text = environ.get(name, "").strip()
    if not text:
        return None
    try:
        if 0 < float(text) <= most:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"{name}={text!r} cannot be used. Set it to {expected}, or unset it.")
