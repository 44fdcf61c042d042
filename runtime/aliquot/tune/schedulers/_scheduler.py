"""What the driver asks of a scheduler, and the link to Optuna's pruners."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from aliquot.tune._common.data import number_in
from aliquot.tune._common.optuna import load_optuna, new_study
from aliquot.tune.experiment import Trial


class Exploit(NamedTuple):
    """A paused trial is to go on from another's checkpoint, with a new config."""

    trial: Trial
    source: Trial
    config: dict[str, Any]
    is_announced: bool


class Schedule:
    """One sweep's decisions to stop or pause trials. This one lets every trial run to its end."""

    def enrol(self, trials: Sequence[Trial]) -> None:
        """Learn of every trial that is to run, if the scheduler `_needs_population`."""

    def stops(self, trial: Trial, result: dict[str, Any]) -> bool:
        return False

    def is_due(self, trial: Trial, result: dict[str, Any]) -> bool:
        """Whether `pauses` will want a checkpoint of this result."""
        return False

    def pauses(self, trial: Trial, others_wait: bool) -> bool:
        """Whether the trial gives up its slot after its last result, to go on later from a checkpoint."""
        return False

    def holds_back(self, trial: Trial) -> bool:
        """Whether a paused trial must not go on yet."""
        return False

    def take_exploits(self) -> list[Exploit]:
        """Asked after each pause and each end."""
        return []

    def finished(self, trial: Trial) -> None:
        """Learn from a trial that has ended for good."""


class Scheduler:
    """A scheduler's settings. They hold no state, so one can serve many sweeps."""

    metric: str | None = None
    mode: str | None = None
    _needs_population = False

    def _complete(self, space: dict[str, Any]) -> dict[str, Any]:
        """The search space, with any variables that the scheduler adds."""
        return space

    def _begin(self, metric: str | None, mode: str | None) -> Schedule:
        return Schedule()


class FIFOScheduler(Scheduler):
    """The default: every trial runs to its end."""


class Pruning(Schedule):
    """Deals the trials out among the pruners, each of which compares only its own."""

    def __init__(self, pruners: Sequence[Any], metric: str, mode: str) -> None:
        self._optuna = load_optuna("Early stopping")
        sampler = self._optuna.samplers.RandomSampler()
        self._studies = [new_study(mode, pruner=pruner, sampler=sampler) for pruner in pruners]
        self._metric = metric
        self._asked: dict[int, Any] = {}
        self._last_step: dict[int, int] = {}

    def prunes(self, trial: Trial, step: int, result: dict[str, Any]) -> bool:
        index, value = trial._index, number_in(result, self._metric)
        if value is None or step <= self._last_step.get(index, -1):  # A retry repeats steps that it passed.
            return False
        if index not in self._asked:
            self._asked[index] = self._study_of(trial).ask()
        self._last_step[index] = step
        self._asked[index].report(value, step)
        return bool(self._asked[index].should_prune())

    def finished(self, trial: Trial) -> None:
        if (asked := self._asked.pop(trial._index, None)) is None:
            return
        states = self._optuna.trial.TrialState
        if trial.status == Trial.ERROR:
            self._study_of(trial).tell(asked, state=states.FAIL)
        elif trial._stopped_by == "scheduler":
            self._study_of(trial).tell(asked, state=states.PRUNED)
        else:
            self._study_of(trial).tell(asked, 0.0)  # Pruners read the reported steps, never this value.

    def _study_of(self, trial: Trial) -> Any:
        return self._studies[trial._index % len(self._studies)]


def progress_in(result: dict[str, Any], time_attr: str) -> float | None:
    """How far the trial has come, or None if this result does not say."""
    progress = number_in(result, time_attr)
    return progress if progress is not None and 0 <= progress < float("inf") else None
