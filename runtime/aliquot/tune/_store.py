"""A sweep's folder. Every change is written as a record first, and applied to the history second."""

import contextlib
import os
import secrets
import shutil
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aliquot.tune import _journal, _settings
from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune._data import outline
from aliquot.tune._history import History
from aliquot.tune._journal import Journal, Record
from aliquot.tune.error import TuneError
from aliquot.tune.experiment import Trial


def record(event: str, trial: Trial | None = None, **fields: Any) -> Record:
    about = {} if trial is None else {"trial": trial.trial_id}
    return {"event": event, **about, **fields, "time": round(time.time(), 3)}


def requeue(trial: Trial, failures: int, from_start: bool = False) -> Record:
    """The record that takes a trial back to the newest of its checkpoints that is still on disk."""
    usable = [at for name, at in trial._checkpoints.items() if os.path.isdir(os.path.join(trial.path, name))]
    kept = 0 if from_start or not usable else usable[-1] + 1
    return record("requeue", trial, results_kept=kept, failures=failures)


def new_header(trainable: str, metric: str | None, mode: str | None, seed: int) -> Record:
    fields = {
        "id": secrets.token_hex(3),
        "trainable": trainable,
        "metric": metric,
        "mode": mode,
        "seed": seed,
    }
    return {"format": _journal.FORMAT, "version": _journal.VERSION, **record("sweep", None, **fields)}


class Store:
    def __init__(self, journal: Journal, history: History) -> None:
        self._journal, self.history = journal, history

    @classmethod
    def create(cls, path: Path, header: Record, settings: bytes) -> "Store":
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            _set_aside(path)
        _settings.path_for(path, header["id"]).write_bytes(settings)
        journal = Journal(path)
        journal.append(header)
        return cls(journal, History(path, header))

    @classmethod
    def reopen(cls, path: Path) -> "Store":
        with contextlib.ExitStack() as on_failure:
            journal = Journal(path)
            on_failure.callback(journal.close)
            history = History.load(path)
            journal.mend()
            on_failure.pop_all()
        return cls(journal, history)

    def close(self) -> None:
        self.history.pause()
        self._journal.close()

    def write(self, *records: Record) -> None:
        self._journal.append(*records)
        for each in records:
            self.history.apply(each)

    def admit(self, trial: Trial) -> None:
        """Make a trial part of the sweep, with a folder of its own, unless it already is."""
        os.makedirs(trial.path, exist_ok=True)
        if trial.trial_id in self.history.by_id:
            return
        self.history.by_id[trial.trial_id] = trial
        names = {"index": trial._index, "name": trial.trial_name, "folder": os.path.basename(trial.path)}
        values = {"config": outline(trial.config), "draws": _settings.pack_draws(trial._draws)}
        self.write(record("trial", trial, **names, **values))

    def drop(self, trial: Trial, checkpoints: Sequence[Checkpoint]) -> None:
        for checkpoint in checkpoints:
            self.write(record("drop", trial, checkpoint=os.path.basename(checkpoint.path)))
            shutil.rmtree(checkpoint.path, ignore_errors=True)


def _set_aside(path: Path) -> None:
    with contextlib.closing(Journal(path)):  # Refuses if that sweep is still running.
        try:
            label = History.load(path).id
        except TuneError:
            label = f"unreadable-{secrets.token_hex(3)}"
        aside = path.rename(path.with_name(f"results-{label}.jsonl"))
    warnings.warn(
        f"{path.parent} already held a sweep, whose results are now in {aside.name}. "
        "To go on with a sweep instead of starting anew, use Tuner.restore.",
        stacklevel=1,
    )
