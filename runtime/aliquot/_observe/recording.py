"""Sends the metrics and spans that a program records to the controller, a few times a second.

Recording only appends to a deque, so it is safe in any thread, signal handler or finalizer.
"""

from __future__ import annotations

import atexit
import os
import threading
from bisect import bisect_left
from collections import deque
from contextlib import suppress

from aliquot._client import current
from aliquot._wire import queries
from aliquot.exceptions import RayError

BATCH_SECONDS = 0.1
MOST_SPANS = 20_000

# A metric's name, kind, description, labels and boundaries: a `Sample` without its values.
Series = tuple[str, str, str, tuple[tuple[str, str], ...], tuple[float, ...]]
Span = tuple[str, float, float, dict[str, str]]  # Its name, start, end and details.


class _Batch:
    def __init__(self) -> None:
        self.values: deque[tuple[Series, float]] = deque()
        self.spans: deque[Span] = deque(maxlen=MOST_SPANS)
        self.is_scheduled = False
        self._totals: dict[Series, list[float]] = {}  # They wait here while the process has no runtime.
        self._sending = threading.RLock()
        self._has_exit_hook = False

    def schedule(self) -> None:
        self.is_scheduled = True
        if not self._has_exit_hook:  # Not at import: a worker drops the hooks of modules that were preloaded.
            self._has_exit_hook = True
            atexit.register(flush)
        timer = threading.Timer(BATCH_SECONDS, self.send)
        timer.name, timer.daemon = "aliquot-metrics", True
        try:
            timer.start()
        except RuntimeError:  # The interpreter is exiting.
            self.send()

    def send(self) -> None:
        with self._sending, suppress(RayError):  # A runtime that has ended keeps nothing.
            self.is_scheduled = False
            for _ in range(len(self.values)):
                _add(self._totals, *self.values.popleft())
            if (context := current.context) is None:
                return
            totals, self._totals = self._totals, {}
            if totals:
                context.client.ask(queries.RecordMetrics(tuple(_sample(*each) for each in totals.items())))
            if spans := tuple(self.spans.popleft() for _ in range(len(self.spans))):
                context.client.ask(queries.RecordSpans(spans))


_batch = _Batch()
os.register_at_fork(after_in_child=_batch.__init__)  # type: ignore[misc]


def add_value(series: Series, value: float) -> None:
    _batch.values.append((series, value))
    if not _batch.is_scheduled:
        _batch.schedule()


def add_span(span: Span) -> None:
    _batch.spans.append(span)
    if not _batch.is_scheduled:
        _batch.schedule()


def flush() -> None:
    """Return once the controller has all that this process has recorded."""
    _batch.send()


def _add(totals: dict[Series, list[float]], series: Series, value: float) -> None:
    """A histogram's values are the count in each bucket, the count above the last, and the sum."""
    _, kind, _, _, boundaries = series
    if kind == "histogram":
        counts = totals.get(series) or totals.setdefault(series, [0.0] * (len(boundaries) + 2))
        counts[bisect_left(boundaries, value)] += 1
        counts[-1] += value
    else:
        totals[series] = [value + totals[series][0] if kind == "counter" and series in totals else value]


def _sample(series: Series, values: list[float]) -> queries.Sample:
    name, kind, description, tags, boundaries = series
    labels = dict(tags)
    # Actors that record the same tags stay apart. Tasks share a series, as each may have a new process.
    if current.worker is not None and current.worker.actor is not None:
        labels.setdefault("WorkerId", f"{current.worker.client.identity.client:016x}")
    return queries.Sample(name, kind, description, tuple(sorted(labels.items())), boundaries, tuple(values))
