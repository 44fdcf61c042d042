"""Bin packing with several resources, GPUs counted per device, and bins that differ in price."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from aliquot._core import MAX_NODE_GPUS, WHOLE, take_from_capacity


class Item(NamedTuple):
    """A kind of request."""

    amounts: tuple[int, ...]  # One per resource, GPUs aside.
    whole: int  # Untouched devices.
    shares: tuple[int, ...]  # Fractions of a device, descending. Only a STRICT_PACK group has several.
    hosts: frozenset[int]  # The bins that may hold it. Each one that has a price does, when empty.
    memory: tuple[int, ...] = ()  # Requests for bytes of one device, in units, descending.

    @property
    def gpu(self) -> int:
        return self.whole * WHOLE + sum(self.shares)

    def on(self, free: "Capacity") -> "Item":
        """With its bytes as shares of that node's devices."""
        if not self.memory:
            return self
        if self.memory[0] > free.size * WHOLE:
            return self._replace(whole=MAX_NODE_GPUS + 1, memory=())
        parts = [-(-units // free.size) for units in self.memory]
        shares = sorted((share for share in (*self.shares, *parts) if share < WHOLE), reverse=True)
        return self._replace(whole=self.whole + parts.count(WHOLE), shares=tuple(shares), memory=())


class Capacity(NamedTuple):
    """What a node has left."""

    amounts: tuple[int, ...]
    whole: int
    partial: tuple[int, ...] = ()  # What is left of each shared device, ascending.
    size: int = 0  # The bytes of each device, if they matter and are known.

    @property
    def gpu(self) -> int:
        return self.whole * WHOLE + sum(self.partial)


class Bin(NamedTuple):
    """A kind of node. Those that the cluster has already cost nothing."""

    free: Capacity
    cost: float
    limit: int


class Load(NamedTuple):
    """One bin and what it holds."""

    bin: int
    contents: tuple[tuple[int, int], ...]  # (item, count), ascending.


Packing = Counter[Load]


class Problem(NamedTuple):
    items: tuple[Item, ...]
    counts: tuple[int, ...]
    bins: tuple[Bin, ...]

    def after(self, packing: Packing) -> "Problem":
        """The requests and bins that the packing leaves."""
        counts, limits = list(self.counts), [kind.limit for kind in self.bins]
        for load, copies in packing.items():
            limits[load.bin] -= copies
            for item, count in load.contents:
                counts[item] = max(0, counts[item] - count * copies)
        bins = tuple(kind._replace(limit=limit) for kind, limit in zip(self.bins, limits, strict=True))
        return Problem(self.items, tuple(counts), bins)

    def score(self, packing: Packing) -> tuple[int, float]:
        """Requests left out, then cost. Lower is better."""
        cost = sum(self.bins[load.bin].cost * copies for load, copies in packing.items())
        return sum(self.after(packing).counts), float(f"{cost:.12g}")


def clipped(load: Load, counts: Sequence[int]) -> Load:
    """The load, with no more of any request than `counts`."""
    return Load(load.bin, tuple((at, min(count, counts[at])) for at, count in load.contents if counts[at]))


def take(free: Capacity, item: Item, most: int) -> tuple[int, Capacity]:
    """Put up to `most` of the item onto the node. Return how many went in, and what is left."""
    count, amounts, whole, partial = take_from_capacity(free, item.on(free) if item.memory else item, most)
    return count, Capacity(amounts, whole, partial, free.size)
