"""A sweep's state, as the sum of its records. A running sweep and a restored one use the same code."""

import os
from pathlib import Path
from typing import Any

from aliquot.tune._storage import journal
from aliquot.tune._storage.journal import Record
from aliquot.tune.error import TuneError
from aliquot.tune.experiment.trial import Trial, _Saved

_TEXT = (str, type(None))
_FIELDS: dict[str, dict[str, Any]] = {
    "sweep": {"id": str, "seed": int, "trainable": str, "metric": _TEXT, "mode": _TEXT},
    "trial": {"trial": str, "index": int, "name": str, "folder": str, "config": dict, "draws": dict},
    "start": {"trial": str, "devices": list},
    "result": {"trial": str, "metrics": dict, "checkpoint": _TEXT},
    "checkpoint": {"trial": str, "checkpoint": str},
    "pause": {"trial": str},
    "exploit": {
        **{"trial": str, "source": str, "source_checkpoint": str},
        **{"checkpoint": str, "config": dict, "changes": dict},
    },
    "drop": {"trial": str, "checkpoint": str},
    "end": {"trial": str, "stopped_by": _TEXT},
    "error": {"trial": str, "traceback": str, "died": bool},
    "requeue": {"trial": str, "results_kept": int, "failures": int},
    "finish": {},
}


