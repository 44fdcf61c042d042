"""Which trial, result or checkpoint is best. NaN never is."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from aliquot._spelling import hint
from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune._common.checks import check_objective
from aliquot.tune._common.data import flatten, number_in
from aliquot.tune._storage.history import History
from aliquot.tune.experiment import Trial

T = TypeVar("T")
_MEAN_OF_LAST = {"last": 1, "last-5-avg": 5, "last-10-avg": 10, "avg": 0}


def ranked(items: Iterable[T], score: Callable[[T], float | None], mode: str) -> list[T]:
    """The items that have a score, best first. Equal ones keep their order."""
    scored = [(value, item) for item in items if (value := score(item)) is not None and value == value]
    return [item for _, item in sorted(scored, key=lambda pair: pair[0], reverse=mode == "max")]


def objective(history: History, metric: str | None, mode: str | None) -> tuple[str, str]:
    check_objective(metric, mode)
    metric, mode = metric or history.metric, mode or history.mode
    if metric is None or mode is None:
        raise ValueError(
            "To say which is best, a metric and a mode are needed, such as metric='loss', mode='min'. "
            "Give them here, or to TuneConfig or tune.run."
        )
    return metric, mode


def best_trial(trials: Iterable[Trial], metric: str, mode: str, scope: str, finite: bool) -> Trial | None:
    if scope != "all" and scope not in _MEAN_OF_LAST:
        raise ValueError(f"scope must be one of all, {', '.join(_MEAN_OF_LAST)}, not {scope!r}.")

    def score(trial: Trial) -> float | None:
        values = trial._values(metric)
        if scope == "all":
            values = ranked(values, lambda value: value if usable(value) else None, mode)[:1]
        else:
            values = values[-_MEAN_OF_LAST[scope] :]
        return mean if values and usable(mean := sum(values) / len(values)) else None

    def usable(value: float) -> bool:
        return not finite or math.isfinite(value)

    return next(iter(ranked(trials, score, mode)), None)


def best_result(trial: Trial, metric: str, mode: str) -> dict[str, Any]:
    return next(
        iter(ranked(trial.results, lambda result: number_in(result, metric), mode)), trial.last_result
    )


def ranked_checkpoints(
    pairs: Iterable[tuple[Checkpoint, dict[str, Any]]], metric: str, mode: str
) -> list[Checkpoint]:
    return [checkpoint for checkpoint, _ in ranked(pairs, lambda pair: number_in(pair[1], metric), mode)]


def why_no_best(trials: list[Trial], metric: str) -> str:
    if any(trial._values(metric) for trial in trials):
        return f"No trial has a finite value of {metric!r}."
    names = {name for trial in trials for name in flatten({**trial.last_result, "config": None})} - {"config"}
    if not names:
        return f"No trial has reported {metric!r} or anything else."
    return f"No trial has reported a number as {metric!r}. {hint(metric, names - {metric})}"
