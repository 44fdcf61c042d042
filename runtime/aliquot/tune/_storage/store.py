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

from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune._common.data import outline
from aliquot.tune._storage import settings
from aliquot.tune._storage.history import History
from aliquot.tune._storage.journal import FORMAT, VERSION, Journal, Record
from aliquot.tune._trial.session import checkpoint_name
from aliquot.tune.error import TuneError
from aliquot.tune.experiment import Trial


def record(event: str, trial: Trial | None = None, **fields: Any) -> Record:
    about = {} if trial is None else {"trial": trial.trial_id}
    return {"event": event, **about, **fields, "time": round(time.time(), 3)}


def requeue(trial: Trial, failures: int, from_start: bool = False) -> Record:
    """The record that takes a trial back to the newest of its checkpoints that is still on disk."""
    usable = [name for name in trial._checkpoints if os.path.isdir(os.path.join(trial.path, name))]
    kept = 0 if from_start or not usable else trial._checkpoints[usable[-1]].results
    return record("requeue", trial, results_kept=kept, failures=failures)


def new_header(trainable: str, metric: str | None, mode: str | None, seed: int) -> Record:
    fields = {
        "id": secrets.token_hex(3),
        "trainable": trainable,
        "metric": metric,
        "mode": mode,
        "seed": seed,
    }
    return {"format": FORMAT, "version": VERSION, **record("sweep", None, **fields)}


class Store:
    def __init__(self, journal: Journal, history: History) -> None:
        self._journal, self.history = journal, history

    @classmethod
    def create(cls, path: Path, header: Record, packed: bytes) -> "Store":
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            _set_aside(path)
        settings.path_for(path, header["id"]).write_bytes(packed)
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
            journal.upgrade()
            on_failure.pop_all()
        return cls(journal, history)

    def close(self) -> None:
        self.history.interrupt()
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
        values = {"config": outline(trial.config), "draws": settings.pack_draws(trial._draws)}
        self.write(record("trial", trial, **names, **values))

    def exploit(self, trial: Trial, source: Trial, config: dict[str, Any]) -> None:
        """Give the trial this config, and a copy of the source's checkpoint, which may soon be dropped."""
        original, name = next(reversed(source._checkpoints)), checkpoint_name(trial._checkpoints_made)
        shutil.rmtree(os.path.join(trial.path, name), ignore_errors=True)
        shutil.copytree(os.path.join(source.path, original), os.path.join(trial.path, name))
        origin = {"source": source.trial_id, "source_checkpoint": original}
        values = {"config": outline(config), "changes": settings.pack_changes(source.config, config)}
        self.write(record("exploit", trial, **origin, checkpoint=name, **values))
        trial.config.clear()  # In place, because the history refers to it.
        trial.config.update(config)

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
