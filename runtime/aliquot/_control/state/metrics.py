"""The series that programs record with `util.metrics`, kept for each node."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

from aliquot._wire.queries import Sample

MOST_SERIES = 20_000  # Past this, the one that was updated longest ago is dropped.
MOST_TRENDS = 2000  # A series that begins when there are this many keeps only its latest value.
TREND_SECONDS = 3600
TREND_STEP_SECONDS = 10


class Recorder(NamedTuple):
    """Who records a value, and when."""

    node: str
    job: int
    actor: int
    name: str  # The actor's.
    owner: object  # What its gauges end with.
    time: float


class Series(NamedTuple):
    node: str
    sample: Sample
    owner: object  # What a gauge ends with; None for the other kinds.
    job: int  # 0 once the tasks of several jobs have added to it.
    actor: int
    source: str  # The actor's name.
    trend: "array[float]"  # A time and a value, again and again. A histogram's value is its count.


class MetricStore:
    def __init__(self) -> None:
        self._series: OrderedDict[tuple[Any, ...], Series] = OrderedDict()
        self._gauges: dict[object, set[tuple[Any, ...]]] = {}  # By owner.

    def record(self, sample: Sample, by: Recorder) -> None:
        if sample.kind == "counter":  # With or without the suffix, it is exported under one name.
            sample = sample._replace(name=sample.name.removesuffix("_total"))
        key = (by.node, sample.name, sample.kind, sample.labels)
        earlier, owner, job = self._remove(key), None, by.job
        if sample.kind == "gauge":
            owner = by.owner
            self._gauges.setdefault(owner, set()).add(key)
        elif earlier and _buckets(earlier.sample) == _buckets(sample):  # Other buckets start afresh.
            sums = (old + new for old, new in zip(earlier.sample.values, sample.values, strict=True))
            sample, job = sample._replace(values=tuple(sums)), job if job == earlier.job else 0
        trend = earlier.trend if earlier else array("d")
        if trend or len(self._series) < MOST_TRENDS:
            _extend(trend, by.time, sum(sample.values[:-1] if sample.kind == "histogram" else sample.values))
        self._series[key] = Series(by.node, sample, owner, job, by.actor, by.name, trend)
        if len(self._series) > MOST_SERIES:
            self._remove(next(iter(self._series)))

    def forget_owner(self, owner: object) -> None:
        for key in self._gauges.pop(owner, ()):
            del self._series[key]

    def samples(self) -> list[tuple[str, Sample]]:
        return [(series.node, series.sample) for series in self._series.values()]

    def series(self) -> Iterable[Series]:
        return self._series.values()

    def _remove(self, key: tuple[Any, ...]) -> Series | None:
        series = self._series.pop(key, None)
        if series is not None and series.owner is not None:
            self._gauges[series.owner].remove(key)
        return series


def _extend(trend: "array[float]", time: float, value: float) -> None:
    """After the first, one point stays for each step: its last."""
    if len(trend) > 2 and trend[-2] // TREND_STEP_SECONDS == time // TREND_STEP_SECONDS:
        del trend[-2:]
    trend.extend((time, value))
    while trend[0] < time - TREND_SECONDS:
        del trend[:2]


def _buckets(sample: Sample) -> tuple[object, int]:
    return sample.boundaries, len(sample.values)
