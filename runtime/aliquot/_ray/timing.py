"""Ray's timer and profiling span, which frameworks borrow."""

import time
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager

from aliquot.util import span


def profile(event_type: str, extra_data: Mapping[str, object] | None = None) -> AbstractContextManager[None]:
    return span(event_type, extra_data)


class Timer:
    """Times `with` blocks, and averages over the last `window_size`."""

    def __init__(self, window_size: int = 10) -> None:
        self.count = 0
        self._samples: deque[float] = deque(maxlen=window_size)
        self._units_processed: deque[float] = deque(maxlen=window_size)
        self._total_time = self._start_time = 0.0

    def __enter__(self) -> None:
        self._start_time = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.push(time.perf_counter() - self._start_time)

    def push(self, time_delta: float) -> None:
        self.count += 1
        self._total_time += time_delta
        self._samples.append(time_delta)

    def push_units_processed(self, n: float) -> None:
        self._units_processed.append(n)

    def has_units_processed(self) -> bool:
        return bool(self._units_processed)

    @property
    def mean(self) -> float:
        return _ratio(sum(self._samples), len(self._samples))

    @property
    def mean_units_processed(self) -> float:
        return _ratio(sum(self._units_processed), len(self._units_processed))

    @property
    def mean_throughput(self) -> float:
        return _ratio(sum(self._units_processed), sum(self._samples))


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0
