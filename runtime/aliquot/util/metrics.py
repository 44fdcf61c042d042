"""Counters, gauges and histograms that any task or actor can record. Prometheus reads each as `ray_NAME`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar

from aliquot._observe import recording

__all__ = ["Counter", "Gauge", "Histogram", "Metric"]

_VALID_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_Self = TypeVar("_Self", bound="Metric")


class Metric:
    """What the three kinds of metric share. A metric can be made before `init`, and passed to workers.

    Args:
        name: Letters, digits and underscores, and no digit first. Any other name gets a warning, and
            the metric then records nothing.
        description: The help text that Prometheus shows.
        tag_keys: The names of the tags that each recorded value must have.
    """

    _kind: str
    _boundaries: tuple[float, ...] = ()

    def __init__(self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None) -> None:
        if not name:
            raise ValueError("A metric's name is empty. Give it one, such as 'requests'.")
        tag_keys = tag_keys or ()
        if not isinstance(tag_keys, tuple) or not all(isinstance(key, str) for key in tag_keys):
            raise TypeError(f"tag_keys must be a tuple of strings, as in ('engine',), not {tag_keys!r}.")
        self._name, self._description, self._tag_keys = name, str(description), tag_keys
        self._default_tags: dict[str, str] = {}
        self._is_valid = _VALID_NAME.fullmatch(name) is not None
        if not self._is_valid:
            warnings.warn(
                f"Invalid metric name {name!r}, so it records nothing. Use letters, digits and underscores, "
                f"and no digit first.",
                stacklevel=2,
            )

    @property
    def info(self) -> dict[str, Any]:
        """The metric's `name`, `description`, `tag_keys` and `default_tags`."""
        return {
            "name": self._name,
            "description": self._description,
            "tag_keys": self._tag_keys,
            "default_tags": self._default_tags,
        }

    def set_default_tags(self: _Self, default_tags: Mapping[str, str]) -> _Self:
        """Give values to tags that a recording leaves out, and return the metric."""
        for key in default_tags:
            if key not in self._tag_keys:
                raise ValueError(f"{self._name} has no tag {key!r}. Its tag_keys are {self._tag_keys}.")
        _check_tags(default_tags)
        self._default_tags = dict(default_tags)
        return self

    def _record(self, value: float, tags: Mapping[str, str] | None) -> None:
        if tags:
            _check_tags(tags)
        tags = {**self._default_tags, **tags} if tags else self._default_tags
        if missing := [key for key in self._tag_keys if key not in tags]:
            raise ValueError(
                f"Missing value for tag key(s): {', '.join(missing)}. Pass tags=, or call set_default_tags."
            )
        if self._is_valid:
            labels = tuple(sorted(tags.items()))
            recording.add_value((self._name, self._kind, self._description, labels, self._boundaries), value)


class Counter(Metric):
    """A total that only grows, such as the tokens generated. It is exported as `ray_NAME_total`."""

    _kind = "counter"

    def inc(self, value: float = 1.0, tags: Mapping[str, str] | None = None) -> None:
        """Add `value`, which must be above 0."""
        if not (number := _as_float(value)) > 0:
            raise ValueError(f"A counter grows by a value above 0, not {value!r}. To go down, use a Gauge.")
        self._record(number, tags)


class Gauge(Metric):
    """A value that goes up and down, such as the length of a queue."""

    _kind = "gauge"

    def set(self, value: float | None, tags: Mapping[str, str] | None = None) -> None:
        """Replace the value. None leaves it as it is."""
        if value is not None:
            self._record(_as_float(value), tags)


class Histogram(Metric):
    """Counts of observed values by size, such as the latencies of requests.

    `boundaries` are the upper ends of its buckets, and must be above 0. The other arguments are `Metric`'s.
    """

    _kind = "histogram"

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Sequence[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        super().__init__(name, description, tag_keys)
        if boundaries is None or len(boundaries) == 0 or not all(each > 0 for each in boundaries):
            raise ValueError(f"A histogram needs boundaries above 0, as in [0.1, 1, 10], not {boundaries!r}.")
        self.boundaries = boundaries
        self._boundaries = tuple(sorted(set(map(float, boundaries)) - {float("inf")}))

    @property
    def info(self) -> dict[str, Any]:
        """As `Metric.info`, with the `boundaries`."""
        return super().info | {"boundaries": self.boundaries}

    def observe(self, value: float, tags: Mapping[str, str] | None = None) -> None:
        """Count `value` in the first bucket whose boundary it does not pass."""
        self._record(_as_float(value), tags)


def _as_float(value: Any) -> float:
    if not isinstance(value, float | int | Real):
        raise TypeError(f"A metric's value must be a number, not {type(value).__name__}.")
    return float(value)


def _check_tags(tags: Mapping[str, str]) -> None:
    for key, value in tags.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"Tags and their values must be strings, not {key!r}: {value!r}.")
        value.encode()  # Text that cannot be written would fail the whole page of metrics.
