"""Population-based training."""

import math
import os
import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aliquot.tune._common.checks import check_instance, check_number, check_objective, objective_of
from aliquot.tune._common.data import copy_containers, number_in
from aliquot.tune.experiment import Trial
from aliquot.tune.schedulers._scheduler import Exploit, Schedule, Scheduler, progress_in
from aliquot.tune.search._space import is_grid
from aliquot.tune.search.sample import Categorical, Domain, Function, choice, sample_from

__all__ = ["PopulationBasedTraining"]


@dataclass
class PopulationBasedTraining(Scheduler):
    """Train all trials side by side, and at intervals replace the worst by altered copies of the best.

    A poor trial *exploits* a good one: it goes on from that trial's checkpoint, with that trial's config,
    mutated. Trials that do not all fit at once take turns. So a function must report checkpoints and read
    `tune.get_checkpoint()`, and a `Trainable` needs `save_checkpoint` and `load_checkpoint`.

    Args:
        time_attr: The reported value that measures progress.
        metric: What to compare, by default the sweep's.
        mode: "min" or "max", by default the sweep's.
        perturbation_interval: The progress between two comparisons of a trial.
        burn_in_period: The progress before which there is none.
        hyperparam_mutations: For each key of the config that may change, a list, a domain such as
            `tune.uniform(0, 1)`, a function without arguments, or a dict of these. A key that `param_space`
            lacks starts with a value drawn from here.
        quantile_fraction: The share of the trials that count as the worst, and as the best. At most 0.5.
        resample_probability: How often a value is drawn anew. Otherwise a value from a list moves to its
            neighbour, and a number is multiplied by one of the factors, even beyond its domain.
        perturbation_factors: Those factors.
        custom_explore_fn: Takes the mutated config, and returns the one to use.
        log_config: Whether each exploit is printed. The sweep's results file always has it.
        require_attrs: Whether a result without `metric` or `time_attr` ends the sweep with an error.
        synch: Whether every trial waits at each interval, so that all are compared at the same progress.
    """

    time_attr: str = "time_total_s"
    metric: str | None = None
    mode: str | None = None
    perturbation_interval: float = 60.0
    burn_in_period: float = 0.0
    hyperparam_mutations: Mapping[Any, Any] | None = None
    quantile_fraction: float = 0.25
    resample_probability: float = 0.25
    perturbation_factors: Sequence[float] = (1.2, 0.8)
    custom_explore_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    log_config: bool = True
    require_attrs: bool = True
    synch: bool = False

    _needs_population = True

    def __post_init__(self) -> None:
        check_objective(self.metric, self.mode)
        check_number("burn_in_period", self.burn_in_period, 0)
        check_number("quantile_fraction", self.quantile_fraction, 0, 0.5)
        check_number("resample_probability", self.resample_probability, 0, 1)
        check_number("perturbation_interval", self.perturbation_interval)
        if self.perturbation_interval <= 0:
            raise ValueError(f"perturbation_interval must be above 0, not {self.perturbation_interval!r}.")
        check_instance("perturbation_factors", self.perturbation_factors, list | tuple, "a pair of numbers")
        if not self.perturbation_factors:
            raise ValueError("perturbation_factors is empty. Give two numbers, such as (1.2, 0.8).")
        for factor in self.perturbation_factors:
            check_number("Each of perturbation_factors", factor)
        check_instance("custom_explore_fn", self.custom_explore_fn, Callable, "a function of the config")
        check_instance("hyperparam_mutations", self.hyperparam_mutations, Mapping, "a dict")
        if not self.hyperparam_mutations and not self.custom_explore_fn:
            raise ValueError("PopulationBasedTraining needs hyperparam_mutations or a custom_explore_fn.")
        self._complete({})

    def _complete(self, space: dict[str, Any]) -> dict[str, Any]:
        return _completed(space, self.hyperparam_mutations or {})

    def _begin(self, metric: str | None, mode: str | None) -> Schedule:
        return (_Synchronous if self.synch else _Asynchronous)(self, *objective_of(self, metric, mode))

    def _explore(self, config: dict[str, Any], rng: random.Random) -> dict[str, Any]:
        explored = copy_containers(config)
        self._mutate(explored, self.hyperparam_mutations or {}, rng)
        if self.custom_explore_fn and not isinstance(explored := self.custom_explore_fn(explored), dict):
            raise TypeError(f"custom_explore_fn must return the config, not {explored!r}.")
        return explored

    def _mutate(self, config: dict[Any, Any], mutations: Mapping[Any, Any], rng: random.Random) -> None:
        for key, source in mutations.items():
            if isinstance(source, Mapping):
                self._mutate(config.setdefault(key, {}), source, rng)
            else:
                config[key] = self._mutated(config.get(key), source, rng)

    def _mutated(self, value: Any, source: Any, rng: random.Random) -> Any:
        resample = rng.random() < self.resample_probability
        options = source.categories if isinstance(source, Categorical) else source
        if isinstance(options, list | tuple):
            if resample or value not in options:
                return rng.choice(options)
            return options[min(max(options.index(value) + rng.choice([-1, 1]), 0), len(options) - 1)]
        if resample or isinstance(value, bool) or not hasattr(value, "__float__"):
            return source._draw(rng) if isinstance(source, Domain) else source()
        scaled = value * rng.choice(self.perturbation_factors)
        return round(scaled) if hasattr(value, "__index__") else scaled


