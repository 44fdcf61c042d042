"""The settings of a sweep."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass
from datetime import timedelta
from typing import Any

from aliquot.tune._common.checks import (
    check_arguments,
    check_count,
    check_instance,
    check_number,
    check_objective,
    refuse,
)
from aliquot.tune._trial.session import DEFAULT_METRIC
from aliquot.tune.callback import Callback
from aliquot.tune.experiment import Trial
from aliquot.tune.progress_reporter import ProgressReporter
from aliquot.tune.schedulers._scheduler import Scheduler
from aliquot.tune.search._searcher import Searcher
from aliquot.tune.search.basic_variant import BasicVariantGenerator
from aliquot.tune.stopper import _Stop


@dataclass
class TuneConfig:
    """What to search for, and how.

    Args:
        mode: "min" or "max".
        metric: The reported value by which trials are compared.
        search_alg: `OptunaSearch()`, or by default grid and random search.
        scheduler: `ASHAScheduler()` or `MedianStoppingRule()`, to stop poor trials early, or
            `PopulationBasedTraining(...)`.
        num_samples: How many times the space, with its whole grid, is sampled. -1 has no limit.
        max_concurrent_trials: A limit beyond what the resources set.
        time_budget_s: When to stop the running trials and start no more, counted from each `fit`.
        reuse_actors: Whether a trial may take over the process and group of one that has finished.
        trial_name_creator: Gives a trial's name.
        trial_dirname_creator: Gives the name of a trial's folder.
        wait_for_nodes: Whether a trial that fits no present node waits for one, instead of being refused.
    """

    mode: str | None = None
    metric: str | None = None
    search_alg: Searcher | None = None
    scheduler: Scheduler | None = None
    num_samples: int = 1
    max_concurrent_trials: int | None = None
    time_budget_s: float | timedelta | None = None
    reuse_actors: bool = False
    trial_name_creator: Callable[[Trial], str] | None = None
    trial_dirname_creator: Callable[[Trial], str] | None = None
    wait_for_nodes: bool = False

    def __post_init__(self) -> None:
        check_objective(self.metric, self.mode)
        check_instance("search_alg", self.search_alg, Searcher, "an OptunaSearch or BasicVariantGenerator")
        check_instance("scheduler", self.scheduler, Scheduler, "one of aliquot.tune.schedulers")
        check_count("num_samples", self.num_samples, 0, endless=True)
        check_count("max_concurrent_trials", self.max_concurrent_trials or 0, 0)
        if not isinstance(self.time_budget_s, timedelta | None):
            check_number("time_budget_s", self.time_budget_s, 0)
        for name in ("trial_name_creator", "trial_dirname_creator"):
            check_instance(name, getattr(self, name), Callable, "a function of the trial")
        if self.scheduler and self.scheduler._needs_population:
            self._check_population(type(self.scheduler).__name__)

    def _check_population(self, scheduler: str) -> None:
        if self.num_samples == -1:
            raise ValueError(f"{scheduler} trains all its trials side by side, so num_samples cannot be -1.")
        searcher = getattr(self.search_alg, "searcher", self.search_alg)  # Inside a ConcurrencyLimiter.
        if not isinstance(searcher, BasicVariantGenerator | None):
            raise ValueError(f"{scheduler} changes configs itself, so it takes no search_alg. Remove it.")

    def _objective(self) -> tuple[str | None, str | None]:
        """The sweep's metric and mode; failing those, its searcher's or its scheduler's."""
        parts = [self, self.search_alg, self.scheduler]
        metric, mode = (
            next(filter(None, (getattr(part, name, None) for part in parts)), None)
            for name in ("metric", "mode")
        )
        return metric or (mode and DEFAULT_METRIC), mode


@dataclass
class FailureConfig:
    """What follows a trial's failure.

    Args:
        max_failures: How often a trial is retried, from its last checkpoint. -1 has no limit.
        fail_fast: True ends the sweep when a trial has failed for good; "raise" also raises its error.
    """

    max_failures: int = 0
    fail_fast: bool | str = False

    def __post_init__(self) -> None:
        check_count("max_failures", self.max_failures, 0, endless=True)
        if self.fail_fast not in (True, False, "raise", "RAISE"):
            raise ValueError(f"fail_fast must be True, False or 'raise', not {self.fail_fast!r}.")


