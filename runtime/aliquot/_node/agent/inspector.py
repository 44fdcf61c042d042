"""Answers inquiries about this node, and reports its GPUs' load. It never disturbs a worker."""

from __future__ import annotations

import asyncio
import heapq
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from aliquot._node.agent.gpus import Gpus
from aliquot._node.agent.workers import LocalWorker
from aliquot._wire import messages, queries
from aliquot._wire.calls import CallRecord

LOAD_SECONDS = 10.0  # Between two points of a GPU's history.


class Inspector:
    def __init__(
        self,
        gpus: Gpus,
        workers: Mapping[int, LocalWorker],
        pid_of: Callable[[int], int | None],
        store_stats: Callable[[], object],
        report: Callable[[messages.Message], None],
    ) -> None:
        self._gpus, self._workers, self._pid_of = gpus, workers, pid_of
        self._store_stats, self._report = store_stats, report

    async def report_loads(self) -> None:
        """For the history that the controller keeps. It runs for as long as the agent."""
        while self._gpus.inventory.devices:
            await asyncio.sleep(LOAD_SECONDS)
            load = await self._load()
            self._report(messages.GpuLoad(tuple(gpu and _brief(gpu, load["owners"]) for gpu in load["gpus"])))

    async def answer(self, inquiry: messages.Inquiry) -> None:
        value: object = None
        match inquiry.question:
            case queries.RunningCalls(workers):
                value = await self._running(workers)
            case queries.RecentCalls(most):
                value = await self._recent(most)
            case queries.NodeLoad():
                value = await self._load()
            case queries.Stacks(worker) if pid := self._pid_of(worker):
                from aliquot._node.agent.stacks import read_from_outside  # Most agents are never asked.

                value = await asyncio.to_thread(read_from_outside, pid)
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


def _brief(gpu: Mapping[str, Any], owners: Mapping[int, int]) -> messages.DeviceLoad:
    by_worker: Counter[int] = Counter()
    for pid, used in gpu["processes"].items():
        by_worker[owners.get(pid, 0)] += used
    return gpu["memory_used"], gpu["memory_total"], gpu["utilization"], dict(by_worker)


def _recency(entry: tuple[int, Any]) -> float:
    return entry[1][4] or float("inf")
