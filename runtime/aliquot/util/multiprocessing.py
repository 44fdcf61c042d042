"""`multiprocessing.Pool` on actors.

The standard library's thread pool does the chunking, ordering and callbacks. Each of its threads only
hands its tasks to one actor.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import JoinableQueue, TimeoutError
from multiprocessing.dummy import DummyProcess
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

import aliquot
from aliquot.exceptions import RayActorError, RayError, RayTaskError
from aliquot.util._lazy_map import Feeder, LazyMap

__all__ = ["AsyncResult", "JoinableQueue", "Pool", "TimeoutError"]

_CHUNKS_AHEAD = 4  # For each process: how far `imap` reads beyond the results that were taken.


class Pool(ThreadPool):
    """A process pool whose functions may be lambdas, and whose processes may be on any node.

    Args:
        processes: How many. The default is one for each CPU of the cluster.
        initializer: Called with `initargs` in each process. If it raises, so does `Pool`.
        maxtasksperchild: How many chunks a process runs before it is replaced.
        context: Has no effect: the runtime starts the processes.
        ray_address: The cluster to join, if this process has not joined one.
        ray_remote_args: Options of each process's actor, such as `{"num_gpus": 0.5}`.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] | None = None,
        maxtasksperchild: int | None = None,
        context: object = None,
        ray_address: str | None = None,
        ray_remote_args: Mapping[str, Any] | None = None,
    ) -> None:
        self._state = "INIT"  # The base class's `__del__` reads it, even if this method raises.
        for name, count in [("processes", processes), ("maxtasksperchild", maxtasksperchild)]:
            if count is not None and (not isinstance(count, int) or count < 1):
                raise ValueError(f"{name} must be None or a whole number from 1 up, not {count!r}.")
        if ray_address is not None and not aliquot.is_initialized():
            aliquot.init(ray_address)
        processes = processes or max(1, int(aliquot.cluster_resources().get("CPU", 1)))
        self._actors = _PoolActors(
            initializer, tuple(initargs or ()), maxtasksperchild, ray_remote_args or {}
        )
        self._actors.start(processes)
        self.Process = self._actors.thread  # type: ignore[assignment, method-assign]
        self._window = _CHUNKS_AHEAD * processes
        self._maps: weakref.WeakSet[LazyMap] = weakref.WeakSet()
        self._closer: threading.Thread | None = None
        super().__init__(processes)

    def apply(  # type: ignore[override]
        self,
        func: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwds: Mapping[str, Any] | None = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Call `func` in one process and return its result. `kwargs` is Ray's name for `kwds`."""
        return self.apply_async(func, args, kwds, kwargs=kwargs).get()

    def apply_async(  # type: ignore[override]
        self,
        func: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwds: Mapping[str, Any] | None = None,
        callback: Callable[[Any], object] | None = None,
        error_callback: Callable[[BaseException], object] | None = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncResult[Any]:
        """As `apply`, without waiting."""
        keywords = {**(kwds or {}), **(kwargs or {})}
        return super().apply_async(func, () if args is None else args, keywords, callback, error_callback)

    def imap(  # type: ignore[override]
        self, func: Callable[[Any], Any], iterable: Iterable[Any], chunksize: int | None = 1
    ) -> LazyMap:
        """Return an iterator over `func` of each item, in order, whose `next` takes a timeout.

        It reads `iterable` only a few chunks ahead of the results that were taken, until `close`.
        """
        return self._map_lazily(func, iterable, chunksize, ordered=True)

    def imap_unordered(  # type: ignore[override]
        self, func: Callable[[Any], Any], iterable: Iterable[Any], chunksize: int | None = 1
    ) -> LazyMap:
        """As `imap`, but each chunk's results come when they are ready."""
        return self._map_lazily(func, iterable, chunksize, ordered=False)

    def close(self) -> None:
        """Take no more work, and end the processes once all that was given is done."""
        if self._closer is None:
            maps = list(self._maps)
            self._closer = threading.Thread(target=self._close_after, args=(maps,), daemon=True)
            self._closer.start()

    def terminate(self) -> None:
        """Kill the processes. Each result that was not finished fails with a `RayError`."""
        self._actors.kill()
        for each in list(self._maps):
            each.fail(_terminated())
        super().close()  # The base class's `terminate` would leave the unfinished results waiting for ever.

    def join(self) -> None:
        """Wait for the processes to end, after `close` or `terminate`."""
        if self._closer is not None and not self._actors.killed:
            self._closer.join()
        super().join()

    def _map_lazily(
        self, func: Callable[[Any], Any], iterable: Iterable[Any], chunksize: int | None, ordered: bool
    ) -> LazyMap:
        self._check_running()
        if chunksize is not None and chunksize < 1:
            raise ValueError(f"chunksize must be 1 or more, not {chunksize!r}.")
        results = LazyMap(self.apply_async, func, iter(iterable), chunksize or 1, self._window, ordered)
        self._maps.add(results)
        return results

    def _close_after(self, maps: list[LazyMap]) -> None:
        for each in maps:
            each.read_all_input()
        for each in maps:
            each.feeder.join()
        super().close()

    def _check_running(self) -> None:
        """The base class calls this before it takes any work."""
        if self._closer is not None and not isinstance(threading.current_thread(), Feeder):
            raise ValueError("Pool not running")
        super()._check_running()  # type: ignore[misc]


class _PoolActors:
    """The pool's actors. Its threads hold this, not the pool, so that an unused pool is collected."""

    def __init__(
        self,
        initializer: Callable[..., object] | None,
        initargs: tuple[Any, ...],
        max_tasks: int | None,
        options: Mapping[str, Any],
    ) -> None:
        self._actor_class = aliquot.remote(_PoolProcess).options(**{"num_cpus": 0, **options})
        self._setup = (initializer, initargs)
        self._max_tasks = max_tasks
        self._lock = threading.Lock()
        self._by_slot: dict[int, Any] = {}  # Each thread has one slot.
        self._free_slots: list[int] = []
        self.killed = False

    def start(self, count: int) -> None:
        self._free_slots = list(range(count))
        try:
            aliquot.get([self._start_actor(slot) for slot in self._free_slots])
        except BaseException:
            self.kill()
            raise

    def thread(self, context: object, target: object, args: tuple[Any, ...]) -> DummyProcess:
        tasks, results = args[:2]
        return DummyProcess(target=self._serve, args=(self._free_slots.pop(), tasks, results))

    def kill(self) -> None:
        self.killed = True
        for slot in list(self._by_slot):
            self._kill_actor(slot)

    def _serve(self, slot: int, tasks: Any, results: Any) -> None:
        for done, (job, position, *call) in enumerate(iter(tasks.get, None), start=1):
            try:
                outcome = (True, self._run(slot, call))
            except BaseException as error:
                outcome = (False, error)
            results.put((job, position, outcome))
            del call, outcome
            if self._max_tasks and done % self._max_tasks == 0:
                self._kill_actor(slot)
        self._free_slots.append(slot)
        self._kill_actor(slot)

    def _run(self, slot: int, call: list[Any]) -> Any:
        try:
            if slot not in self._by_slot:
                aliquot.get(self._start_actor(slot))
            return aliquot.get(self._by_slot[slot].run.remote(*call))
        except RayActorError as error:
            if self.killed:
                raise _terminated() from None
            if not isinstance(error, RayTaskError):  # The function may only have met another actor's death.
                self._kill_actor(slot)
            raise

    def _start_actor(self, slot: int) -> aliquot.ObjectRef[Any]:
        with self._lock:
            if self.killed:
                raise _terminated()
            actor = self._by_slot[slot] = self._actor_class.remote()
        return actor.initialize.remote(*self._setup)

    def _kill_actor(self, slot: int) -> None:
        with self._lock:
            actor = self._by_slot.pop(slot, None)
        if actor is not None and aliquot.is_initialized():
            with contextlib.suppress(aliquot.exceptions.RayError):  # The runtime may be shutting down.
                aliquot.kill(actor)


def _terminated() -> RayError:
    return RayError(
        "The pool was terminated before this call finished. To wait for it, use close() and join()."
    )


class _PoolProcess:
    def initialize(self, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]) -> None:
        if initializer is not None:
            initializer(*initargs)

    def run(self, func: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
        return func(*args, **kwargs)
