"""What `tune.run` returns."""

import os
from typing import Any

from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune._common.checks import check_objective
from aliquot.tune._results import frames, ranking
from aliquot.tune._storage import journal
from aliquot.tune._storage.history import History
from aliquot.tune.experiment import Trial

__all__ = ["ExperimentAnalysis"]


class ExperimentAnalysis:
    """A sweep's trials, and the best of them.

    `ExperimentAnalysis(folder)` reads a stored sweep, even one that is running, and unpickles nothing. So a
    tuple in a config comes back as a list, and an object as its text.
    """

    def __init__(
        self,
        experiment_checkpoint_path: str | os.PathLike[str] | History,
        *,
        default_metric: str | None = None,
        default_mode: str | None = None,
    ) -> None:
        check_objective(default_metric, default_mode)
        source = experiment_checkpoint_path
        self._history = source if isinstance(source, History) else History.load(journal.locate(source))
        self.default_metric = default_metric or self._history.metric
        self.default_mode = default_mode or self._history.mode
        self.trials = self._history.trials
        self.experiment_path = str(self._history.path.parent)

    def _objective(self, metric: str | None, mode: str | None) -> tuple[str, str]:
        return ranking.objective(self._history, metric or self.default_metric, mode or self.default_mode)

    def get_best_trial(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Trial | None:
        """The best trial, or None if none has a value. The arguments are `ResultGrid.get_best_result`'s."""
        return ranking.best_trial(self.trials, *self._objective(metric, mode), scope, filter_nan_and_inf)

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> dict[str, Any] | None:
        """The config of `get_best_trial`, or None."""
        best = self.get_best_trial(metric, mode, scope)
        return None if best is None else best.config

    def get_best_checkpoint(
        self, trial: Trial, metric: str | None = None, mode: str | None = None
    ) -> Checkpoint | None:
        """The trial's checkpoint with the best value of the metric, or None if none has one."""
        return next(
            iter(ranking.ranked_checkpoints(trial._checkpointed(), *self._objective(metric, mode))), None
        )

    def get_last_checkpoint(self, trial: Trial | None = None) -> Checkpoint | None:
        """The newest checkpoint of this trial, or of the best."""
        return (trial or self.best_trial).checkpoint

    def get_all_configs(self) -> dict[str, dict[str, Any]]:
        """By the trial's folder."""
        return {trial.path: trial.config for trial in self.trials}

    @property
    def best_trial(self) -> Trial:
        """By the sweep's metric and mode. Raises `RuntimeError` if no trial has a finite value."""
        if (best := self.get_best_trial()) is None:
            raise RuntimeError(ranking.why_no_best(self.trials, self._objective(None, None)[0]))
        return best

    @property
    def best_config(self) -> dict[str, Any]:
        """The best trial's config."""
        return self.best_trial.config

    @property
    def best_result(self) -> dict[str, Any]:
        """The best trial's last result."""
        return self.best_trial.last_result

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        """The best trial's best checkpoint."""
        return self.get_best_checkpoint(self.best_trial)

    @property
    def best_dataframe(self) -> Any:
        """A pandas DataFrame of the best trial's results."""
        return frames.frame(self.best_trial.results)

    @property
    def results(self) -> dict[str, dict[str, Any]]:
        """Each trial's last result, by its id."""
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> Any:
        """A pandas DataFrame of each trial's last result, indexed by its id."""
        frame = self.dataframe()
        return frame.set_index("trial_id") if self.trials else frame

    @property
    def trial_dataframes(self) -> dict[str, Any]:
        """A DataFrame of each trial's results, by its id."""
        return {trial.trial_id: frames.frame(trial.results) for trial in self.trials}

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> Any:
        """A pandas DataFrame of each trial's last result, or of its best by the given metric and mode."""
        return frames.frame_of_trials(
            self._history, *(self._objective(metric, mode) if metric or mode else (None, None))
        )
