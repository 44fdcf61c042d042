"""`multiprocessing.Pool` on actors.

The standard library's thread pool does the chunking, ordering and callbacks. Each of its threads only
hands its tasks to one actor.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import TimeoutError
from multiprocessing.dummy import DummyProcess
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

import aliquot
from aliquot.exceptions import RayActorError, RayTaskError

__all__ = ["AsyncResult", "Pool", "TimeoutError"]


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
        self._crew = _Crew(initializer, tuple(initargs or ()), maxtasksperchild, ray_remote_args or {})
        self._crew.start(processes)
        self.Process = self._crew.thread  # type: ignore[assignment, method-assign]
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

    def terminate(self) -> None:
        """Stop at once, killing the processes."""
        super().terminate()
        self._crew.kill()


class _Crew:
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
        self._actors: dict[int, Any] = {}  # By seat; each thread has one.
        self._seats: list[int] = []
        self._killed = False

    def start(self, count: int) -> None:
        self._seats = list(range(count))
        try:
            aliquot.get([self._hire(seat) for seat in self._seats])
        except BaseException:
            self.kill()
            raise

    def thread(self, context: object, target: object, args: tuple[Any, ...]) -> DummyProcess:
        tasks, results = args[:2]
        return DummyProcess(target=self._serve, args=(self._seats.pop(), tasks, results))

    def kill(self) -> None:
        self._killed = True
        for seat in list(self._actors):
            self._dismiss(seat)

    def _serve(self, seat: int, tasks: Any, results: Any) -> None:
        for done, (job, position, *call) in enumerate(iter(tasks.get, None), start=1):
            try:
                outcome = (True, self._run(seat, call))
            except BaseException as error:
                outcome = (False, error)
            results.put((job, position, outcome))
            del call, outcome
            if self._max_tasks and done % self._max_tasks == 0:
                self._dismiss(seat)
        self._seats.append(seat)
        self._dismiss(seat)

    def _run(self, seat: int, call: list[Any]) -> Any:
        try:
            if seat not in self._actors:
                aliquot.get(self._hire(seat))
            return aliquot.get(self._actors[seat].run.remote(*call))
        except RayActorError as error:
            if not isinstance(error, RayTaskError):  # The function may only have met another actor's death.
                self._dismiss(seat)
            raise

    def _hire(self, seat: int) -> aliquot.ObjectRef[Any]:
        with self._lock:
            if self._killed:
                raise ValueError("The pool was terminated.")
            actor = self._actors[seat] = self._actor_class.remote()
        return actor.initialize.remote(*self._setup)

    def _dismiss(self, seat: int) -> None:
        with self._lock:
            actor = self._actors.pop(seat, None)
        if actor is not None and aliquot.is_initialized():
            with contextlib.suppress(aliquot.exceptions.RayError):  # The runtime may be shutting down.
                aliquot.kill(actor)


class _PoolProcess:
    def initialize(self, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]) -> None:
        if initializer is not None:
            initializer(*initargs)

    def run(self, func: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
        return func(*args, **kwargs)
