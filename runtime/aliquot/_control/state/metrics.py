"""The series that programs record with `util.metrics`, kept for each node."""

from collections import OrderedDict
from typing import Any, NamedTuple

from aliquot._wire.queries import Sample

MOST_SERIES = 20_000  # Past this, the one that was updated longest ago is dropped.


class _Series(NamedTuple):
    node: str
    sample: Sample
    owner: object  # What a gauge ends with; None for the other kinds.


class MetricStore:
    def __init__(self) -> None:
        self._series: OrderedDict[tuple[Any, ...], _Series] = OrderedDict()
        self._gauges: dict[object, set[tuple[Any, ...]]] = {}  # By owner.

    def record(self, node: str, sample: Sample, owner: object) -> None:
        key = (node, sample.name, sample.kind, sample.labels)
        earlier = self._remove(key)
        if sample.kind == "gauge":
            self._gauges.setdefault(owner, set()).add(key)
        elif earlier is not None and _buckets(earlier) == _buckets(sample):  # Other buckets start afresh.
            sums = (old + new for old, new in zip(earlier.values, sample.values, strict=True))
            sample = sample._replace(values=tuple(sums))
        self._series[key] = _Series(node, sample, owner if sample.kind == "gauge" else None)
        if len(self._series) > MOST_SERIES:
            self._remove(next(iter(self._series)))

    def forget_owner(self, owner: object) -> None:
        for key in self._gauges.pop(owner, ()):
            del self._series[key]

    def samples(self) -> list[tuple[str, Sample]]:
        return [(series.node, series.sample) for series in self._series.values()]

    def _remove(self, key: tuple[Any, ...]) -> Sample | None:
        series = self._series.pop(key, None)
        if series is None:
            return None
        if series.owner is not None:
            self._gauges[series.owner].remove(key)
        return series.sample


def _buckets(sample: Sample) -> tuple[object, int]:
    return sample.boundaries, len(sample.values)
