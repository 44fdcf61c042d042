"""Answers inquiries about this node. It does nothing until asked, and never disturbs a worker."""

from __future__ import annotations

import asyncio
import heapq
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from aliquot._node.agent.gpus import Gpus
from aliquot._node.agent.workers import LocalWorker
from aliquot._wire import messages, queries
from aliquot._wire.calls import CallRecord


class Inspector:
    def __init__(
        self,
        gpus: Gpus,
        workers: Mapping[int, LocalWorker],
        store_stats: Callable[[], object],
        report: Callable[[messages.Finding], None],
    ) -> None:
        self._gpus, self._workers = gpus, workers
        self._store_stats, self._report = store_stats, report

    async def answer(self, inquiry: messages.Inquiry) -> None:
        value: object = None
        match inquiry.question:
            case queries.RunningCalls(workers):
                value = await self._running(workers)
            case queries.RecentCalls(most):
                value = await self._recent(most)
            case queries.NodeLoad():
                value = await self._load()
        self._report(messages.Finding(inquiry.asker, inquiry.reply, value))

    async def _running(self, workers: Sequence[int]) -> dict[int, list[tuple[int, str, float]]]:
        """For each worker, the id, name and age of the calls that it is in, oldest first."""
        found = {}
        for id in workers:
            unfinished = [CallRecord(*call) for call in await self._history(id) if call[4] is None]
            found[id] = [(call.id, call.name, time.time() - call.start) for call in unfinished]
        return found

    async def _recent(self, most: int) -> list[tuple[int, Any]]:
        """(worker, call) for the running calls and the newest finished ones."""
        newest: list[tuple[int, Any]] = []
        for id in list(self._workers):
            newest += [(id, call) for call in await self._history(id) if call[2]]
            if len(newest) > 2 * most:
                newest = heapq.nlargest(most, newest, key=_recency)
        return heapq.nlargest(most, newest, key=_recency)

    async def _load(self) -> dict[str, Any]:
        return {**await self._gpus.load(), "store": self._store_stats()}

    async def _history(self, worker: int) -> Sequence[Any]:
        await asyncio.sleep(0)  # A full board takes a millisecond to read, and there may be thousands.
        found = self._workers.get(worker)
        return found.board.history() if found else ()


def _recency(entry: tuple[int, Any]) -> float:
    return entry[1][4] or float("inf")
