"""Bin packing with several resources, GPUs counted per device, and bins that differ in price."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from aliquot._core import WHOLE


class Item(NamedTuple):
    """A kind of request."""

    amounts: tuple[int, ...]  # One per resource, GPUs aside.
    whole: int  # Untouched devices.
    shares: tuple[int, ...]  # Fractions of a device, descending. Only a STRICT_PACK group has several.
    hosts: frozenset[int]  # The bins that may hold it. Each one that has a price does, when empty.

    @property
    def gpu(self) -> int:
        return self.whole * WHOLE + sum(self.shares)


class Room(NamedTuple):
    """What a node has left."""

    amounts: tuple[int, ...]
    whole: int
    partial: tuple[int, ...] = ()  # What is left of each shared device, ascending.

    @property
    def gpu(self) -> int:
        return self.whole * WHOLE + sum(self.partial)


class Bin(NamedTuple):
    """A kind of node. Those that the cluster has already cost nothing."""

    room: Room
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

    @property
    def penalty(self) -> float:
        """The cost of leaving a request out: so high that buying a node for it is always better."""
        return 10 * sum(kind.cost for kind in self.bins) or 1.0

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

    def objective(self, packing: Packing) -> float:
        left_out, cost = self.score(packing)
        return left_out * self.penalty + cost


def load_of(bin_index: int, counts: Iterable[int]) -> Load:
    return Load(bin_index, tuple((item, count) for item, count in enumerate(counts) if count))


def take(room: Room, item: Item, most: int) -> tuple[int, Room]:
    """Put up to `most` of the item into the room. Return how many went in, and what is left."""
    for have, need in zip(room.amounts, item.amounts, strict=True):
        if need * most > have:
            most = have // need
    if item.whole:
        most = min(most, room.whole // item.whole)
    if not most:
        return 0, room
    if not item.shares:
        count, whole, partial = most, room.whole - most * item.whole, room.partial
    elif len(item.shares) == 1 and not item.whole:
        count, whole, partial = _take_share(room, item.shares[0], most)
    else:
        count, whole, partial = _take_several_shares(room, item, most)
    if not count:
        return 0, room
    amounts = tuple([have - need * count for have, need in zip(room.amounts, item.amounts, strict=True)])
    return count, Room(amounts, whole, partial)


def _take_share(room: Room, share: int, most: int) -> tuple[int, int, tuple[int, ...]]:
    """Fill the fullest devices first, as the ledger does."""
    partial, whole, left = list(room.partial), room.whole, most
    position = bisect_left(partial, share)
    while left and (position < len(partial) or whole):
        if position == len(partial):
            partial.append(WHOLE)
            whole -= 1
        count = min(left, partial[position] // share)
        partial[position] -= count * share
        left -= count
        position += 1
    return most - left, whole, tuple(sorted(partial))


def _take_several_shares(room: Room, item: Item, most: int) -> tuple[int, int, tuple[int, ...]]:
    whole, partial = room.whole, room.partial
    for count in range(most):
        devices, untouched = list(partial), whole - item.whole
        for share in item.shares:
            position = bisect_left(devices, share)
            if position == len(devices):
                devices.append(WHOLE)
                untouched -= 1
            insort(devices, devices.pop(position) - share)
        if untouched < 0:
            return count, whole, partial
        whole, partial = untouched, tuple(devices)
    return most, whole, partial
