"""Show a sweep as it runs: a live table on a terminal, and plain lines anywhere else."""

import sys
import time
from typing import Any

from aliquot.tune._config import RunConfig
from aliquot.tune._results import ranking
from aliquot.tune._results.wording import cause, devices, reported, say, state, summary, text, varied
from aliquot.tune._storage.history import History
from aliquot.tune.experiment import Trial
from aliquot.tune.progress_reporter import ProgressReporter, TuneReporterBase


def show(history: History, total: int | None, config: RunConfig) -> "Silent":
    verbose, reporter = 1 if config.verbose is None else config.verbose, config.progress_reporter
    # A reporter that is no table may do something other than print.
    if reporter and (verbose > 0 or not isinstance(reporter, TuneReporterBase)):
        return Reported(history, total, reporter)
    if verbose <= 0:
        return Silent(history, total)
    if sys.stdout.isatty():
        return LiveTable(history, total)
    return (EveryResult if verbose >= 2 else Lines)(history, total)


class Silent:
    def __init__(self, history: History, total: int | None) -> None:
        self.history, self.total = history, total

    def open(self) -> None: ...
    def refresh(self) -> None: ...
    def started(self, trial: Trial) -> None: ...
    def got_result(self, trial: Trial) -> None: ...
    def exploited(self, trial: Trial, source: Trial) -> None: ...
    def ended(self, trial: Trial) -> None: ...
    def failed(self, trial: Trial, error: Exception) -> None: ...
    def close(self) -> None: ...


class Reported(Silent):
    def __init__(self, history: History, total: int | None, reporter: ProgressReporter) -> None:
        super().__init__(history, total)
        self._reporter = reporter

    def open(self) -> None:
        metric, mode = self.history.metric, self.history.mode
        self._reporter.setup(start_time=time.time(), total_samples=self.total, metric=metric, mode=mode)

    def refresh(self, done: bool = False) -> None:
        if self._reporter.should_report(trials := self.history.trials, done=done):
            self._reporter.report(trials, done, f"Results go to {self.history.path}")

    def close(self) -> None:
        self.refresh(done=True)


class Lines(Silent):
    def open(self) -> None:
        say(f"Results go to {self.history.path}")

    def started(self, trial: Trial) -> None:
        say(f"{text(trial)} started on {devices(trial)}: {varied(trial)}".removesuffix(": "))

    def exploited(self, trial: Trial, source: Trial) -> None:
        say(f"{text(trial)} goes on from {text(source)}'s checkpoint: {varied(trial)}".removesuffix(": "))

    def ended(self, trial: Trial) -> None:
        line = f"{text(trial)} {state(trial)} at result {len(trial.results)}: {reported(trial)}"
        say(line.removesuffix(": "))

    def failed(self, trial: Trial, error: Exception) -> None:
        what = "failed" if trial.status == Trial.ERROR else "failed, and will be retried"
        say(f"{text(trial)} {what}: {cause(error)} (traceback in {text(trial.path)}/error.txt)")

    def close(self) -> None:
        say(self._summary())

    def _summary(self) -> str:
        return summary(self.history.trials, self.total, self.history.metric, self.history.mode)


class EveryResult(Lines):
    def got_result(self, trial: Trial) -> None:
        say(f"{text(trial)} result {len(trial.results)}: {reported(trial)}")


class LiveTable(Lines):
    def open(self) -> None:
        from rich.console import Console
        from rich.live import Live

        super().open()
        self._console = Console()
        self._live = Live(get_renderable=self._table, console=self._console, refresh_per_second=2)
        self._live.start()
        self._console.show_cursor()  # Hidden, it would stay so after a kill.

    def started(self, trial: Trial) -> None: ...
    def ended(self, trial: Trial) -> None: ...

    def close(self) -> None:
        self._live.stop()

    def _table(self) -> Any:
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text  # Unlike a string, a Text is never read as markup.

        metric, trials = self.history.metric, self._most_interesting()[: max(3, self._console.height - 6)]
        one_node = len({bundle["address"] for trial in trials for bundle in trial.devices}) == 1
        # Only a column with a ratio gives way in a narrow terminal, so the id and the devices stay whole.
        table = Table(box=None, pad_edge=False, expand=True)
        table.add_column("trial", max_width=24, no_wrap=True)
        for name in ("state", "devices", "results"):
            table.add_column(name, no_wrap=True)
        if metric:
            table.add_column(Text(f"best {text(metric)}"), max_width=12 + self._console.width // 10)
        else:
            table.add_column("last result", ratio=1, no_wrap=True)
        table.add_column("config", ratio=1, no_wrap=True)
        for trial in trials:
            label = trial.trial_id if trial.trial_name.endswith(trial.trial_id) else trial.trial_name
            where = devices(trial, with_node=not one_node)
            cells = label, state(trial), where, len(trial.results), self._score(trial), varied(trial)
            table.add_row(*(Text(text(cell), no_wrap=True) for cell in cells))
        return Group(table, Text(self._summary()))

    def _most_interesting(self) -> list[Trial]:
        """Running trials, then the best, then the rest."""
        trials, mode = self.history.trials, self.history.mode
        running = [trial for trial in trials if trial.status == Trial.RUNNING]
        return list(
            dict.fromkeys(
                [*running, *(ranking.ranked(trials, self._best_value, mode) if mode else []), *trials]
            )
        )

    def _best_value(self, trial: Trial) -> float | None:
        metric, mode = self.history.metric, self.history.mode
        return (
            next(iter(ranking.ranked(trial._values(metric), float, mode)), None) if metric and mode else None
        )

    def _score(self, trial: Trial) -> str:
        return reported(trial) if (value := self._best_value(trial)) is None else text(value)