def _completed(space: dict[Any, Any], mutations: Mapping[Any, Any]) -> dict[Any, Any]:
    """The space, with a variable for each mutation that it lacks."""
    completed = dict(space)
    for key, source in mutations.items():
        if isinstance(source, Mapping) and not is_grid(source):
            if isinstance(inner := space.get(key, {}), dict) and not is_grid(inner):
                completed[key] = _completed(inner, source)
        else:
            completed.setdefault(key, _as_variable(key, source))
    return completed


def _as_variable(key: Any, source: Any) -> Domain:
    if isinstance(source, list | tuple):
        return choice(source)
    if isinstance(source, Domain) and not isinstance(source, Function):
        return source
    if callable(source):
        return sample_from(lambda: source())
    raise TypeError(
        f"hyperparam_mutations[{key!r}] must be a list, a domain such as tune.uniform(0, 1), a function "
        f"without arguments, or a dict of these, not {source!r}."
    )


class _Population(Schedule):
    def __init__(self, settings: PopulationBasedTraining, metric: str, mode: str) -> None:
        self._settings, self._metric, self._sign = settings, metric, 1 if mode == "max" else -1
        self._rng = random.Random(random.getrandbits(64))  # Follows random.seed.
        self._alive: set[Trial] = set()
        self._scores: dict[Trial, float] = {}  # Higher is better.
        self._exploits: list[Exploit] = []

    def enrol(self, trials: Sequence[Trial]) -> None:
        self._alive.update(trials)
        for trial in trials:
            if trial.results:
                self._score(trial)

    def finished(self, trial: Trial) -> None:
        if (
            trial in self._alive
            and trial.status == Trial.TERMINATED
            and trial.results
            and not trial.checkpoint
        ):
            warnings.warn(
                "A trial has ended without a checkpoint, so PopulationBasedTraining could not copy it. "
                "Pass checkpoint= to tune.report.",
                stacklevel=1,
            )
        self._alive.discard(trial)
        self._scores.pop(trial, None)

    def take_exploits(self) -> list[Exploit]:
        exploits, self._exploits = self._exploits, []
        return exploits

    def _progress(self, result: dict[str, Any]) -> float:
        return progress_in(result, self._settings.time_attr) or 0

    def _reaches(self, result: dict[str, Any], progress: float) -> bool:
        lacks = [name for name in (self._settings.time_attr, self._metric) if number_in(result, name) is None]
        if lacks and self._settings.require_attrs:
            raise RuntimeError(
                f"PopulationBasedTraining needs a number as {lacks[0]!r} in every result, and one has only "
                f"{', '.join(result)}. Report it, or set require_attrs=False to skip such results."
            )
        return not lacks and self._progress(result) >= max(progress, self._settings.burn_in_period)

    def _score(self, trial: Trial) -> None:
        if (value := number_in(trial._continues_from, self._metric)) is not None:
            self._scores[trial] = -math.inf if math.isnan(value) else self._sign * value

    def _exploit_if_poor(self, trial: Trial) -> Trial | None:
        """Return the trial that it is to copy."""
        ranked = sorted(self._scores, key=self._scores.__getitem__)
        count = min(math.ceil(len(ranked) * self._settings.quantile_fraction), len(ranked) // 2)
        if trial not in ranked[:count]:
            return None
        sources = [
            other
            for other in ranked[-count:]
            if self._scores[other] > -math.inf and other.checkpoint and os.path.isdir(other.checkpoint.path)
        ]
        if not sources:
            return None
        source = self._rng.choice(sources)
        config = self._settings._explore(source.config, self._rng)
        self._exploits.append(Exploit(trial, source, config, self._settings.log_config))
        return source


class _Asynchronous(_Population):
    """Each trial is compared with the latest scores of the others."""

    def enrol(self, trials: Sequence[Trial]) -> None:
        super().enrol(trials)
        self._compared_at = {trial: self._progress(trial._continues_from) for trial in trials}
        self._turn_is_over: set[Trial] = set()

    def is_due(self, trial: Trial, result: dict[str, Any]) -> bool:
        return self._reaches(result, self._compared_at[trial] + self._settings.perturbation_interval)

    def pauses(self, trial: Trial, others_wait: bool) -> bool:
        if self.is_due(trial, trial.last_result):
            self._score(trial)
            if source := self._exploit_if_poor(trial):
                self._compared_at[trial] = self._progress(source._checkpointed()[-1][1])
                self._turn_is_over.discard(trial)
                return True
            self._compared_at[trial] = self._progress(trial.last_result)
            self._turn_is_over.add(trial)
        if trial not in self._turn_is_over or not _is_saved(trial):
            return False
        self._turn_is_over.remove(trial)
        return others_wait


class _Synchronous(_Population):
    """Each trial pauses at its first checkpoint from the barrier on, and all are compared together."""

    def enrol(self, trials: Sequence[Trial]) -> None:
        super().enrol(trials)
        interval = self._settings.perturbation_interval
        slowest = min((self._progress(trial._continues_from) for trial in trials), default=0)
        self._barrier = (slowest // interval + 1) * interval
        due = max(self._barrier, self._settings.burn_in_period)  # Part of a restored sweep may be there.
        self._arrived = [trial for trial in trials if self._progress(trial._continues_from) >= due]

    def is_due(self, trial: Trial, result: dict[str, Any]) -> bool:
        return self._reaches(result, self._barrier)

    def pauses(self, trial: Trial, others_wait: bool) -> bool:
        if not (self.is_due(trial, trial.last_result) and _is_saved(trial)):
            return False
        self._score(trial)
        self._arrived.append(trial)
        return True

    def holds_back(self, trial: Trial) -> bool:
        return trial in self._arrived

    def take_exploits(self) -> list[Exploit]:
        if self._arrived and self._alive.issubset(self._arrived):
            arrived, self._arrived = self._arrived, []
            furthest = max(self._progress(trial.last_result) for trial in arrived)
            passed = max(self._barrier, self._settings.burn_in_period)
            self._barrier = max(passed + self._settings.perturbation_interval, furthest)
            for trial in arrived:
                self._exploit_if_poor(trial)
        return super().take_exploits()


def _is_saved(trial: Trial) -> bool:
    """Whether a pause now would lose nothing."""
    return trial.last_result.get("checkpoint_dir_name") in trial._checkpoints