class History:
    def __init__(self, path: Path, header: Record) -> None:
        self.path = path
        self.id: str = header["id"]
        self.seed: int = header["seed"]
        self.metric: str | None = header["metric"]
        self.mode: str | None = header["mode"]
        self.trainable_name: str = header["trainable"]
        self.by_id: dict[str, Trial] = {}
        # Each config that a trial took over, the one that it was made from, and the changes, still packed.
        self.mutations: list[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = []
        self.finished = False
        self.last_time: float = header["time"]

    @classmethod
    def load(cls, path: Path) -> "History":
        (line, header), *records = journal.read(path)
        try:
            history = cls(path, _checked(header, ["sweep"]))
            for line, record in records:  # noqa: B007
                history.apply(_checked(record, list(_FIELDS)[1:]))
        except ValueError as error:
            raise journal.damaged(path, line, str(error)) from None
        history.interrupt()
        return history

    @property
    def trials(self) -> list[Trial]:
        return sorted(self.by_id.values(), key=lambda trial: trial._index)

    def interrupt(self) -> None:
        """Note that nothing runs any more."""
        for trial in self.by_id.values():
            if trial.status in (Trial.RUNNING, Trial.PAUSED):
                trial.status = Trial.PENDING

    def apply(self, record: Record) -> None:
        self.last_time, self.finished = record["time"], record["event"] == "finish"
        if record["event"] == "trial":
            self._add(record)
        elif record["event"] == "exploit":
            self._exploit(self._trial(record["trial"]), self._trial(record["source"]), record)
        elif not self.finished:
            _CHANGES[record["event"]](self._trial(record["trial"]), record)

    def _trial(self, trial_id: str) -> Trial:
        if trial_id not in self.by_id:
            raise ValueError(f"no earlier line introduces the trial {trial_id!r}")
        return self.by_id[trial_id]

    def _exploit(self, trial: Trial, source: Trial, record: Record) -> None:
        if (saved := source._checkpoints.get(record["source_checkpoint"])) is None:
            raise ValueError(f"{source} has no checkpoint {record['source_checkpoint']!r}")
        self.mutations.append((record["config"], source.config, record["changes"]))
        trial.config, name = record["config"], record["checkpoint"]
        trial._continues_from = {**saved.result, "trial_id": trial.trial_id, "checkpoint_dir_name": name}
        _add_checkpoint(trial, name)

    def _add(self, record: Record) -> None:
        stored = Trial(record["index"], record["trial"], record["config"], record["draws"])
        trial = self.by_id.setdefault(record["trial"], stored)  # A running sweep puts its own there first.
        trial.trial_name, trial.trainable_name = record["name"], self.trainable_name
        trial.path = os.path.join(self.path.parent, folder_name(record["folder"]))


def folder_name(name: Any) -> str:
    if not isinstance(name, str) or name in ("", ".", "..") or "/" in name or "\0" in name:
        raise ValueError(f"{name!r} is not the name of a single folder")
    return name


def _checked(record: Record, events: list[str]) -> Record:
    if record.get("event") not in events:
        raise ValueError(f"its event is {record.get('event')!r}, not one of {', '.join(events)}")
    for field, kind in {"time": (int, float), **_FIELDS[record["event"]]}.items():
        if field not in record:
            raise ValueError(f"it has no {field!r}")
        if not isinstance(record[field], kind):
            raise ValueError(f"its {field!r} cannot be {record[field]!r}")
    return record


def as_result(trial: Trial, metrics: dict[str, Any], checkpoint: str | None) -> dict[str, Any]:
    """Add to the stored metrics what every result has."""
    given = {"trial_id": trial.trial_id, "config": trial.config, "checkpoint_dir_name": checkpoint}
    return {**metrics, **{name: value for name, value in given.items() if name not in metrics}, "done": False}


def as_metrics(result: dict[str, Any], reported: dict[str, Any]) -> dict[str, Any]:
    """Undo `as_result`, of which `reported` was the argument."""
    added = {"trial_id", "config", "checkpoint_dir_name"} - reported.keys()
    kept = {"done": reported["done"]} if "done" in reported else {}
    return {name: value for name, value in result.items() if name not in {*added, "done"}} | kept


def _add_checkpoint(trial: Trial, name: str) -> None:
    trial._checkpoints[folder_name(name)] = _Saved(len(trial.results), trial._continues_from)
    number = name.rpartition("_")[2]  # A copy that a signal handler interrupted leaves a gap.
    trial._checkpoints_made = max(trial._checkpoints_made, int(number) if number.isdecimal() else 0) + 1


def _start(trial: Trial, record: Record) -> None:
    trial.status, trial.devices = Trial.RUNNING, record["devices"]


def _result(trial: Trial, record: Record) -> None:
    trial._continues_from = as_result(trial, record["metrics"], record["checkpoint"])
    trial.results.append(trial._continues_from)
    if record["checkpoint"] is not None:
        _add_checkpoint(trial, record["checkpoint"])


def _checkpoint(trial: Trial, record: Record) -> None:
    trial._continues_from["checkpoint_dir_name"] = record["checkpoint"]
    _add_checkpoint(trial, record["checkpoint"])


def _pause(trial: Trial, record: Record) -> None:
    trial.status = Trial.PAUSED


def _drop(trial: Trial, record: Record) -> None:
    trial._checkpoints.pop(record["checkpoint"], None)


def _end(trial: Trial, record: Record) -> None:
    trial.status, trial._stopped_by = Trial.TERMINATED, record["stopped_by"]
    if trial.results:
        trial.results[-1]["done"] = True


def _error(trial: Trial, record: Record) -> None:
    trial.status, trial.error = Trial.ERROR, TuneError(record["traceback"])
    trial.num_failures += 1
    trial._died_at = record["time"] if record["died"] else None


def _requeue(trial: Trial, record: Record) -> None:
    trial.status, trial.error, trial._died_at = Trial.PENDING, None, None
    trial.num_failures = record["failures"]
    del trial.results[(kept := record["results_kept"]) :]
    trial._checkpoints = {name: saved for name, saved in trial._checkpoints.items() if saved.results <= kept}
    trial._continues_from = trial._checkpointed()[-1][1] if trial._checkpoints else {}


_CHANGES = {
    "start": _start,
    "result": _result,
    "checkpoint": _checkpoint,
    "pause": _pause,
    "drop": _drop,
    "end": _end,
    "error": _error,
    "requeue": _requeue,
}
