"""One trial of a sweep."""

import os
from typing import Any, NamedTuple

from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune._common.data import flatten, number_in, outline

__all__ = ["Trial"]


class _Saved(NamedTuple):
    results: int  # How many the trial had by then.
    result: dict[str, Any]  # The one that goes with it: another trial's, if it was copied from there.


class Trial:
    """One config, and what came of it.

    Attributes:
        trial_id: Unique within the sweep.
        config: Its config now. Only `PopulationBasedTraining` changes it.
        status: PENDING (not finished, and not running), RUNNING, PAUSED (by its scheduler), TERMINATED or
            ERROR.
        results: Each reported result. A retry forgets those that came after its checkpoint.
        devices: For each bundle, its node's "address" and its "gpu_ids".
        error: What the trial last failed with, if its status is ERROR.
        path: The trial's folder.
    """

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"

    def __init__(self, index: int, trial_id: str, config: dict[str, Any], draws: dict[str, Any]) -> None:
        self.trial_id = trial_id
        self.config = config
        self.trial_name = trial_id
        self.trainable_name = ""
        self.path = ""
        self.status = Trial.PENDING
        self.results: list[dict[str, Any]] = []
        self.devices: list[dict[str, Any]] = []
        self.error: Exception | None = None
        self.num_failures = 0
        self._index = index
        self._draws = draws
        self._first_config = config
        self._continues_from: dict[str, Any] = {}  # Its last result, or that of the checkpoint it starts at.
        self._checkpoints: dict[str, _Saved] = {}  # By folder name, oldest first.
        self._checkpoints_made = 0
        self._stopped_by: str | None = None
        self._died_at: float | None = None

    @property
    def last_result(self) -> dict[str, Any]:
        """The newest result, or an empty dict."""
        return self.results[-1] if self.results else {}

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The newest checkpoint."""
        newest = next(reversed(self._checkpoints), None)
        return None if newest is None else Checkpoint(os.path.join(self.path, newest))

    @property
    def local_path(self) -> str:
        """The same as `path`."""
        return self.path

    logdir = local_path

    @property
    def evaluated_params(self) -> dict[str, Any]:
        """The parts of the config that the search or the scheduler chose. A nested one is named "a/b"."""
        drawn = [f"{path}/".replace("~1", "/").replace("~0", "~") for path in self._draws]
        config = flatten(outline(self.config))
        first = config if self.config is self._first_config else flatten(outline(self._first_config))
        return {
            name: value
            for name, value in config.items()
            if any(f"{name}/".startswith(path) or path.startswith(f"{name}/") for path in drawn)
            or (first is not config and first.get(name) != value)
        }

    @property
    def experiment_tag(self) -> str:
        """A label such as "3_lr=0.1,depth=2"."""
        return f"{self._index}_" + ",".join(
            f"{name}={value}" for name, value in self.evaluated_params.items()
        )

    def is_finished(self) -> bool:
        """Whether it has ended for good."""
        return self.status in (Trial.TERMINATED, Trial.ERROR)

    def _values(self, metric: str) -> list[float]:
        return [value for result in self.results if (value := number_in(result, metric)) is not None]

    def _checkpointed(self) -> list[tuple[Checkpoint, dict[str, Any]]]:
        return [
            (Checkpoint(os.path.join(self.path, name)), saved.result)
            for name, saved in self._checkpoints.items()
        ]

    def __repr__(self) -> str:
        return self.trial_name
