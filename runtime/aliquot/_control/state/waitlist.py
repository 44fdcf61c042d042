"""Which of a pool's queues are worth another try, so that an event costs what it changes.

A queue is in one of three states:

- *Short* by one measure: there is less of it than the queue needs. Such queues are kept by that amount, and
  a pass asks for the oldest one that the supply would now cover. Nothing has to wake them.
- *Asleep*, if it would not fit even after the running tasks, and no single amount shows why. It wakes when
  something that was not expected to end gives back one of its resources.
- *Awake*, if it is new, has changed, or is neither of the above. Every pass tries it.

An age here is a queue's `turn`, in which higher priority counts as older.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item")


class Scope(IntEnum):
    ONE_PLACE = 0  # The most that one node or bundle can give at once.
    WHOLE_POOL = 1
    ONE_GAINER = 2  # The most on one node that has had something back since the last pass.


class Measure(NamedTuple):
    resource: str
    scope: Scope


class _ByAmount:
    """The ages of the queues that are short of one measure."""

    def __init__(self) -> None:
        self.amounts: list[int] = []  # Distinct, and ascending.
        self._ages: list[list[int]] = []  # For each amount, ascending.
        self._oldest: list[int] = []  # The first of each of those.

    def add(self, amount: int, age: int) -> None:
        at = bisect_left(self.amounts, amount)
        if at == len(self.amounts) or self.amounts[at] != amount:
            self.amounts.insert(at, amount)
            self._ages.insert(at, [])
            self._oldest.insert(at, age)
        insort(self._ages[at], age)
        self._oldest[at] = self._ages[at][0]

    def remove(self, amount: int, age: int) -> None:
        at = bisect_left(self.amounts, amount)
        ages = self._ages[at]
        del ages[bisect_left(ages, age)]
        if ages:
            self._oldest[at] = ages[0]
        else:
            del self.amounts[at], self._ages[at], self._oldest[at]

    def oldest_within(self, supply: int) -> int | None:
        return min(self._oldest[: bisect_right(self.amounts, supply)], default=None)


class Waitlist(Generic[Item]):
    def __init__(self) -> None:
        self.awake: dict[Item, None] = {}
        self._short: dict[Item, tuple[Measure, int, int]] = {}  # What it lacks, how much, and its age.
        self._short_by_age: dict[int, Item] = {}
        self._short_of: dict[Measure, _ByAmount] = {}
        self._asleep: dict[Item, tuple[str, ...]] = {}
        self._asleep_on: dict[str, dict[Item, None]] = {}

    @property
    def has_sleepers(self) -> bool:
        return bool(self._asleep)

    def wake(self, item: Item) -> None:
        if item in self._short or item in self._asleep:
            self.remove(item)
        self.awake[item] = None

    def wake_sleepers(self, resources: Iterable[str] | None = None) -> None:
        """Those that need any of these resources, or all of them."""
        if resources is None:
            woken = list(self._asleep)
        else:
            woken = [item for resource in resources for item in self._asleep_on.get(resource, ())]
        for item in woken:
            self.wake(item)

    def wake_all(self) -> None:
        for item in (*self._short, *self._asleep):
            self.wake(item)

    def mark_short(self, item: Item, measure: Measure, amount: int, age: int) -> None:
        del self.awake[item]
        self._short[item], self._short_by_age[age] = (measure, amount, age), item
        if measure not in self._short_of:
            self._short_of[measure] = _ByAmount()
        self._short_of[measure].add(amount, age)

    def put_to_sleep(self, item: Item, resources: Iterable[str]) -> None:
        del self.awake[item]
        self._asleep[item] = tuple(resources)
        for resource in self._asleep[item]:
            self._asleep_on.setdefault(resource, {})[item] = None

    def shortage_of(self, item: Item) -> tuple[Measure, int]:
        return self._short[item][:2]

    def oldest_covered(self, supply: Callable[[Measure], int]) -> Item | None:
        """Of the queues that are short, the oldest for which this supply would be enough."""
        if not self._short:
            return None
        ages = (queues.oldest_within(supply(measure)) for measure, queues in self._short_of.items())
        oldest = min((age for age in ages if age is not None), default=None)
        return None if oldest is None else self._short_by_age[oldest]

    def remove(self, item: Item) -> None:
        if item in self.awake:
            del self.awake[item]
        elif item in self._short:
            measure, amount, age = self._short.pop(item)
            del self._short_by_age[age]
            self._short_of[measure].remove(amount, age)
            if not self._short_of[measure].amounts:
                del self._short_of[measure]
        else:
            for resource in self._asleep.pop(item, ()):
                del self._asleep_on[resource][item]
                if not self._asleep_on[resource]:
                    del self._asleep_on[resource]
