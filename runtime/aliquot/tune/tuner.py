"""Start a sweep, or go on with one."""

import contextlib
import os
import random
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import aliquot
from aliquot.tune._common.checks import check_instance
from aliquot.tune._config import CheckpointConfig, RunConfig, TuneConfig
from aliquot.tune._running import progress
from aliquot.tune._running.callbacks import Callbacks
from aliquot.tune._running.driver import Driver, cleanup_seconds
from aliquot.tune._running.queue import TrialQueue, safe_name
from aliquot.tune._running.spec import as_spec
from aliquot.tune._running.sweep import Sweep
from aliquot.tune._storage import journal, settings
from aliquot.tune._storage.history import History
from aliquot.tune._storage.store import Store, new_header, requeue
from aliquot.tune.error import TuneError
from aliquot.tune.experiment import Trial
from aliquot.tune.result_grid import ResultGrid
from aliquot.tune.schedulers._scheduler import FIFOScheduler, Schedule
from aliquot.tune.search._searcher import Problem, Search
from aliquot.tune.search._space import is_grid
from aliquot.tune.search.basic_variant import BasicVariantGenerator

__all__ = ["Tuner"]

# Slurm ends a job by signalling all its processes, and a trial may get the signal before the driver does.
_DIED_WITH_DRIVER_SECONDS = 5


@dataclass(frozen=True)
class _Resumption:
    path: Path
    unfinished: bool = True
    errored: bool = False
    errored_from_start: bool = False


class Tuner:
    """A sweep: `Tuner(train, param_space={"lr": tune.loguniform(1e-4, 1e-1)}).fit()`.

    Args:
        trainable: A function of one config, which calls `tune.report`, or a subclass of `Trainable`. Each
            trial gets one CPU, unless it is wrapped in `with_resources`.
        param_space: The config, with grids and domains at any depth in place of values.
        tune_config: What to search for, and how.
        run_config: Where the sweep is stored, when its trials stop, and what is shown.
    """

    def __init__(
        self,
        trainable: Callable[..., Any],
        *,
        param_space: dict[str, Any] | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        check_instance("param_space", param_space, dict, "a dict")
        check_instance("tune_config", tune_config, TuneConfig, "a TuneConfig")
        check_instance("run_config", run_config, RunConfig, "a RunConfig")
        if is_grid(param_space):
            raise ValueError(
                "A grid_search cannot be the whole space. Name it: {'x': tune.grid_search(...)}."
            )
        self._trainable = as_spec(trainable)
        self._trainable.check_signature()
        self._tune_config = tune_config or TuneConfig()
        self._scheduler = self._tune_config.scheduler or FIFOScheduler()
        self._space = self._scheduler._complete(param_space or {})
        self._run_config = run_config or RunConfig()
        self._check_checkpoints()
        self._resumption: _Resumption | None = None
        self._history: History | None = None

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str]) -> bool:
        """Whether a sweep has begun in this folder."""
        try:
            with journal.locate(path).open("rb") as file:
                return file.readline().endswith(b"\n")
        except (FileNotFoundError, NotADirectoryError):
            return False

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Callable[..., Any],
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: dict[str, Any] | None = None,
    ) -> "Tuner":
        """Load a stored sweep, for `fit` to go on with. This unpickles its settings: trust the folder.

        Args:
            path: The sweep's folder.
            trainable: The function again, with its `with_parameters`. It gets the sweep's resources,
                unless `with_resources` gives it others.
            resume_unfinished: Whether interrupted trials go on, from their last checkpoint.
            resume_errored: Whether failed trials do.
            restart_errored: Whether failed trials start over.
            param_space: The space again. Needed only if it holds references, which end with their runtime.

        Raises:
            TuneError: The folder holds no sweep, is damaged, or does not match the given space.
        """
        if resume_errored and restart_errored:
            raise ValueError("A failed trial can resume or restart. Set only one of the two options.")
        history = History.load(journal.locate(path))
        tune_config, run_config, left_out = settings.load(history, "tune_config", "run_config", "left_out")
        if left_out:
            warnings.warn(
                f"The sweep goes on without {', '.join(left_out)}, which could not be pickled. "
                "To give them again, use tune.run(..., resume=True).",
                stacklevel=2,
            )
        space = settings.load(history, "param_space")[0] if param_space is None else param_space
        trainable = as_spec(trainable)
        if trainable.resources is None:
            trainable = replace(trainable, resources=settings.load(history, "resources")[0])
        tuner = cls(trainable, param_space=space, tune_config=tune_config, run_config=run_config)
        settings.rebuild_configs(history, tuner._space)
        errored = resume_errored or restart_errored
        tuner._resumption = _Resumption(history.path, resume_unfinished, errored, restart_errored)
        tuner._history = history
        return tuner

    def fit(self) -> ResultGrid:
        """Run the sweep. A failed trial raises nothing here, and Ctrl-C returns the results so far."""
        if not aliquot.is_initialized():
            aliquot.init()
        with contextlib.ExitStack() as stack:
            driver = self._prepare(stack)
            try:
                driver.run()
            except KeyboardInterrupt:
                stack.close()
                folder = self.get_results().experiment_path
                print(f"Interrupted. To go on: Tuner.restore({folder!r}, trainable).fit()", file=sys.stderr)
        return self.get_results()

    def get_results(self) -> ResultGrid:
        """The results of `fit`, or those that `restore` found."""
        if self._history is None:
            raise TuneError("There are no results yet. Call fit() first.")
        return ResultGrid(self._history)

    def _prepare(self, stack: contextlib.ExitStack) -> Driver:
        """Check all that can be checked. A new sweep touches the disk only after that."""
        cleanup_seconds()  # Raises now if it is set wrongly.
        if self._resumption:
            store = stack.enter_context(contextlib.closing(Store.reopen(self._resumption.path)))
            history, (metric, mode) = store.history, self._tune_config._objective()
            history.metric, history.mode = metric or history.metric, mode or history.mode
            settings.rebuild_configs(history, self._space)
            again = _requeue_interrupted(store, self._resumption)
        else:
            header = new_header(self._trainable.name, *self._tune_config._objective(), _new_seed())
            history, again = History(self._new_path(header["id"]), header), []
        search, schedule = self._begin_search(history)
        queue = TrialQueue(self._trainable, self._tune_config, history, search)
        queue.ahead.extend(again)
        queue.check_ahead()
        if self._scheduler._needs_population:
            schedule.enrol(queue.draw_all())
        trainable = aliquot.put((self._trainable.function, self._trainable.setup_arguments))
        if not self._resumption:
            store = stack.enter_context(contextlib.closing(Store.create(history.path, header, self._pack())))
        self._history = store.history
        sweep = self._open(stack, store, queue, search, schedule)
        return Driver(trainable, sweep, queue, search, self._tune_config)

    def _open(
        self, stack: contextlib.ExitStack, store: Store, queue: TrialQueue, search: Search, schedule: Schedule
    ) -> Sweep:
        config = self._run_config
        keep = config.checkpoint_config or CheckpointConfig()
        if keep.checkpoint_at_end is None:
            config = replace(config, checkpoint_config=replace(keep, checkpoint_at_end=True))
        shown = progress.show(store.history, search.total, config)
        shown.open()
        stack.callback(shown.close)
        callbacks = Callbacks(config.callbacks or (), store.history)
        samples = self._tune_config.num_samples
        callbacks.open(stop=config.stop, num_samples=samples, total_num_samples=search.total)
        stack.callback(callbacks.close)
        names = _names_relied_on(self._tune_config, config)
        return Sweep(store, queue, search, schedule, shown, callbacks, config, names)

    def _check_checkpoints(self) -> None:
        trainable, keep = self._trainable, self._run_config.checkpoint_config or CheckpointConfig()
        needs = [name for name in ("checkpoint_frequency", "checkpoint_at_end") if getattr(keep, name)]
        if needs and not trainable.is_class:
            raise ValueError(
                f"{needs[0]} is for a Trainable, and {trainable.name} is a function. "
                "Pass checkpoint= to tune.report."
            )
        needs += [type(self._scheduler).__name__] if self._scheduler._needs_population else []
        if needs and trainable.is_class and not trainable.can_save:
            raise ValueError(
                f"{needs[0]} needs {trainable.name} to have save_checkpoint and load_checkpoint."
            )

    def _pack(self) -> bytes:
        """A callback may well hold a file or a connection. That must not keep the sweep from running."""
        config = self._run_config
        watchers = [*(config.callbacks or ()), config.progress_reporter]
        left_out = [each for each in watchers if not settings.is_storable(each)]
        stored = replace(
            config,
            callbacks=config.callbacks and [each for each in config.callbacks if each not in left_out],
            progress_reporter=None if config.progress_reporter in left_out else config.progress_reporter,
        )
        return settings.pack(
            param_space=self._space,
            tune_config=self._tune_config,
            run_config=stored,
            resources=self._trainable.resources,
            left_out=[type(each).__name__ for each in left_out],
        )

    def _new_path(self, sweep_id: str = "") -> Path:
        usual = f"{safe_name(self._trainable.name)}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{sweep_id}"
        storage = os.path.expanduser(self._run_config.storage_path or "~/aliquot_results")
        return Path(os.path.abspath(storage), self._run_config.name or usual, journal.FILE_NAME)

    def _begin_search(self, history: History) -> tuple[Search, Schedule]:
        config, earlier = self._tune_config, {trial._index: trial for trial in history.trials}
        problem = Problem(self._space, config.num_samples, *config._objective(), history.seed, earlier)
        schedule = self._scheduler._begin(*config._objective())
        for trial in earlier.values():
            for result in trial.results:
                schedule.stops(trial, result)
            if trial.is_finished():
                schedule.finished(trial)
        return (config.search_alg or BasicVariantGenerator())._begin(problem), schedule


