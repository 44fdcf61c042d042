"""Has the node's processes collect their cyclic garbage, which may be all that holds the store's room."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Protocol

from aliquot._wire import messages

DEADLINE = 1.0  # Seconds. A process may be suspended, or deep in C code.
_WRITERS_DEADLINE = 10.0  # The one that wants the room stands still for its own collection anyway.
_REST_FACTOR = 20  # Collections that free nothing take at most one part in this many of the time.
_ROUTINE_EVERY = 30.0


class Client(Protocol):
    def send(self, message: messages.Message, descriptor: int = -1) -> None: ...


class GarbageCollections:
    def __init__(self, clients: Mapping[Any, Client]) -> None:
        self._clients = clients
        self.joining: set[Hashable] = set()  # Drivers that take their first message for their Welcome.
        self._loop = asyncio.get_running_loop()
        self._asked: dict[Hashable, tuple[asyncio.Future[None], float]] = {}  # Until they answer; with when.
        self._took = self._due_at = self._routine_at = 0.0

    def is_due(self) -> bool:
        return self._loop.time() >= self._due_at

    async def collect(self, writer: Hashable, clients: Iterable[Hashable] | None = None) -> None:
        """Return once these clients, or all, have sent what a collection releases."""
        began, clients = self._loop.time(), list(self._clients if clients is None else clients)
        await self._await_answers(clients, DEADLINE)  # Those under way may have missed the newest garbage.
        asked = [client for client in clients if client in self._clients and client not in self._asked]
        for client in asked:
            self._ask(client)
        await self._await_answers(asked, DEADLINE)
        if writer in asked:
            await self._await_answers([writer], _WRITERS_DEADLINE)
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

    def _ask(self, client: Hashable) -> None:
        if client not in self._asked and client not in self.joining:
            self._asked[client] = self._loop.create_future(), self._loop.time()
            self._clients[client].send(messages.CollectGarbage())

    async def _await_answers(self, clients: list[Hashable], seconds: float) -> None:
        """Give each `seconds` from when it was asked."""
        for answer, since in filter(None, map(self._asked.get, clients)):
            if (left := since + seconds - self._loop.time()) > 0:
                await asyncio.wait([answer], timeout=left)
