"""Serve's autoscaling arithmetic. A series has a gauge's points in order; each holds until the next."""

import heapq
import math
from collections.abc import Sequence
from typing import Protocol


class Point(Protocol):
    timestamp: float
    value: float


def time_weighted_average_cython(
    series: Sequence[Point], start: float, end: float, last_window_s: float
) -> float | None:
    """The mean from `start` to `end`. Minus infinity leaves either to the series, which begins at 0."""
    if not series:
        return None
    start = series[0].timestamp if start == -math.inf else start
    end = series[-1].timestamp + last_window_s if end == -math.inf else end
    if end <= start:
        return None
    untils = [*(point.timestamp for point in series[1:]), end]
    area = sum(
        point.value * max(0.0, min(until, end) - max(point.timestamp, start))
        for point, until in zip(series, untils, strict=True)
    )
    return area / (end - start)


def merge_instantaneous_total_cython(several: Sequence[Sequence[Point]]) -> list[tuple[float, float]]:
    """The sum of the series, with a point for each hundredth of a second in which one of them changed."""
    latest, total, totals = [0.0] * len(several), 0.0, {}
    numbered = ([(point.timestamp, at, point.value) for point in series] for at, series in enumerate(several))
    for time, at, value in heapq.merge(*numbered):
        if value != latest[at]:
            total, latest[at] = total + value - latest[at], value
            totals[round(time, 2)] = total
    return list(totals.items())
