"""Show a sweep as it runs: a live table on a terminal, and plain lines anywhere else."""

import sys
from collections import Counter
from typing import Any

from aliquot.tune import _ranking
from aliquot.tune._data import flatten, outline
from aliquot.tune._history import History
from aliquot.tune.experiment import Trial

_AUTOMATIC = {"trial_id", "config", "checkpoint_dir_name", "done", "timestamp", "training_iteration"}
_AUTOMATIC |= {"time_this_iter_s", "time_total_s"}


def show(history: History, total: int | None, verbose: int | None) -> "Silent":
    if verbose is not None and verbose <= 0:
        return Silent(history, total)
    if sys.stdout.isatty():
        return LiveTable(history, total)
    return (EveryResult if verbose and verbose >= 2 else Lines)(history, total)


def text(value: Any) -> str:
    """One line with no control characters, whatever the user's value holds."""
    shown = f"{value:.5g}" if isinstance(value, float) else str(value)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown[:200])


def pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{text(name)}={text(value)}" for name, value in flatten(values).items())


def varied(trial: Trial) -> str:
    """The parts of the config that the search chose."""
    drawn = [f"{path}/".replace("~1", "/").replace("~0", "~") for path in trial._draws]
    config = flatten(outline(trial.config)).items()
    return pairs(
        {k: v for k, v in config if any(f"{k}/".startswith(p) or p.startswith(f"{k}/") for p in drawn)}
    )


def reported(trial: Trial) -> str:
    return pairs({name: value for name, value in trial.last_result.items() if name not in _AUTOMATIC})


def devices(trial: Trial, with_node: bool = True) -> str:
    by_node: dict[str, dict[str, None]] = {}
    for bundle in trial.devices:
        by_node.setdefault(bundle["address"], {}).update(dict.fromkeys(map(str, bundle["gpu_ids"])))
    if not with_node:
        return text("; ".join(f"GPU {','.join(ids)}" if ids else "CPU" for ids in by_node.values()))
    return text("; ".join(f"{node} GPU {','.join(ids)}" if ids else node for node, ids in by_node.items()))


def state(trial: Trial) -> str:
    if trial.status == Trial.TERMINATED:
        return "stopped" if trial._stopped_by else "done"
    return "failed" if trial.status == Trial.ERROR else trial.status.lower()


class Silent:
    def __init__(self, history: History, total: int | None) -> None:
        self.history, self.total = history, total

    def open(self) -> None: ...
    def started(self, trial: Trial) -> None: ...
    def got_result(self, trial: Trial) -> None: ...
    def ended(self, trial: Trial) -> None: ...
    def failed(self, trial: Trial, error: Exception) -> None: ...
    def close(self) -> None: ...

    def counts(self) -> str:
        trials = self.history.trials
        counts = Counter(map(state, trials))
        counts["pending"] += (self.total or len(trials)) - len(trials)
        return ", ".join(f"{count} {name}" for name, count in counts.items() if count > 0) or "none"

    def best(self) -> str:
        metric, mode = self.history.metric, self.history.mode
        best = metric and mode and _ranking.best_trial(self.history.trials, metric, mode, "last", finite=True)
        if not (metric and best):
            return ""
        return f"Best {text(metric)}: {text(best._values(metric)[-1])}, from {text(best)} ({varied(best)})"


class Lines(Silent):
    def say(self, line: str) -> None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # A label must not end a sweep.
        print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def open(self) -> None:
        self.say(f"Results go to {self.history.path}")

    def started(self, trial: Trial) -> None:
        self.say(f"{text(trial)} started on {devices(trial)}: {varied(trial)}".removesuffix(": "))

    def ended(self, trial: Trial) -> None:
        self.say(
            f"{text(trial)} {state(trial)} at result {len(trial.results)}: {reported(trial)}".removesuffix(
                ": "
            )
        )

    def failed(self, trial: Trial, error: Exception) -> None:
        cause = text(str(error).strip().rpartition("\n")[2])
        what = "failed" if trial.status == Trial.ERROR else "failed, and will be retried"
        self.say(f"{text(trial)} {what}: {cause} (traceback in {text(trial.path)}/error.txt)")

    def close(self) -> None:
        self.say(f"Trials: {self.counts()}. {self.best()}".strip())


class EveryResult(Lines):
    def got_result(self, trial: Trial) -> None:
        self.say(f"{text(trial)} result {len(trial.results)}: {reported(trial)}")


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
        return Group(table, Text(f"Trials: {self.counts()}. {self.best()}"))

    def _most_interesting(self) -> list[Trial]:
        """Running trials, then the best, then the rest."""
        trials, mode = self.history.trials, self.history.mode
        running = [trial for trial in trials if trial.status == Trial.RUNNING]
        return list(
            dict.fromkeys(
                [*running, *(_ranking.ranked(trials, self._best_value, mode) if mode else []), *trials]
            )
        )

    def _best_value(self, trial: Trial) -> float | None:
        metric, mode = self.history.metric, self.history.mode
        return (
            next(iter(_ranking.ranked(trial._values(metric), float, mode)), None) if metric and mode else None
        )

    def _score(self, trial: Trial) -> str:
        return reported(trial) if (value := self._best_value(trial)) is None else text(value)
