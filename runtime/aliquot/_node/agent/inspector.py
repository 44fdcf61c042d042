"""Answers inquiries about this node. It does nothing until asked, and never disturbs a worker."""

from __future__ import annotations

import asyncio
import heapq
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aliquot._core import Board
from aliquot._node.machine.devices import DeviceMonitor
from aliquot._wire import messages, queries
from aliquot._wire.calls import CallRecord

if TYPE_CHECKING:
    from aliquot._node.agent.agent import Agent


def final_history(board: Board) -> tuple[tuple[Any, ...], ...]:
    """A dead worker's recorded calls. Those that it left unfinished have failed just now."""
    now = time.time()
    return tuple(call if call[4] else (*call[:4], now, True) for call in board.history() if call[2])


class Inspector:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._monitor = DeviceMonitor(agent.inventory)
        self._sampling: asyncio.Future[list[dict[str, Any] | None]] | None = None

    def on_inquiry(self, inquiry: messages.Inquiry) -> None:
        self._agent.spawn(self._answer(inquiry))

    async def _answer(self, inquiry: messages.Inquiry) -> None:
        value: object = None
        match inquiry.question:
            case queries.RunningCalls(workers):
                value = await self._running(workers)
            case queries.RecentCalls(most):
                value = await self._recent(most)
            case queries.NodeLoad():
                value = await self._load()
        self._agent.report(messages.Finding(inquiry.asker, inquiry.reply, value))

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
        for id in list(self._agent.workers.running):
            newest += [(id, call) for call in await self._history(id) if call[2]]
            if len(newest) > 2 * most:
                newest = heapq.nlargest(most, newest, key=_recency)
        return heapq.nlargest(most, newest, key=_recency)

    async def _load(self) -> dict[str, Any]:
        gpus = await self._sample()
        owners = self._owners({pid for gpu in gpus if gpu for pid in gpu["processes"]})
        return {"store": self._agent.store.stats(), "gpus": gpus, "owners": owners}

    async def _history(self, worker: int) -> Sequence[Any]:
        await asyncio.sleep(0)  # A full board takes a millisecond to read, and there may be thousands.
        found = self._agent.workers.running.get(worker)
        return found.board.history() if found else ()

    async def _sample(self) -> list[dict[str, Any] | None]:
        """NVML can stall, so it gets a thread; one at a time, however many are watching."""
        if not any(device.uuid for device in self._agent.inventory.devices):
            return self._monitor.sample()
        if self._sampling is None or self._sampling.done():
            self._sampling = asyncio.ensure_future(asyncio.to_thread(self._monitor.sample))
        return await self._sampling

    def _owners(self, pids: set[int]) -> dict[int, int]:
        """The worker to whose process tree each pid belongs, if any."""
        workers = self._agent.workers
        owners = {pid: id for id in workers.running if (pid := workers.supervisor.pid(id)) and pid in pids}
        for id in workers.running:
            if len(owners) < len(pids):
                owners |= dict.fromkeys(pids.intersection(workers.supervisor.tree_pids(id)), id)
        return owners


def _recency(entry: tuple[int, Any]) -> float:
    return entry[1][4] or float("inf")
