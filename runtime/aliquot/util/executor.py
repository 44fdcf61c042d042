"""A `concurrent.futures.Executor` whose calls are tasks."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

import aliquot
from aliquot.exceptions import RayError

__all__ = ["Executor"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Executor(concurrent.futures.Executor):
    """Runs each submitted call as a task, as in `Executor(num_gpus=0.5)`.

    A future can be cancelled until it is done: a call that has started is interrupted.

    Args:
        max_workers: The most calls to run at once. By default only the resources limit them.
        options: Options of each task, such as `num_gpus`, `num_cpus` and `max_retries`.
    """

    def __init__(self, max_workers: int | None = None, **options: Any) -> None:
        if max_workers is not None and (not isinstance(max_workers, int) or max_workers < 1):
            raise ValueError(f"max_workers must be None or a whole number from 1 up, not {max_workers!r}.")
        if "num_returns" in options:
            raise ValueError("A future has one result, so an Executor takes no num_returns. Return a tuple.")
        self._task = aliquot.remote(_call).options(**options)
        self._max_workers = max_workers or float("inf")
        self._lock = threading.Lock()
        self._waiting: deque[tuple[_Future, tuple[Any, ...]]] = deque()
        self._started: set[_Future] = set()
        self._finished: SimpleQueue[tuple[_Future, concurrent.futures.Future[Any]]] = SimpleQueue()
        self._collector: threading.Thread | None = None
        self._closed = False

    def submit(
        self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> concurrent.futures.Future[_T]:
        future = _Future()
        with self._lock:
            if self._closed:
                raise RuntimeError("This executor was shut down. Make a new one.")
            self._waiting.append((future, (fn, args, kwargs)))
            self._start_waiting()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed = True
            unfinished = [*(future for future, _ in self._waiting), *self._started]
            collector = self._collector
        if cancel_futures:
            for future in unfinished:
                future.cancel()
        if wait and collector is not None and collector is not threading.current_thread():
            for future in unfinished:
                future.wait_for_task(None)
            collector.join()

    def _start_waiting(self) -> None:
        while self._waiting and len(self._started) < self._max_workers:
            future, call = self._waiting.popleft()
            self._started.add(future)
            outcome = future.start(self._task, call)
            outcome.add_done_callback(lambda done, future=future: self._finished.put((future, done)))  # type: ignore[misc]
        if self._started and self._collector is None:
            self._collector = threading.Thread(target=self._collect, name="aliquot-executor", daemon=True)
            self._collector.start()

    def _collect(self) -> None:
        """Users' callbacks run here, where they may block without holding up the runtime's own thread."""
        while True:
            future, outcome = self._finished.get()
            with self._lock:
                self._started.remove(future)
                self._start_waiting()
            future.finish(outcome)
            with self._lock:
                if not self._started:
                    self._collector = None
                    return


class _Future(concurrent.futures.Future[Any]):
    _ref: aliquot.ObjectRef[Any] | None = None

    def start(self, task: Any, call: tuple[Any, ...]) -> concurrent.futures.Future[Any]:
        try:
            if self.cancelled():
                raise concurrent.futures.CancelledError
            ref = self._ref = task.remote(*call)
            if self.cancelled():  # From another thread, too early to see the reference.
                aliquot.cancel(ref)
            return ref.future()
        except Exception as error:
            failed: concurrent.futures.Future[Any] = concurrent.futures.Future()
            failed.set_exception(error)
            return failed

    def finish(self, outcome: concurrent.futures.Future[Any]) -> None:
        self._ref = None
        if not self.set_running_or_notify_cancel():
            return
        if (error := outcome.exception()) is not None:
            self.set_exception(error)
        else:
            self.set_result(outcome.result())

    def cancel(self) -> bool:
        cancelled = super().cancel()
        if cancelled and (ref := self._ref) is not None and aliquot.is_initialized():
            aliquot.cancel(ref)
        return cancelled

    def result(self, timeout: float | None = None) -> Any:
        return super().result(self.wait_for_task(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self.wait_for_task(timeout))

    def wait_for_task(self, timeout: float | None) -> float | None:
        """Wait in the runtime, so that a task which waits lends its CPU. Return the time that is left."""
        began = time.monotonic()
        if (ref := self._ref) is not None and not self.done() and aliquot.is_initialized():
            with contextlib.suppress(RayError):  # The future gets the same error.
                aliquot.wait([ref], timeout=timeout and max(timeout, 0))
        return None if timeout is None else timeout - (time.monotonic() - began)


def _call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return fn(*args, **kwargs)