@dataclass
class CheckpointConfig:
    """When a `Trainable` is saved, and which of a trial's checkpoints stay on disk. The newest always does.

    Args:
        num_to_keep: How many, or None for all.
        checkpoint_score_attribute: The metric that ranks them. Without one, newer is better.
        checkpoint_score_order: "max" or "min".
        checkpoint_frequency: Saves a `Trainable` after every so many iterations, unless it is 0.
        checkpoint_at_end: Whether a `Trainable` is saved when it stops. By default, `Tuner` does so if the
            class has a `save_checkpoint`, and `tune.run` does not.
    """

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: str = "max"
    checkpoint_frequency: int = 0
    checkpoint_at_end: bool | None = None

    def __post_init__(self) -> None:
        check_count("checkpoint_frequency", self.checkpoint_frequency or 0, 0)
        if self.num_to_keep is not None:
            check_count("num_to_keep", self.num_to_keep, 1)
        check_instance("checkpoint_score_attribute", self.checkpoint_score_attribute, str, "a metric's name")
        if (order := self.checkpoint_score_order) not in ("min", "max"):
            raise ValueError(f"checkpoint_score_order must be 'min' or 'max', not {order!r}.")


@dataclass
class RunConfig:
    """Where a sweep is stored, and when its trials stop.

    Args:
        name: The sweep's folder within `storage_path`. By default, the function's name and the time.
        storage_path: A folder, by default ~/aliquot_results. For checkpoints, every node must share it.
        stop: Limits such as `{"training_iteration": 10}`, any of which stops a trial that reaches it; a
            function of the trial's id and result; or a `Stopper`.
        verbose: 0 shows nothing, 1 (the default) each trial's start and end, 2 or more every result too.
        failure_config: What follows a trial's failure.
        checkpoint_config: Which checkpoints are made and kept.
        callbacks: Instances of `Callback`, which are told of each event in this order.
        progress_reporter: A `CLIReporter` or another `ProgressReporter`, in place of the usual output.
    """

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    _: KW_ONLY
    failure_config: FailureConfig | None = None
    checkpoint_config: CheckpointConfig | None = None
    stop: _Stop = None
    verbose: int | None = None
    callbacks: Sequence[Callback] | None = None
    progress_reporter: ProgressReporter | None = None
    log_to_file: InitVar[Any] = False
    storage_filesystem: InitVar[Any] = None
    sync_config: InitVar[Any] = None

    def __post_init__(self, *unsupported: Any) -> None:
        names = ("log_to_file", "storage_filesystem", "sync_config")
        refuse("RunConfig", **dict(zip(names, unsupported, strict=True)))
        check_instance("name", self.name, str, "a string")
        check_instance("storage_path", self.storage_path, str | os.PathLike, "a folder's path")
        check_instance("failure_config", self.failure_config, FailureConfig, "a FailureConfig")
        check_instance("checkpoint_config", self.checkpoint_config, CheckpointConfig, "a CheckpointConfig")
        check_instance("callbacks", self.callbacks, list | tuple, "a list of Callback instances")
        for callback in self.callbacks or ():
            check_instance("Each of callbacks", callback, Callback, "an instance of a Callback")
        check_instance("progress_reporter", self.progress_reporter, ProgressReporter, "a ProgressReporter")
        check_instance("verbose", self.verbose, int, "0, 1 or 2")
        check_instance("stop", self.stop, (Mapping, Callable), "a dict of limits, a function or a Stopper")
        if callable(self.stop):
            check_arguments("stop", self.stop, "trial_id", "result")
        for metric, limit in self.stop.items() if isinstance(self.stop, Mapping) else ():
            check_number(f"stop[{metric!r}]", limit)
        if "://" in str(self.storage_path):
            raise ValueError(
                f"storage_path is the URL {self.storage_path!r}, but aliquot writes only to folders. "
                "Mount the storage, and give its path."
            )
