"""The value of a call with num_returns="dynamic"."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from aliquot._core import ObjectRef


class DynamicObjectRefGenerator:
    """A reference to each item that a finished generator yielded. If it raised, the last carries the error.

    Iterating removes each reference, so that its value can be freed as soon as the reader has done with it.
    """

    def __init__(self, refs: Iterable[ObjectRef[Any]]) -> None:
        self._refs = deque(refs)

    def __iter__(self) -> Iterator[ObjectRef[Any]]:
        while self._refs:
            yield self._refs.popleft()

    def __len__(self) -> int:
        return len(self._refs)
