"""A set of byte ranges, for handing out parts of a file."""

from __future__ import annotations

import bisect
import mmap

UNBOUNDED = 1 << 60


def whole_pages(size: int) -> int:
    return max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE


class Extents:
    """Disjoint ranges in ascending order. Neighbours merge."""

    def __init__(self, size: int = 0) -> None:
        self._edges = [0, size] if size else []  # start, end, start, end, ...
        self.total = size

    def add(self, start: int, size: int) -> None:
        """Add a range that overlaps none."""
        edges, end = self._edges, start + size
        low, high = bisect.bisect_left(edges, start), bisect.bisect_right(edges, end)
        edges[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)
        self.total += size

    def discard(self, start: int, size: int) -> None:
        """Remove whatever lies within a range."""
        edges, end = self._edges, start + size
        low, high = bisect.bisect_left(edges, start), bisect.bisect_right(edges, end)
        head, tail = [start] * (low % 2), [end] * (high % 2)
        removed = head + edges[low:high] + tail
        self.total -= sum(removed[1::2]) - sum(removed[::2])
        edges[low:high] = head + tail

    def first_fit(self, size: int) -> int | None:
        edges = iter(self._edges)
        return next((start for start, end in zip(edges, edges, strict=True) if end - start >= size), None)

    def last(self) -> tuple[int, int]:
        """The start and size of the highest range."""
        start, end = self._edges[-2:]
        return start, end - start
