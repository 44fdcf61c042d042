"""Callbacks that log each trial's results."""

import csv
import json
from pathlib import Path
from typing import Any

from aliquot.tune._common.data import as_data, flatten, outline
from aliquot.tune.callback import Callback
from aliquot.tune.experiment import Trial

__all__ = ["CSVLoggerCallback", "JsonLoggerCallback", "LoggerCallback"]


class LoggerCallback(Callback):
    """A `Callback` with the simpler hooks that a logger needs. Override the `log_` methods."""

    def log_trial_start(self, trial: Trial) -> None:
        """A trial starts, or starts again."""

    def log_trial_restore(self, trial: Trial) -> None:
        """The trial that has just started goes on from a checkpoint."""

    def log_trial_save(self, trial: Trial) -> None:
        """A trial's checkpoint has been stored."""

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        """A trial has reported."""

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        """A trial has ended for good."""

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_start(trial)

    def on_trial_restore(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_restore(trial)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_save(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self.log_trial_result(iteration, trial, result)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=False)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=True)


class JsonLoggerCallback(LoggerCallback):
    """Write `params.json`, and a line of `result.json` for each result, in each trial's folder."""

    def log_trial_start(self, trial: Trial) -> None:
        Path(trial.path, "params.json").write_text(json.dumps(outline(trial.config), indent=2))

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        with Path(trial.path, "result.json").open("a") as file:
            print(json.dumps(as_data({**result, "config": outline(result["config"])})), file=file)


class CSVLoggerCallback(LoggerCallback):
    """Write `progress.csv` in each trial's folder. Its columns are the metrics of the first result."""

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        row = flatten({name: value for name, value in result.items() if name != "config"})
        path = Path(trial.path, "progress.csv")
        with path.open("a+", newline="", encoding="utf-8", errors="backslashreplace") as file:
            file.seek(0)
            header = next(csv.reader(file), None)
            writer = csv.DictWriter(file, header or list(row), extrasaction="ignore")
            if not header:
                writer.writeheader()
            writer.writerow(row)
