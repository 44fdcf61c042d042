"""The median stopping rule."""

from dataclasses import InitVar, dataclass
from typing import Any

from aliquot.tune._common.checks import check_count, check_number, check_objective, objective_of, refuse
from aliquot.tune._common.optuna import load_optuna
from aliquot.tune.experiment import Trial
from aliquot.tune.schedulers._scheduler import Pruning, Schedule, Scheduler, progress_in

__all__ = ["MedianStoppingRule"]


@dataclass
class MedianStoppingRule(Scheduler):
    """Stop a trial whose best value is worse than the median of the completed trials at the same step.

    Args:
        time_attr: The reported value that measures progress, and numbers the steps. No two trials report
            at the same moment, so under "time_total_s" a step is a "training_iteration".
        metric: What to compare, by default the sweep's.
        mode: "min" or "max", by default the sweep's.
        grace_period: The progress before which no trial stops.
        min_samples_required: How many completed trials a median needs.
    """

    time_attr: str = "time_total_s"
    metric: str | None = None
    mode: str | None = None
    grace_period: float = 60.0
    min_samples_required: int = 3
    min_time_slice: InitVar[float] = 0
    hard_stop: InitVar[bool] = True

    def __post_init__(self, min_time_slice: float, hard_stop: bool) -> None:
        load_optuna("MedianStoppingRule")
        refuse("MedianStoppingRule", min_time_slice=min_time_slice)
        if not hard_stop:
            raise ValueError("MedianStoppingRule does not support hard_stop=False on aliquot. Leave it out.")
        check_objective(self.metric, self.mode)
        check_number("grace_period", self.grace_period, 0)
        check_count("min_samples_required", self.min_samples_required, 1)

    def _begin(self, metric: str | None, mode: str | None) -> Schedule:
        return _Median(self, *objective_of(self, metric, mode))


class _Median(Pruning):
    def __init__(self, settings: MedianStoppingRule, metric: str, mode: str) -> None:
        pruner, least = load_optuna("MedianStoppingRule").pruners.MedianPruner, settings.min_samples_required
        super().__init__([pruner(n_startup_trials=least, n_min_trials=least)], metric, mode)
        self._settings = settings

    def stops(self, trial: Trial, result: dict[str, Any]) -> bool:
        time_attr = self._settings.time_attr
        progress = progress_in(result, time_attr)
        step = progress_in(result, "training_iteration") if time_attr == "time_total_s" else progress
        if progress is None or step is None:
            return False
        return self.prunes(trial, int(step), result) and progress >= self._settings.grace_period
