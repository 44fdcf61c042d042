"""Asynchronous successive halving."""

from dataclasses import dataclass
from typing import Any

from aliquot.tune._common.checks import check_count, check_number, check_objective, objective_of
from aliquot.tune._common.optuna import load_optuna
from aliquot.tune.experiment import Trial
from aliquot.tune.schedulers._scheduler import Pruning, Schedule, Scheduler, progress_in

__all__ = ["ASHAScheduler", "AsyncHyperBandScheduler"]


@dataclass
class ASHAScheduler(Scheduler):
    """At `grace_period`, and each `reduction_factor` times later, stop all but the best trials.

    Args:
        time_attr: The reported value that measures progress. It is rounded down to a whole number.
        metric: What to compare, by default the sweep's.
        mode: "min" or "max", by default the sweep's.
        max_t: The progress at which every trial stops.
        grace_period: The progress before which none does.
        reduction_factor: One trial in this many passes each comparison.
        brackets: Deals trials into this many groups, each with a longer grace period than the last.
        stop_last_trials: False lets the trials that reach `max_t` go on.
    """

    time_attr: str = "training_iteration"
    metric: str | None = None
    mode: str | None = None
    max_t: float = 100
    grace_period: int = 1
    reduction_factor: int = 4
    brackets: int = 1
    stop_last_trials: bool = True

    def __post_init__(self) -> None:
        load_optuna("ASHAScheduler")
        check_objective(self.metric, self.mode)
        check_count("grace_period", self.grace_period, 1)
        check_number("max_t", self.max_t, self.grace_period)
        check_count("reduction_factor", self.reduction_factor, 2)
        check_count("brackets", self.brackets, 1)

    def _begin(self, metric: str | None, mode: str | None) -> Schedule:
        return _Halving(self, *objective_of(self, metric, mode))


AsyncHyperBandScheduler = ASHAScheduler


class _Halving(Pruning):
    def __init__(self, settings: ASHAScheduler, metric: str, mode: str) -> None:
        pruner = load_optuna("ASHAScheduler").pruners.SuccessiveHalvingPruner
        shared = {"min_resource": settings.grace_period, "reduction_factor": settings.reduction_factor}
        pruners = [pruner(**shared, min_early_stopping_rate=bracket) for bracket in range(settings.brackets)]
        super().__init__(pruners, metric, mode)
        self._settings = settings

    def stops(self, trial: Trial, result: dict[str, Any]) -> bool:
        if (progress := progress_in(result, self._settings.time_attr)) is None:
            return False
        if progress >= self._settings.max_t:
            return self._settings.stop_last_trials
        return self.prunes(trial, int(progress), result)
