"""A `concurrent.futures.Executor` whose calls are tasks."""

from __future__ import annotations

import concurrent.futures
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

import aliquot

__all__ = ["Executor"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_RENEW_S = 0.1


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
        self._in_task = _in_task()

    def submit(
        self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> concurrent.futures.Future[_T]:
        """Run `fn(*args, **kwargs)` as a task. Raises `RuntimeError` after `shutdown`."""
        future = _Future()
        with self._lock:
            if self._closed:
                raise RuntimeError("This executor was shut down. Make a new one.")
            self._waiting.append((future, (fn, args, kwargs)))
            self._start_waiting()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. `cancel_futures` cancels the unfinished ones, and `wait` waits for them."""
        with self._lock:
            self._closed = True
            unfinished = [*(future for future, _ in self._waiting), *self._started]
            collector = self._collector
        if cancel_futures:
            for future in unfinished:
                future.cancel()
        if wait and collector is not None and collector is not threading.current_thread():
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
            future, outcome = self._next_finished()
            with self._lock:
                self._started.remove(future)
                self._start_waiting()
            future.finish(outcome)
            with self._lock:
                if not self._started:
                    self._collector = None
                    return

    def _next_finished(self) -> tuple[_Future, concurrent.futures.Future[Any]]:
        """In a task, wait through the runtime, which lends the task's CPUs to the calls that it submitted.

        That wait cannot be woken for a call submitted meanwhile, so it is renewed now and then.
        """
        while self._in_task and self._finished.empty():
            with self._lock:
                refs = [future.ref for future in self._started if future.ref is not None]
            if aliquot.wait(refs, timeout=_RENEW_S)[0] or not refs:
                break
        return self._finished.get()


class _Future(concurrent.futures.Future[Any]):
    ref: aliquot.ObjectRef[Any] | None = None

    def start(self, task: Any, call: tuple[Any, ...]) -> concurrent.futures.Future[Any]:
        try:
            if self.cancelled():
                raise concurrent.futures.CancelledError
            ref = self.ref = task.remote(*call)
            if self.cancelled():  # From another thread, too early to see the reference.
                aliquot.cancel(ref)
            return ref.future()
        except Exception as error:
            failed: concurrent.futures.Future[Any] = concurrent.futures.Future()
            failed.set_exception(error)
            return failed

    def finish(self, outcome: concurrent.futures.Future[Any]) -> None:
        self.ref = None
        if not self.set_running_or_notify_cancel():
            return
        if (error := outcome.exception()) is not None:
            self.set_exception(error)
        else:
            self.set_result(outcome.result())

    def cancel(self) -> bool:
        cancelled = super().cancel()
        if cancelled and (ref := self.ref) is not None and aliquot.is_initialized():
            aliquot.cancel(ref)
        return cancelled


def _in_task() -> bool:
    if not aliquot.is_initialized():
        return False
    context = aliquot.get_runtime_context()
    return context.get_task_id() is not None and context.get_actor_id() is None


def _call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return fn(*args, **kwargs)
