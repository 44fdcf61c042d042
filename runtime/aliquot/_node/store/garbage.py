"""Has the node's processes collect their cyclic garbage, which may be all that holds the store's room."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Protocol

from aliquot._wire import messages

DEADLINE = 1.0  # Seconds. A process may be suspended, or deep in C code.
_REST_FACTOR = 20  # Collections that free nothing take at most one part in this many of the time.
_ROUTINE_EVERY = 30.0


class Client(Protocol):
    def send(self, message: messages.Message, descriptor: int = -1) -> None: ...


class GarbageCollections:
    def __init__(self, clients: Mapping[Any, Client]) -> None:
        self._clients = clients
        self._loop = asyncio.get_running_loop()
        self._asked: dict[Hashable, tuple[asyncio.Future[None], float]] = {}  # Until they answer; with when.
        self._took = self._due_at = self._routine_at = 0.0

    def is_due(self) -> bool:
        return self._loop.time() >= self._due_at

    async def collect(self, clients: Iterable[Hashable] | None = None) -> None:
        """Return once these clients, or all, have sent what a collection releases."""
        began = self._loop.time()
        clients = list(self._clients) if clients is None else clients
        asked = [self._ask(client) for client in clients if client in self._clients]
        if awaited := [answer for answer, since in asked if began < since + DEADLINE]:
            await asyncio.wait(awaited, timeout=DEADLINE)
        self._took = self._loop.time() - began

    def back_off(self) -> None:
        """The last collection did not help, so the arrays are probably in use."""
        self._due_at = self._loop.time() + _REST_FACTOR * self._took

    def collect_now_and_then(self) -> None:
        """While the disk is filling: garbage may hold references too. Nobody waits for this."""
        if self._loop.time() >= self._routine_at:
            self._routine_at = self._loop.time() + _ROUTINE_EVERY
            for client in list(self._clients):
                self._ask(client)

    def on_collected(self, client: Hashable) -> None:
        if asked := self._asked.pop(client, None):
            asked[0].set_result(None)

    def _ask(self, client: Hashable) -> tuple[asyncio.Future[None], float]:
        if client not in self._asked:
            self._asked[client] = self._loop.create_future(), self._loop.time()
            self._clients[client].send(messages.CollectGarbage())
        return self._asked[client]
