"""Results as pandas DataFrames."""

from collections.abc import Iterable
from typing import Any

from aliquot.tune._common.checks import import_extra
from aliquot.tune._common.data import flatten
from aliquot.tune._results import ranking
from aliquot.tune._storage.history import History


def frame(results: Iterable[dict[str, Any]]) -> Any:
    return import_extra("pandas", "A DataFrame of results").DataFrame([flatten(result) for result in results])


def frame_of_trials(history: History, metric: str | None, mode: str | None) -> Any:
    """A row for each trial: its best result if a metric or mode is given, and otherwise its last."""
    objective = ranking.objective(history, metric, mode) if metric or mode else None
    return frame(
        {
            **(ranking.best_result(trial, *objective) if objective else trial.last_result),
            **{"trial_id": trial.trial_id, "config": trial.config, "logdir": trial.path},
        }
        for trial in history.trials
    )
