"""One trial of a sweep."""

import os
from typing import Any

from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune._data import number_in

__all__ = ["Trial"]


class Trial:
    """One config, and what came of it.

    Attributes:
        status: PENDING (not finished, and not running), RUNNING, TERMINATED or ERROR.
        results: Each reported result. A retry forgets those that came after its checkpoint.
        devices: For each bundle, its node's "address" and its "gpu_ids".
        error: What the trial last failed with, if its status is ERROR.
        path: The trial's folder.
    """

    PENDING = "PENDING"
    RUNNING = "RUNNING"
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
        self._checkpoints: dict[str, int] = {}  # By folder name, oldest first: the position of its result.
        self._checkpoints_made = 0
        self._stopped_by: str | None = None
        self._died_at: float | None = None

    @property
    def last_result(self) -> dict[str, Any]:
        return self.results[-1] if self.results else {}

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The newest checkpoint."""
        return self._checkpointed()[-1][0] if self._checkpoints else None

    @property
    def local_path(self) -> str:
        return self.path

    def is_finished(self) -> bool:
        return self.status in (Trial.TERMINATED, Trial.ERROR)

    def _values(self, metric: str) -> list[float]:
        return [value for result in self.results if (value := number_in(result, metric)) is not None]

    def _checkpointed(self) -> list[tuple[Checkpoint, dict[str, Any]]]:
        return [
            (Checkpoint(os.path.join(self.path, name)), self.results[at])
            for name, at in self._checkpoints.items()
        ]

    def __repr__(self) -> str:
        return self.trial_name
