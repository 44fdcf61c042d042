"""A progress bar for tasks and actors, whose output reaches the driver as whole lines."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from aliquot._wording import duration, printable

__all__ = ["safe_print", "tqdm"]

safe_print = print
"""Prints. A bar is a line like any other, so printing cannot damage it."""


class tqdm:
    """Reports progress on stderr, as in `generate: 30/120 it (25%), 4.1 s, 7.3 it/s`. It needs no tqdm.

    Args:
        iterable: What to count, if the bar is iterated over. Otherwise call `update`.
        desc: The bar's title.
        total: How many items there are. The default is the length of `iterable`.
        unit: What an item is called.
        position: Has no effect, as each report is a new line.
        flush_interval_s: The least time between two reports. The default is a second.
    """

    def __init__(
        self,
        iterable: Iterable[Any] | None = None,
        desc: str | None = None,
        total: float | None = None,
        unit: str | None = None,
        position: int | None = None,
        flush_interval_s: float | None = None,
    ) -> None:
        self.n: float = 0
        self.total = len(iterable) if total is None and isinstance(iterable, Sized) else total
        self._iterable, self._desc, self._unit = iterable, desc, unit or "it"
        self._interval = 1.0 if flush_interval_s is None else flush_interval_s
        self._started_at = self._reported_at = time.monotonic()
        self._closed = False

    def __iter__(self) -> Iterator[Any]:
        if self._iterable is None:
            raise ValueError("This bar has no iterable. Pass one to tqdm(), or call update().")
        with self:
            for item in self._iterable:
                yield item
                self.update()

    def __enter__(self) -> tqdm:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def update(self, n: float = 1) -> None:
        """Count `n` more items."""
        self.n += n
        self.refresh()

    def set_description(self, desc: str | None) -> None:
        """Change the title."""
        self._desc = desc
        self.refresh()

    def refresh(self) -> None:
        """Report now, unless the last report is too recent."""
        if not self._closed and time.monotonic() - self._reported_at >= self._interval:
            self._report()

    def close(self) -> None:
        """Report for the last time."""
        if not self._closed:
            self._closed = True
            self._report()

    def _report(self) -> None:
        self._reported_at = time.monotonic()
        elapsed, unit = self._reported_at - self._started_at, self._unit
        title = f"{self._desc}: " if self._desc else ""
        count = f"{self.n:,.12g} {unit}"
        if self.total:
            count = f"{self.n:,.12g}/{self.total:,.12g} {unit} ({self.n / self.total:.0%})"
        rate = f", {self.n / elapsed:,.1f} {unit}/s" if elapsed else ""
        print(printable(f"{title}{count}, {duration(elapsed)}{rate}"), file=sys.stderr, flush=True)
