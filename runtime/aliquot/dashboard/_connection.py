"""One connection to the runtime, shared by every page and every scrape, and what is known of its health."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from aliquot._client import session
from aliquot._client.client import Client
from aliquot._observe.observer import Observer
from aliquot._wire import queries
from aliquot.exceptions import RaySystemError

PATIENCE_SECONDS = 4.0  # Under half of Prometheus's default time limit for a scrape.
RECONNECT_SECONDS = 1.0


class Connection:
    """It asks only when asked. Once a runtime has ended, it looks for the next."""

    def __init__(self, address: str | None) -> None:
        self._address = address
        self._exits = ExitStack()
        self._client: Client | None = None
        self._probing = threading.Lock()
        self._reconnect_at = 0.0
        self._condition = "unknown"  # Then "live", "silent" or "ended".
        self._trouble = "The runtime has yet to answer."
        self._seen_at: float | None = None
        self._missed_at: float | None = None
        self.runtime: dict[str, Any] | None = None  # Which one answered last.

    @contextmanager
    def observing(self, hurried: bool = False) -> Iterator[Observer]:
        """Raises ConnectionError if the runtime is silent or has ended, be it before the block or in it."""
        client = self._client
        if client is None or self._condition != "live":
            client = self._probe()
        with self._noting_trouble(client):
            yield Observer(client, PATIENCE_SECONDS, hurried)

    def pulse(self) -> dict[str, Any]:
        """Whether the runtime answers now. If not, it stopped between `seen_at` and `missed_at`."""
        try:
            with self.observing() as observer:
                now = self._identify(observer)
        except ConnectionError:
            now = None
        return {
            "condition": self._condition if now is None else "live",
            "runtime": self.runtime,
            "now": now,
            "seen_at": self._seen_at,
            "missed_at": self._missed_at,
        }

    def close(self) -> None:
        self._client = None
        self._exits.pop_all().close()

    def _probe(self) -> Client:
        """One request at a time waits for a runtime in trouble, so that the others keep no thread busy."""
        if not self._probing.acquire(timeout=PATIENCE_SECONDS if self._condition == "unknown" else 0):
            raise ConnectionError(self._trouble)
        try:
            if self._condition == "ended":
                if time.monotonic() < self._reconnect_at:
                    raise ConnectionError(self._trouble)
                self._reconnect_at = time.monotonic() + RECONNECT_SECONDS
                self.close()
            if (client := self._client) is None:
                with self._noting_trouble(None):
                    client = self._exits.enter_context(session.observe(self._address, PATIENCE_SECONDS))
                self._client = client
            with self._noting_trouble(client):
                self._identify(Observer(client, PATIENCE_SECONDS))
            self._condition, self._missed_at = "live", None
            return client
        finally:
            self._probing.release()

    def _identify(self, observer: Observer) -> float:
        vitals = dict(observer.ask(queries.Vitals()))
        now = vitals.pop("now")
        self.runtime, self._seen_at = vitals, time.time()
        return now

    @contextmanager
    def _noting_trouble(self, client: Client | None) -> Iterator[None]:
        try:
            yield
        except (TimeoutError, ConnectionError, RaySystemError) as error:
            if isinstance(error, RaySystemError) and client is not None and client.failure is None:
                raise  # The controller lives, and failed at one question.
            is_silent = isinstance(error, TimeoutError)
            trouble = str(error) if is_silent else "The runtime has ended."
            if client is self._client and not (is_silent and self._condition == "ended"):
                self._condition, self._trouble = "silent" if is_silent else "ended", trouble
                self._missed_at = self._missed_at if is_silent or self._missed_at else time.time()
            raise ConnectionError(trouble) from error
