"""One run of a trial, and the functions through which its code reports and learns about itself."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Mapping
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal

from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune._common.data import as_data

if TYPE_CHECKING:
    from aliquot.tune.execution.placement_groups import PlacementGroupFactory

DEFAULT_METRIC = "_metric"

Report = tuple[dict[str, Any], float, str | None]  # Metrics, seconds taken, the checkpoint's folder name.
Reply = Literal["go on", "save", "stop"]  # Only a class can be asked to save.


class TuneContext:
    """Facts about the running trial, from `tune.get_context()`. Outside a trial, each is None."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self._facts = facts

    def get_trial_id(self) -> str | None:
        """The trial's id, which is unique within its sweep."""
        return self._facts.get("id")

    def get_trial_name(self) -> str | None:
        """The trial's name, as `trial_name_creator` gave it."""
        return self._facts.get("name")

    def get_trial_dir(self) -> str | None:
        """The path of the trial's folder."""
        return self._facts.get("folder")

    def get_experiment_name(self) -> str | None:
        """The name of the sweep's folder."""
        return self._facts.get("experiment")

    def get_trial_resources(self) -> PlacementGroupFactory | None:
        """The bundles that the trial holds."""
        from aliquot.tune.execution.placement_groups import PlacementGroupFactory

        return PlacementGroupFactory(*self._facts["resources"]) if self._facts else None


class Session:
    """Passes reports from the trial's code to the thread that serves the driver, and replies back.

    A signal handler may report while the code that it interrupted waits for a reply. So the lock is
    re-entrant, and each report has a queue of its own for its reply.
    """

    current: Session | None = None

    def __init__(self, facts: dict[str, Any]) -> None:
        self.facts = facts
        self.takes_reports = False  # From `tune.report`: only while a function runs.
        self._reports: SimpleQueue[tuple[Report, SimpleQueue[Reply]] | None] = SimpleQueue()
        self._unanswered: SimpleQueue[Reply] = SimpleQueue()
        self._stopped = False
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._checkpoints = facts["checkpoints_made"]
        self._since = time.monotonic()

    def enter(self) -> None:
        Session.current, self._since = self, time.monotonic()

    def send(self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None) -> Reply:
        """Wait until the driver has stored the report."""
        if os.getpid() != self._pid:
            raise RuntimeError(
                "tune.report was called in a child of the trial. Report from the trial itself."
            )
        with self._lock:
            if self._stopped:
                return "stop"
            took = time.monotonic() - self._since
            replies: SimpleQueue[Reply] = SimpleQueue()
            report = as_data(metrics), took, self._store(checkpoint) if checkpoint else None
            self._reports.put((report, replies))
            reply = replies.get()
            self._since = time.monotonic()
            return reply

    def end(self) -> None:
        self.takes_reports = False
        self._reports.put(None)

    def next_report(self) -> Report | None:
        """None once the trial has ended."""
        if (entry := self._reports.get()) is None:
            return None
        report, self._unanswered = entry
        return report

    def reply(self, reply: Reply) -> None:
        self._stopped |= reply == "stop"
        self._unanswered.put(reply)

    def _store(self, checkpoint: Checkpoint) -> str:
        import shutil

        folder = self.facts["folder"]
        if not os.path.isdir(folder):
            raise RuntimeError(
                f"This node cannot see {folder}, so the checkpoint would be lost. "
                "Set storage_path to a folder that every node shares."
            )
        source = os.path.realpath(checkpoint.path)
        if os.path.commonpath([source, os.path.realpath(folder)]) == source:
            raise ValueError(
                f"The checkpoint {checkpoint.path} holds the trial's folder, into which it would be copied. "
                "Write the checkpoint to a folder of its own, such as a tempfile.TemporaryDirectory()."
            )
        name = checkpoint_name(self._checkpoints)
        self._checkpoints += 1
        target = os.path.join(folder, name)
        if source != os.path.realpath(target):
            shutil.rmtree(target, ignore_errors=True)  # What an interrupted attempt left, unrecorded.
            shutil.copytree(source, target)
        return name


def checkpoint_name(number: int) -> str:
    return f"checkpoint_{number:06d}"


def report(
    metrics: Mapping[str, Any] | None = None, *, checkpoint: Checkpoint | None = None, **more: Any
) -> None:
    """Record one result of a trial's function, as `report({"loss": 0.3})` or `report(loss=0.3)`.

    It returns once the result is stored. A thread or a signal handler of the trial may call it too.

    Args:
        metrics: The values, which are stored as JSON data.
        checkpoint: A folder to copy, from which the trial can go on.
        more: Further values.

    Raises:
        SystemExit: The trial is to stop or pause here.
    """
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"tune.report takes a dict or keywords, as in report(loss=0.3), not {metrics!r}.")
    if not isinstance(checkpoint, Checkpoint | None):
        raise TypeError(f"checkpoint must be a Checkpoint.from_directory(folder), not {checkpoint!r}.")
    if (session := Session.current) is None:
        warnings.warn("tune.report was called outside a trial, so nothing is recorded.", stacklevel=2)
    elif not session.takes_reports:
        warnings.warn(
            "tune.report was called outside a trial's function, so nothing is recorded. "
            "A Trainable reports by returning a dict from step().",
            stacklevel=2,
        )
    elif session.send({**(metrics or {}), **more}, checkpoint) == "stop":
        raise SystemExit(0)


def get_checkpoint() -> Checkpoint | None:
    """The checkpoint from which this trial should go on, or None if it starts from the beginning."""
    path = Session.current and Session.current.facts["checkpoint"]
    return Checkpoint(path) if path else None


def get_context() -> TuneContext:
    """The running trial's id, name, folder and resources."""
    return TuneContext(Session.current.facts if Session.current else {})
