"""Propose loads that are worth more than their bin at given prices: many greedy fills at once, in NumPy."""

import random

import numpy as np
from numpy.typing import NDArray

from aliquot._core import WHOLE
from aliquot.autoscaler._packing.problem import Item, Load, Problem, Room, take

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

_FILLS = 200
_REFILLS = 160  # These start from part of a load in use; the others from one request.
_MAX_STEPS = 64


class Filler:
    """Each fill has its own start and its own weights for the resources, drawn from a fixed seed.

    A fill shares one device at a time. Any arrangement on devices is some order of such steps.
    """

    def __init__(self, problem: Problem) -> None:
        self._random = np.random.default_rng(0)
        self._choices = random.Random(0)
        self._problem = problem
        devices = [_devices_of(item) for item in problem.items]
        rooms = [kind.room for kind in problem.bins]
        self._need = np.array(
            [(*item.amounts, whole) for item, (whole, _) in zip(problem.items, devices, strict=True)]
        )
        self._share = np.array([share for _, share in devices])
        self._have = np.array([(*room.amounts, room.whole) for room in rooms])
        self._open = np.array([max(room.partial, default=0) for room in rooms])
        self._allowed = np.array([[at in item.hosts for item in problem.items] for at in range(len(rooms))])

    def fill(
        self, prices: Floats, counts: Integers, kinds: Integers, good: list[Load]
    ) -> tuple[Integers, Integers]:
        """Return each fill's kind of bin, one of `kinds`, and how many of each request it holds."""
        bins = self._random.choice(kinds, _FILLS)
        taken = np.zeros((_FILLS, len(prices)), np.int64)
        have, shared = self._have[bins], self._open[bins]
        for row in range(_REFILLS if good else 0):
            load = self._choices.choice(good)
            room = self._keep_part(load, taken[row])
            bins[row], have[row], shared[row] = (
                load.bin,
                (*room.amounts, room.whole),
                max(room.partial, default=0),
            )
        wanted = np.flatnonzero((prices > 1e-9) & (counts > 0))
        if len(wanted):
            left = (self._allowed[bins] * counts - taken)[:, wanted]
            taken[:, wanted] += left - self._run(have, shared, wanted, prices[wanted], left.copy())
        return bins, taken

    def _keep_part(self, load: Load, taken: Integers) -> Room:
        """Start from a load without a few of its requests. Return the room that the others leave."""
        items, room = self._problem.items, self._problem.bins[load.bin].room
        dropped = self._choices.choices(load.contents, k=self._choices.randint(1, 3))
        for entry in sorted(load.contents, key=lambda entry: -items[entry[0]].gpu):
            taken[entry[0]], room = take(room, items[entry[0]], max(0, entry[1] - dropped.count(entry)))
        return room

    def _run(
        self, have: Integers, shared: Integers, wanted: NDArray[np.intp], prices: Floats, left: Integers
    ) -> Integers:
        need, share = self._need[wanted], self._share[wanted]
        weights = self._random.random(have.shape) ** 2 + 0.01
        greed = self._random.random((_FILLS, 1)) ** 3 * 3  # Favours a high price over a good ratio.
        taste = prices * (1 + 0.01 * self._random.random(left.shape))
        rows = np.arange(_FILLS)
        for step in range(_MAX_STEPS):
            opens = share > shared[:, None]
            fits = (left[rows] > 0) & (~opens | (have[:, -1:] > 0))
            for resource in range(need.shape[1]):
                fits &= need[:, resource] <= have[:, resource, None]
            merit = taste[rows] / (greed[rows] + _burden(need, share, have, shared, opens, weights[rows]))
            if not step:
                merit[_REFILLS:] = self._random.random(merit[_REFILLS:].shape) + 1e-9
            pick = (merit * fits).argmax(axis=1)
            going = fits[np.arange(len(rows)), pick]
            rows, pick, have, shared = rows[going], pick[going], have[going], shared[going]
            if not len(rows):
                break
            left[rows, pick] -= _put(need[pick], share[pick], have, shared, left[rows, pick])
        return left


def _burden(
    need: Integers,
    share: Integers,
    have: Integers,
    shared: Integers,
    opens: NDArray[np.bool_],
    weights: Floats,
) -> Floats:
    """How much of what each fill has left each request would use up, or strand on a device."""
    room = have.astype(float)
    room[:, -1] += shared / WHOLE
    scarcity = weights / np.maximum(room, 1e-9)
    size = need.astype(float)
    size[:, -1] += share / WHOLE
    return scarcity @ size.T + opens * (scarcity[:, -1] * shared / WHOLE)[:, None] + 1e-12


def _put(need: Integers, share: Integers, have: Integers, shared: Integers, left: Integers) -> Integers:
    """Charge each fill for its pick. Small requests go in many at a time, so that fills stay short."""
    opens = share > shared
    have[:, -1] -= opens
    shared[opens] = WHOLE
    most = np.where(need > 0, have // np.maximum(need, 1), 1 << 40).min(axis=1)
    most = np.where(share > 0, np.minimum(most, shared // np.maximum(share, 1)), most)
    count = np.clip(most // 4, 1, left)
    have -= need * count[:, None]
    shared -= share * count
    return count


def _devices_of(item: Item) -> tuple[int, int]:
    """The item as whole devices or as one share, whichever holds all of its shares."""
    if not item.whole and item.gpu < WHOLE:
        return 0, item.gpu
    ample = Room(item.amounts, item.whole + len(item.shares))
    return ample.whole - take(ample, item, 1)[1].whole, 0
