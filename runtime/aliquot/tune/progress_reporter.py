"""Reporters, which choose what a running sweep shows. Pass one as `progress_reporter=`."""

import html
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from aliquot.tune._common.checks import check_count, check_instance, check_number, check_objective
from aliquot.tune._common.data import flatten, number_in, outline
from aliquot.tune._results import ranking
from aliquot.tune._results.wording import cause, own_metrics, say, summary, text
from aliquot.tune.experiment import Trial

__all__ = ["CLIReporter", "JupyterNotebookReporter", "ProgressReporter", "TuneReporterBase"]

_Columns = Sequence[str] | Mapping[str, str]
_USUAL_METRICS = {"training_iteration": "iter", "time_total_s": "total time (s)"}
_ORDER = [Trial.RUNNING, Trial.PAUSED, Trial.PENDING, Trial.ERROR, Trial.TERMINATED]


class ProgressReporter:
    """Subclass this to show a sweep in your own way, in place of the usual output."""

    def setup(
        self,
        start_time: float | None = None,
        total_samples: int | None = None,
        metric: str | None = None,
        mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        """The sweep begins. `total_samples` is its number of trials, or None if that is not known."""

    def should_report(self, trials: list[Trial], done: bool = False) -> bool:
        """Whether to call `report` now. Asked after each event, twice a second at least, and when `done`."""
        raise NotImplementedError

    def report(self, trials: list[Trial], done: bool, *sys_info: str) -> None:
        """Show the trials that have started. `sys_info` is lines about the sweep as a whole."""
        raise NotImplementedError


class TuneReporterBase(ProgressReporter):
    """A table of the trials. `CLIReporter` and `JupyterNotebookReporter` take these arguments.

    Args:
        metric_columns: The metrics to show, or a dict from each to its heading. A nested one is "a/b". By
            default, the iteration, the time and the first `infer_limit` numbers that trials report.
        parameter_columns: Likewise for the config. By default, the values that the search chose.
        total_samples: The number of trials, by default the sweep's.
        max_progress_rows: The most trials in a table but the last.
        max_error_rows: The most errors below a table but the last.
        max_column_length: Where longer values are cut.
        max_report_frequency: The least seconds between two tables.
        infer_limit: See `metric_columns`.
        print_intermediate_tables: False shows only a summary until the end.
        metric: What names the best trial, by default the sweep's.
        mode: "min" or "max", by default the sweep's.
        sort_by_metric: Whether the best trials come first, instead of the running ones.
    """

    def __init__(
        self,
        *,
        metric_columns: _Columns | None = None,
        parameter_columns: _Columns | None = None,
        total_samples: int | None = None,
        max_progress_rows: int = 20,
        max_error_rows: int = 20,
        max_column_length: int = 20,
        max_report_frequency: float = 5,
        infer_limit: int = 3,
        print_intermediate_tables: bool | None = None,
        metric: str | None = None,
        mode: str | None = None,
        sort_by_metric: bool = False,
    ) -> None:
        check_objective(metric, mode)
        check_count("max_progress_rows", max_progress_rows, 0)
        check_count("max_error_rows", max_error_rows, 0)
        check_count("max_column_length", max_column_length, 4)
        check_count("infer_limit", infer_limit, 0)
        check_number("max_report_frequency", max_report_frequency, 0)
        self._metric_columns = _headings("metric_columns", metric_columns) or dict(_USUAL_METRICS)
        self._parameter_columns = _headings("parameter_columns", parameter_columns)
        self._infer_limit = 0 if metric_columns else infer_limit
        self._most_rows, self._most_errors = max_progress_rows, max_error_rows
        self._cell_length, self._seconds_between = max_column_length, max_report_frequency
        self._tables_while_running, self._sorts = print_intermediate_tables is not False, sort_by_metric
        self._given = total_samples, metric, mode
        TuneReporterBase.setup(self)

    def setup(
        self,
        start_time: float | None = None,
        total_samples: int | None = None,
        metric: str | None = None,
        mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        own_total, own_metric, own_mode = self._given
        self._total, self._metric, self._mode = (
            own_total or total_samples,
            own_metric or metric,
            own_mode or mode,
        )
        self._start_time, self._reported_at = start_time or time.time(), -math.inf

    def add_metric_column(self, metric: str, representation: str | None = None) -> None:
        """Show this metric too, under its name or the given heading. No further metrics are inferred."""
        _add_column(self._metric_columns, metric, representation)
        self._infer_limit = 0

    def add_parameter_column(self, parameter: str, representation: str | None = None) -> None:
        """Show this value of the config, under its name or the given heading."""
        _add_column(self._parameter_columns, parameter, representation)

    def should_report(self, trials: list[Trial], done: bool = False) -> bool:
        if is_due := time.monotonic() - self._reported_at >= self._seconds_between:
            self._reported_at = time.monotonic()
        return is_due or done

    def _contents(
        self, trials: list[Trial], done: bool, sys_info: Sequence[str]
    ) -> tuple[list[str], list[list[str]], list[str]]:
        """The lines above the table, its rows with the headings first, and the lines below it."""
        above = [f"== Status after {time.time() - self._start_time:.0f} s ==", *sys_info]
        above.append(summary(trials, self._total, self._metric, self._mode))
        errors = [f"{text(trial)} failed: {cause(trial.error)}" for trial in trials if trial.error]
        below = errors if done else errors[: self._most_errors]
        if not trials or not (done or self._tables_while_running):
            return above, [], below
        shown = self._ordered(trials)[: None if done else self._most_rows]
        if len(shown) < len(trials):
            below.insert(0, f"{len(trials) - len(shown)} more trials are not shown.")
        return above, self._rows(shown), below

    def _ordered(self, trials: list[Trial]) -> list[Trial]:
        metric, mode, best = self._metric, self._mode, []
        if self._sorts and metric and mode:
            best = ranking.ranked(trials, lambda trial: number_in(trial.last_result, metric), mode)
        return list(dict.fromkeys([*best, *sorted(trials, key=lambda trial: _ORDER.index(trial.status))]))

    def _rows(self, trials: list[Trial]) -> list[list[str]]:
        chosen = {name: name for trial in trials for name in trial.evaluated_params}
        parameters = self._parameter_columns or chosen
        numbers = {
            name: name
            for trial in trials
            for name, value in own_metrics(trial).items()
            if isinstance(value, int | float)
        }
        metrics = self._metric_columns | dict(list(numbers.items())[: self._infer_limit])
        rows = [["Trial name", "status", *map(text, [*parameters.values(), *metrics.values()])]]
        for trial in trials:
            config = outline(trial.config)
            config, result = config | flatten(config), flatten(trial.last_result)
            cells = [config.get(name, "") for name in parameters] + [result.get(name, "") for name in metrics]
            rows.append([text(trial), trial.status, *(self._cut(text(cell)) for cell in cells)])
        return rows

    def _cut(self, cell: str) -> str:
        return cell if len(cell) <= self._cell_length else f"...{cell[3 - self._cell_length :]}"


class CLIReporter(TuneReporterBase):
    """Print a table of the trials every few seconds: `CLIReporter(metric_columns=["loss"])`."""

    def report(self, trials: list[Trial], done: bool, *sys_info: str) -> None:
        above, rows, below = self._contents(trials, done, sys_info)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        say("\n".join([*above, *table, *below, ""]))


class JupyterNotebookReporter(TuneReporterBase):
    """Show a table of the trials in a notebook's cell.

    Args:
        overwrite: Whether each table replaces the last.
        options: Those of `TuneReporterBase`.
    """

    def __init__(self, *, overwrite: bool = True, **options: Any) -> None:
        super().__init__(**options)
        self._overwrite = overwrite
        self._output: Any = None

    def report(self, trials: list[Trial], done: bool, *sys_info: str) -> None:
        from IPython.display import HTML, display

        above, rows, below = self._contents(trials, done, sys_info)
        table = "".join(f"<tr>{_tagged('td' if at else 'th', row)}</tr>" for at, row in enumerate(rows))
        page = HTML(f"{_tagged('p', above)}<table>{table}</table>{_tagged('p', below)}")
        if self._output is None:
            self._output = display(page, display_id=True)
        else:
            self._output.update(page)
        if done or not self._overwrite:
            self._output = None


def _tagged(tag: str, texts: list[str]) -> str:
    return "".join(f"<{tag}>{html.escape(each)}</{tag}>" for each in texts)


def _headings(name: str, columns: _Columns | None) -> dict[str, str]:
    check_instance(name, columns, list | tuple | Mapping, "a list of names, or a dict from name to heading")
    return dict(columns) if isinstance(columns, Mapping) else {each: each for each in columns or ()}


def _add_column(columns: dict[str, str], name: str, heading: str | None) -> None:
    if name in columns:
        raise ValueError(f"The table already has a column for {name!r}.")
    columns[name] = heading or name