def _requeue_interrupted(store: Store, resumption: _Resumption) -> list[Trial]:
    history, records = store.history, {}
    for trial in history.trials:
        died_with_driver = (
            not history.finished
            and trial._died_at is not None
            and history.last_time - trial._died_at < _DIED_WITH_DRIVER_SECONDS
        )
        if trial.status == Trial.ERROR and resumption.errored:
            records[trial] = requeue(trial, failures=0, from_start=resumption.errored_from_start)
        elif resumption.unfinished and (trial.status == Trial.PENDING or died_with_driver):
            records[trial] = requeue(trial, failures=trial.num_failures - died_with_driver)
    store.write(*records.values())
    return list(records)


def _names_relied_on(tune_config: TuneConfig, run_config: RunConfig) -> set[str]:
    """The reported values that the settings name. Misspelt, one would silently do nothing."""
    names = [
        getattr(part, "metric", None) for part in (tune_config, tune_config.search_alg, tune_config.scheduler)
    ]
    names.append(getattr(tune_config.scheduler, "time_attr", None))
    names.append(getattr(run_config.checkpoint_config, "checkpoint_score_attribute", None))
    names.extend(run_config.stop if isinstance(run_config.stop, Mapping) else ())
    return set(filter(None, names))


def _new_seed() -> int:
    """Follow `numpy.random.seed`, with which Ray Tune's users make a sweep repeatable."""
    numpy = sys.modules.get("numpy")
    return int(numpy.random.randint(2**31)) if numpy else random.getrandbits(31)
