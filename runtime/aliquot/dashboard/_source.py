"""One connection to the runtime, shared by every open page and every scrape."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from aliquot._observe.observer import Observer, observing
from aliquot._observe.status import read_status
from aliquot._wire import queries
from aliquot.exceptions import RaySystemError
from aliquot.util.prometheus import Collector

FRESH_SECONDS = 0.5
PATIENCE_SECONDS = 10.0
MOST_ROWS = 500


class Source(Collector):
    """It asks only when asked. Once a runtime has ended, it looks for the next."""

    def __init__(self, address: str | None) -> None:
        super().__init__(address)
        self._lock = threading.Lock()
        self._connection = ExitStack()
        self._observer: Observer | None = None
        self._latest: dict[str, Any] = {}
        self._stale_at = 0.0

    def read(self) -> dict[str, Any]:
        with self._lock:
            if time.monotonic() >= self._stale_at:
                try:
                    self._latest = self._read_afresh()
                except (RaySystemError, TimeoutError) as error:
                    self._disconnect()
                    ended = isinstance(error, RaySystemError)
                    raise ConnectionError("The runtime has ended." if ended else str(error)) from error
                self._stale_at = time.monotonic() + FRESH_SECONDS
            return self._latest

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    @contextmanager
    def _observing(self) -> Iterator[Observer]:
        with self._lock:
            observer = self._connect()
        yield observer

    def _read_status(self) -> Mapping[str, Any]:
        return self.read()

    def _connect(self) -> Observer:
        if self._observer is None:
            self._observer = self._connection.enter_context(observing(self._address, PATIENCE_SECONDS))
        return self._observer

    def _read_afresh(self) -> dict[str, Any]:
        observer = self._connect()
        return read_status(observer) | {
            "actors": observer.ask(queries.ActorRows(dead_too=False))[:MOST_ROWS],
            "groups": observer.ask(queries.GroupRows(dead_too=False))[:MOST_ROWS],
        }

    def _disconnect(self) -> None:
        self._observer = None
        self._connection.close()
