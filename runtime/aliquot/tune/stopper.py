"""Conditions that end a trial or a whole sweep."""

from collections.abc import Callable, Mapping
from typing import Any

from aliquot.tune._common.data import number_in

__all__ = ["Stopper"]


class Stopper:
    """Subclass this, and pass an instance as `stop`, for a condition that can also end the whole sweep."""

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Whether this trial stops at this result."""
        return False

    def stop_all(self) -> bool:
        """Whether the sweep stops. Asked after each result."""
        return False


_Stop = Mapping[str, float] | Callable[[str, dict[str, Any]], bool] | None


def _is_met(stop: _Stop, trial_id: str, result: dict[str, Any]) -> bool:
    if callable(stop):
        return bool(stop(trial_id, result))
    reached = ((number_in(result, metric), limit) for metric, limit in (stop or {}).items())
    return any(value is not None and value >= limit for value, limit in reached)
