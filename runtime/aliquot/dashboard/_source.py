"""Reads views for the page, and no more often than the runtime can spare, however many pages are open."""

from __future__ import annotations

import json
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from aliquot._jobs.manager import JobManager
from aliquot._observe.observer import Observer
from aliquot._observe.status import read_status
from aliquot._wire import queries
from aliquot.dashboard._connection import Connection
from aliquot.dashboard._views import all_views
from aliquot.util.prometheus import Collector

# A view is read again after this many times the CPU time that it took here. The runtime spends about as much.
REST_FACTOR = 500
LONGEST_REST_SECONDS = 30.0
MOST_READINGS = 128
MOST_STATE_ROWS = 500


class Reading(NamedTuple):
    json: str
    runtime: object
    read_at: float  # The time of day.
    stale_at: float


class Source(Collector):
    """Its methods raise ConnectionError if the runtime does not answer."""

    def __init__(self, address: str | None, manager: JobManager | None = None) -> None:
        super().__init__(address)
        self._connection, self._views = Connection(address), all_views(manager)
        self._is_part_of_runtime = manager is not None
        self._readings: OrderedDict[object, Reading] = OrderedDict()
        self._lock = threading.Lock()
        self.view_names = list(self._views)

    def pulse(self) -> dict[str, Any]:
        return self._connection.pulse() | {"ends_with_runtime": self._is_part_of_runtime}

    def view(self, name: str, given: Mapping[str, str]) -> Reading:
        """If the runtime does not answer, this is the last reading of it. The pulse says that it is old."""
        key = name, *sorted(given.items())
        last = self._readings.get(key)
        if last is not None and last.runtime != self._connection.runtime:
            last = None
        if last is not None and time.monotonic() < last.stale_at:
            return last
        try:
            reading = self._read(name, given)
        except ConnectionError:
            if last is None:
                raise
            return last
        with self._lock:
            self._readings[key] = reading
            self._readings.move_to_end(key)
            if len(self._readings) > MOST_READINGS:
                self._readings.popitem(last=False)
        return reading

    def state(self) -> dict[str, Any]:
        with self._observing() as observer:
            return read_status(observer) | {
                "actors": observer.ask(queries.ActorRows(dead_too=False))[:MOST_STATE_ROWS],
                "groups": observer.ask(queries.GroupRows(dead_too=False))[:MOST_STATE_ROWS],
            }

    def close(self) -> None:
        self._connection.close()

    def _observing(self) -> AbstractContextManager[Observer]:
        return self._connection.observing()

    def _read(self, name: str, given: Mapping[str, str]) -> Reading:
        view = self._views[name]
        with self._connection.observing(view.hurried) as observer:
            runtime, began = self._connection.runtime, time.thread_time()
            text = _as_json(view.read(observer, given))
        rest = min((time.thread_time() - began) * REST_FACTOR, LONGEST_REST_SECONDS)
        return Reading(text, runtime, time.time(), time.monotonic() + max(rest, view.fresh_seconds))


def _as_json(value: object) -> str:
    """A metric can be NaN or infinite, which JSON has no number for."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=str))
