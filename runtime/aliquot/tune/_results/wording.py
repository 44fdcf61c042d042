"""Trials in words, for the terminal. Whatever a user's value holds, it stays on one line of plain text."""

import sys
from collections import Counter
from typing import Any

from aliquot.tune._common.data import flatten
from aliquot.tune._results import ranking
from aliquot.tune.experiment import Trial

_AUTOMATIC = {"trial_id", "config", "checkpoint_dir_name", "done", "timestamp", "training_iteration"}
_AUTOMATIC |= {"time_this_iter_s", "time_total_s", "iterations_since_restore", "should_checkpoint"}


def say(lines: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # A label must not end a sweep.
    print(lines.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def text(value: Any) -> str:
    shown = f"{value:.5g}" if isinstance(value, float) else str(value)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown[:200])


def pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{text(name)}={text(value)}" for name, value in values.items())


def varied(trial: Trial) -> str:
    return pairs(trial.evaluated_params)


def own_metrics(trial: Trial) -> dict[str, Any]:
    """Its last result, without what every result has."""
    return flatten({name: value for name, value in trial.last_result.items() if name not in _AUTOMATIC})


def reported(trial: Trial) -> str:
    return pairs(own_metrics(trial))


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


def cause(error: Exception) -> str:
    return text(str(error).strip().rpartition("\n")[2])


def summary(trials: list[Trial], total: int | None, metric: str | None, mode: str | None) -> str:
    counts = Counter(map(state, trials))
    counts["pending"] += (total or len(trials)) - len(trials)
    line = f"Trials: {', '.join(f'{n} {name}' for name, n in counts.items() if n > 0) or 'none'}."
    if metric and mode and (best := ranking.best_trial(trials, metric, mode, "last", finite=True)):
        line += f" Best {text(metric)}: {text(best._values(metric)[-1])}, from {text(best)} ({varied(best)})"
    return line
