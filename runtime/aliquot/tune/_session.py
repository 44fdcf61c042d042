"""What runs in a trial's process. Keep its imports few: every trial pays for them."""

from __future__ import annotations

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune._data import as_data

if TYPE_CHECKING:
    from aliquot.tune.execution.placement_groups import PlacementGroupFactory

DEFAULT_METRIC = "_metric"
_SECONDS_TO_UNWIND = 10

Report = tuple[dict[str, Any], float, str | None]  # Metrics, seconds taken, the checkpoint's folder name.


class TuneContext:
    """Facts about the running trial. Outside a trial, each is None."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self._facts = facts

    def get_trial_id(self) -> str | None:
        return self._facts.get("id")

    def get_trial_name(self) -> str | None:
        return self._facts.get("name")

    def get_trial_dir(self) -> str | None:
        return self._facts.get("folder")

    def get_experiment_name(self) -> str | None:
        return self._facts.get("experiment")

    def get_trial_resources(self) -> PlacementGroupFactory | None:
        from aliquot.tune.execution.placement_groups import PlacementGroupFactory

        return PlacementGroupFactory(*self._facts["resources"]) if self._facts else None


class _Session:
    """Runs the user's function in a thread, which pauses at each report until the driver has stored it."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self.facts = facts
        self.reports: SimpleQueue[Report | Exception | None] = SimpleQueue()
        self.go_on: SimpleQueue[bool] = SimpleQueue()
        self.stopped = False
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._checkpoints = facts["checkpoints_made"]
        self._since = time.monotonic()

    def run(self, function: Callable[[Any], Any], config: Any) -> None:
        try:
            outcome = function(config)
            for item in outcome if isinstance(outcome, GeneratorType) else [outcome]:
                if item is not None:
                    self.report(_as_metrics(item), None)
        except SystemExit as exit:
            self._end(RuntimeError(f"The trial called sys.exit({exit.code!r}).") if exit.code else None)
        except Exception as error:
            self._end(error)
        except BaseException as error:  # Raised as it is, this would be taken for the driver's own.
            self._end(RuntimeError(f"The trial raised {error!r}.").with_traceback(error.__traceback__))
        else:
            self._end(None)

    def _end(self, error: Exception | None) -> None:
        try:
            sys.stdout.flush()  # The process is killed once the driver hears of the end.
            sys.stderr.flush()
        finally:
            self.reports.put(error)

    def report(self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "tune.report was called in a child of the trial. Report from the trial itself."
            )
        with self._lock:
            if not self.stopped:
                took = time.monotonic() - self._since
                self.reports.put((as_data(metrics), took, self._store(checkpoint) if checkpoint else None))
                self.stopped = not self.go_on.get()
                self._since = time.monotonic()
        if self.stopped:
            raise SystemExit(0)

    def _store(self, checkpoint: Checkpoint) -> str:
        import shutil

        folder, name = self.facts["folder"], f"checkpoint_{self._checkpoints:06d}"
        if not os.path.isdir(folder):
            raise RuntimeError(
                f"This node cannot see {folder}, so the checkpoint would be lost. "
                "Set storage_path to a folder that every node shares."
            )
        if (
            os.path.commonpath([source := os.path.realpath(checkpoint.path), os.path.realpath(folder)])
            == source
        ):
            raise ValueError(
                f"The checkpoint {checkpoint.path} holds the trial's folder, into which it would be copied. "
                "Write the checkpoint to a folder of its own, such as a tempfile.TemporaryDirectory()."
            )
        target = os.path.join(folder, name)
        if source != os.path.realpath(target):
            shutil.rmtree(target, ignore_errors=True)  # What an interrupted attempt left, unrecorded.
            shutil.copytree(source, target)
        self._checkpoints += 1
        return name


def _as_metrics(outcome: Any) -> Mapping[str, Any]:
    if isinstance(outcome, Mapping):
        return outcome
    if isinstance(as_data(outcome), int | float):
        return {DEFAULT_METRIC: outcome}
    raise TypeError(f"A trial may return or yield a dict of metrics or a number, not {type(outcome)}.")


_session: _Session | None = None


class TrialRunner:
    """The actor. `begin` and `resume` return the next report, or None when the function has returned."""

    def begin(self, function: Callable[[Any], Any], config: Any, facts: dict[str, Any]) -> Report | None:
        global _session
        _session = self._session = _Session(facts)
        if os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0" and os.path.isdir(facts["folder"]):
            sys.path[:] = map(os.path.abspath, sys.path)
            os.chdir(facts["folder"])
        self._thread = threading.Thread(
            target=_session.run, args=(function, config), name="trial", daemon=True
        )
        self._thread.start()
        return self._next_report()

    def resume(self) -> Report | None:
        self._session.go_on.put(True)
        return self._next_report()

    def stop(self) -> bool:
        """Let the function's `finally` blocks run. Return whether it ended in time."""
        self._session.go_on.put(False)
        self._thread.join(_SECONDS_TO_UNWIND)
        return not self._thread.is_alive() and self._next_report() is None

    def _next_report(self) -> Report | None:
        if isinstance(report := self._session.reports.get(), Exception):
            raise report
        return report


def report(
    metrics: Mapping[str, Any] | None = None, *, checkpoint: Checkpoint | None = None, **more: Any
) -> None:
    """Record one result, as `report({"loss": 0.3})` or `report(loss=0.3)`.

    Returns once the result is stored. If the trial is to stop here, raises `SystemExit` instead.
    """
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"tune.report takes a dict or keywords, as in report(loss=0.3), not {metrics!r}.")
    if not isinstance(checkpoint, Checkpoint | None):
        raise TypeError(f"checkpoint must be a Checkpoint.from_directory(folder), not {checkpoint!r}.")
    if _session is None:
        warnings.warn("tune.report was called outside a trial, so nothing is recorded.", stacklevel=2)
    else:
        _session.report({**(metrics or {}), **more}, checkpoint)


def get_checkpoint() -> Checkpoint | None:
    """The checkpoint from which this trial should go on, if it is being retried or restored."""
    path = _session and _session.facts["checkpoint"]
    return Checkpoint(path) if path else None


def get_context() -> TuneContext:
    """The running trial's id, name, folder and resources."""
    return TuneContext(_session.facts if _session else {})
