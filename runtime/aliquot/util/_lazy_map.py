"""The iterator that a process pool's `imap` returns."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from multiprocessing import TimeoutError
from typing import Any

from aliquot._store import errors

Outcome = tuple[Any, Any]  # An item's value, and its error or None.


class Feeder(threading.Thread):
    """Reads one map's input. The reader of the results cannot: the input may be waiting for that reader."""


class LazyMap:
    """The results of `func` on `items`, of which at most `window` chunks are running or unread."""

    def __init__(
        self,
        apply_async: Callable[..., object],
        func: Callable[[Any], Any],
        items: Iterator[Any],
        chunksize: int,
        window: float,
        ordered: bool,
    ) -> None:
        self._window, self._ordered = window, ordered
        self._changed = threading.Condition()
        self._chunks: dict[int, list[Outcome]] = {}  # By their position in the output.
        self._outcomes: deque[Outcome] = deque()  # The rest of the chunk that is being read.
        self._submitted = self._finished = self._taken = 0
        self._input_ended = False
        self._failure: BaseException | None = None
        self.feeder = Feeder(target=self._feed, args=(apply_async, func, items, chunksize), daemon=True)
        self.feeder.start()

    def __iter__(self) -> LazyMap:
        return self

    def next(self, timeout: float | None = None) -> Any:
        """Return the next result, or raise that item's error. After `TimeoutError`, nothing is lost."""
        with self._changed:
            if not self._changed.wait_for(self._can_answer, timeout):
                raise TimeoutError(f"No result within {timeout} s.")
            if not self._outcomes:
                self._outcomes.extend(self._take_chunk())
            value, error = self._outcomes.popleft()
        if error is None:
            return value
        raise error if isinstance(error, BaseException) else errors.restore(error)

    __next__ = next

    def read_all_input(self) -> None:
        with self._changed:
            self._window = float("inf")
            self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        """Read no more input, and raise `error` in place of the results that are not here yet."""
        with self._changed:
            self._failure = error
            self._changed.notify_all()

    def _is_exhausted(self) -> bool:
        return self._input_ended and self._taken == self._submitted

    def _can_answer(self) -> bool:
        return bool(self._outcomes or self._taken in self._chunks or self._is_exhausted() or self._failure)

    def _take_chunk(self) -> list[Outcome]:
        if self._taken not in self._chunks:
            raise self._failure if self._failure and not self._is_exhausted() else StopIteration
        chunk = self._chunks.pop(self._taken)
        self._taken += 1
        self._changed.notify_all()
        return chunk

    def _feed(
        self, apply_async: Callable[..., object], func: Callable[[Any], Any], items: Iterator[Any], size: int
    ) -> None:
        while not self._input_ended and self._await_room():
            chunk: list[Any] = []
            error: BaseException | None = None
            try:
                chunk.extend(islice(items, size))
            except BaseException as raised:  # The reader gets it, after the results of the items before it.
                error = raised
            if chunk:
                deliver = partial(self._deliver, self._count_submitted(), len(chunk))
                try:
                    apply_async(_run_chunk, (func, chunk), None, deliver, deliver)
                except ValueError:  # The pool was terminated, and calls `fail`.
                    return
            if error is not None:
                self._deliver(self._count_submitted(), 1, error)
            with self._changed:
                self._input_ended = error is not None or len(chunk) < size
                self._changed.notify_all()

    def _await_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._submitted - self._taken < self._window or self._failure)
            return self._failure is None

    def _count_submitted(self) -> int:
        with self._changed:
            self._submitted += 1
            return self._submitted - 1

    def _deliver(self, position: int, count: int, outcome: list[Outcome] | BaseException) -> None:
        if isinstance(outcome, BaseException):  # Such as the death of the process, which fails every item.
            outcome = [(None, outcome)] * count
        with self._changed:
            self._chunks[position if self._ordered else self._finished] = outcome
            self._finished += 1
            self._changed.notify_all()


def _run_chunk(func: Callable[[Any], Any], chunk: list[Any]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for item in chunk:
        try:
            outcomes.append((func(item), None))
        except Exception as error:
            outcomes.append((None, errors.capture(error, getattr(func, "__name__", "imap"))))
    return outcomes
