"""A first-in, first-out queue that any task or actor can use."""

from __future__ import annotations

import asyncio
import queue
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import aliquot
from aliquot.exceptions import RayTaskError

__all__ = ["Empty", "Full", "Queue"]

_T = TypeVar("_T")
_ANY_NUMBER_OF_WAITERS = 1_000_000  # Blocked readers must never keep out the writer that they wait for.


class Empty(queue.Empty):
    """The queue had no item in time."""


class Full(queue.Full):
    """The queue had no room in time."""


class Queue(Generic[_T]):
    """Like `queue.Queue`, but it can be passed to other processes. It lives in an actor.

    Args:
        maxsize: The most items that it holds, or 0 for no limit.
        actor_options: Options for that actor, such as where it runs.
    """

    def __init__(self, maxsize: int = 0, actor_options: Mapping[str, Any] | None = None) -> None:
        self.maxsize = maxsize
        options = {"num_cpus": 0, "max_concurrency": _ANY_NUMBER_OF_WAITERS, **(actor_options or {})}
        self.actor: Any = aliquot.remote(_QueueActor).options(**options).remote(max(maxsize, 0))

    def __len__(self) -> int:
        return self.qsize()

    def qsize(self) -> int:
        """How many items it holds."""
        return aliquot.get(self._live().qsize.remote())

    size = qsize

    def empty(self) -> bool:
        """Whether it holds no item."""
        return self.qsize() == 0

    def full(self) -> bool:
        """Whether it holds `maxsize` items."""
        return 0 < self.maxsize <= self.qsize()

    def put(self, item: _T, block: bool = True, timeout: float | None = None) -> None:
        """Add an item. Raises `Full` after `timeout` seconds, or at once without `block`."""
        _result(self._live().put.remote(item, _patience(block, timeout)))

    async def put_async(self, item: _T, block: bool = True, timeout: float | None = None) -> None:
        """As `put`, without blocking the event loop."""
        await _awaited(self._live().put.remote(item, _patience(block, timeout)))

    def put_nowait(self, item: _T) -> None:
        """Add an item, or raise `Full`."""
        self.put(item, block=False)

    def put_nowait_batch(self, items: Iterable[_T]) -> None:
        """Add all the items, or raise `Full` and add none."""
        _result(self._live().put_nowait_batch.remote(list(items)))

    def get(self, block: bool = True, timeout: float | None = None) -> _T:
        """Take the oldest item. Raises `Empty` after `timeout` seconds, or at once without `block`."""
        return _result(self._live().get.remote(_patience(block, timeout)))

    async def get_async(self, block: bool = True, timeout: float | None = None) -> _T:
        """As `get`, without blocking the event loop."""
        return await _awaited(self._live().get.remote(_patience(block, timeout)))

    def get_nowait(self) -> _T:
        """Take the oldest item, or raise `Empty`."""
        return self.get(block=False)

    def get_nowait_batch(self, num_items: int) -> list[_T]:
        """Take that many items, or raise `Empty` and take none."""
        if not isinstance(num_items, int) or num_items < 0:
            raise ValueError(f"num_items must be a whole number from 0 up, not {num_items!r}.")
        return _result(self._live().get_nowait_batch.remote(num_items))

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """End the queue. Without `force`, calls already made get up to `grace_period_s` to arrive."""
        if self.actor is not None:
            if not force:
                aliquot.wait([self.actor.qsize.remote()], timeout=grace_period_s)
            aliquot.kill(self.actor)
            self.actor = None

    def _live(self) -> Any:
        if self.actor is None:
            raise RuntimeError("This queue was shut down. Make a new one.")
        return self.actor


def _patience(block: bool, timeout: float | None) -> float | None:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None or a number of seconds from 0 up, not {timeout!r}.")
    return timeout if block else 0


def _result(ref: aliquot.ObjectRef[Any]) -> Any:
    try:
        return aliquot.get(ref)
    except KeyboardInterrupt:
        aliquot.cancel(ref)  # Or the abandoned call would take the next item.
        raise
    except RayTaskError as error:
        raise _plain(error) from None


async def _awaited(ref: aliquot.ObjectRef[Any]) -> Any:
    try:
        return await ref
    except asyncio.CancelledError:
        aliquot.cancel(ref)
        raise
    except RayTaskError as error:
        raise _plain(error) from None


def _plain(error: RayTaskError) -> BaseException:
    return error.cause if isinstance(error.cause, Empty | Full) else error


class _QueueActor:
    """Its methods are named as Ray's are, since programs call `queue.actor` for a reference to wait on."""

    def __init__(self, maxsize: int) -> None:
        self._maxsize = maxsize or float("inf")
        self._items: deque[Any] = deque()
        self._added = asyncio.Event()
        self._taken = asyncio.Event()

    async def qsize(self) -> int:
        return len(self._items)

    async def empty(self) -> bool:
        return not self._items

    async def full(self) -> bool:
        return len(self._items) >= self._maxsize

    async def put(self, item: Any, timeout: float | None = None) -> None:
        await self._add([item], timeout)

    async def put_nowait(self, item: Any) -> None:
        await self._add([item], 0)

    async def put_nowait_batch(self, items: list[Any]) -> None:
        await self._add(items, 0)

    async def get(self, timeout: float | None = None) -> Any:
        return (await self._take(1, timeout))[0]

    async def get_nowait(self) -> Any:
        return await self.get(0)

    async def get_nowait_batch(self, num_items: int) -> list[Any]:
        return await self._take(num_items, 0)

    async def _add(self, items: list[Any], timeout: float | None) -> None:
        if not await _until(lambda: len(self._items) + len(items) <= self._maxsize, self._taken, timeout):
            raise Full("The queue has no room.")
        self._items.extend(items)
        self._added.set()

    async def _take(self, count: int, timeout: float | None) -> list[Any]:
        if not await _until(lambda: len(self._items) >= count, self._added, timeout):
            raise Empty("The queue has too few items.")
        self._taken.set()
        return [self._items.popleft() for _ in range(count)]


async def _until(holds: Callable[[], bool], changed: asyncio.Event, timeout: float | None) -> bool:
    """Only the waiting is timed, never the taking, so a timeout cannot lose an item."""
    now = asyncio.get_running_loop().time
    deadline = None if timeout is None else now() + timeout
    while not holds():
        changed.clear()
        try:
            await asyncio.wait_for(changed.wait(), None if deadline is None else deadline - now())
        except asyncio.TimeoutError:
            return holds()
    return True
