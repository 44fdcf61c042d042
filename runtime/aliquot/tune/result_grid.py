"""What `Tuner.fit` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune._common.checks import check_objective
from aliquot.tune._results import frames, ranking
from aliquot.tune._storage.history import History
from aliquot.tune.experiment import Trial

__all__ = ["Result", "ResultGrid"]


@dataclass(frozen=True)
class Result:
    """What came of one trial.

    Attributes:
        metrics: Its last result.
        checkpoint: Its newest checkpoint.
        error: What it failed with. In a sweep read from disk, a `TuneError` with the traceback as its text.
        path: Its folder.
        best_checkpoints: Each checkpoint that was kept, with the result that came with it.
    """

    config: dict[str, Any]
    metrics: dict[str, Any]
    checkpoint: Checkpoint | None
    error: Exception | None
    path: str
    best_checkpoints: list[tuple[Checkpoint, dict[str, Any]]] = field(repr=False)
    _results: list[dict[str, Any]] = field(repr=False)

    @property
    def metrics_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each result."""
        return frames.frame(self._results)

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint:
        """The kept checkpoint with the best value of the metric. Raises `RuntimeError` if none has one."""
        check_objective(metric, mode)
        for checkpoint in ranking.ranked_checkpoints(self.best_checkpoints, metric, mode):
            return checkpoint
        raise RuntimeError(f"The trial in {self.path} reported no checkpoint with a number as {metric!r}.")


def _result_of(trial: Trial) -> Result:
    kept = trial._checkpointed()
    return Result(
        trial.config, trial.last_result, trial.checkpoint, trial.error, trial.path, kept, trial.results
    )


class ResultGrid(Sequence[Result]):
    """A `Result` for each trial that has started, in the order of the search."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._results = [_result_of(trial) for trial in history.trials]

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: Any) -> Any:
        return self._results[index]

    @property
    def experiment_path(self) -> str:
        """The folder to give to `Tuner.restore`."""
        return str(self._history.path.parent)

    @property
    def errors(self) -> list[Exception]:
        """What each failed trial failed with."""
        return [result.error for result in self if result.error is not None]

    @property
    def num_errors(self) -> int:
        """How many trials failed."""
        return len(self.errors)

    @property
    def num_terminated(self) -> int:
        """How many trials ended without an error."""
        return sum(trial.status == Trial.TERMINATED for trial in self._history.trials)

    def get_best_result(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Result:
        """The best trial's result.

        Args:
            metric: By default, the sweep's.
            mode: "min" or "max", by default the sweep's.
            scope: Which of a trial's values counts: "last", "all" (its best), "avg", "last-5-avg" or
                "last-10-avg".
            filter_nan_and_inf: False lets an infinite value win. NaN never does.
        """
        metric, mode = ranking.objective(self._history, metric, mode)
        trials = self._history.trials
        if (best := ranking.best_trial(trials, metric, mode, scope, filter_nan_and_inf)) is None:
            raise RuntimeError(ranking.why_no_best(trials, metric))
        return self._results[trials.index(best)]

    def get_dataframe(self, filter_metric: str | None = None, filter_mode: str | None = None) -> Any:
        """A pandas DataFrame of each trial's last result, or of its best by the given metric and mode."""
        return frames.frame_of_trials(self._history, filter_metric, filter_mode)

    def __repr__(self) -> str:
        return f"<ResultGrid of {len(self)} trials, {self.num_errors} failed, in {self.experiment_path}>"
