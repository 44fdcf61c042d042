"""Start a sweep, or go on with one."""

import contextlib
import os
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import aliquot
from aliquot.tune import _journal, _progress, _settings
from aliquot.tune._checks import check_instance
from aliquot.tune._config import RunConfig, TuneConfig
from aliquot.tune._driver import Driver
from aliquot.tune._history import History
from aliquot.tune._queue import TrialQueue, safe_name
from aliquot.tune._store import Store, new_header, requeue
from aliquot.tune._trainable import as_trainable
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
        trainable: A function of one config, which calls `tune.report`. Each trial gets one CPU, unless
            the function is wrapped in `with_resources`.
        param_space: The config, with grids and domains at any depth in place of values.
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
        self._trainable = as_trainable(trainable)
        self._trainable.check_signature()
        self._space = param_space or {}
        self._tune_config = tune_config or TuneConfig()
        self._run_config = run_config or RunConfig()
        self._resumption: _Resumption | None = None
        self._history: History | None = None

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str]) -> bool:
        """Whether a sweep has begun in this folder."""
        try:
            with _journal.locate(path).open("rb") as file:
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
        """
        if resume_errored and restart_errored:
            raise ValueError("A failed trial can resume or restart. Set only one of the two options.")
        history = History.load(_journal.locate(path))
        tune_config, run_config = _settings.load(history, "tune_config", "run_config")
        space = _settings.load(history, "param_space")[0] if param_space is None else param_space
        trainable = as_trainable(trainable)
        if trainable.resources is None:
            trainable = replace(trainable, resources=_settings.load(history, "resources")[0])
        tuner = cls(trainable, param_space=space, tune_config=tune_config, run_config=run_config)
        _settings.rebuild_configs(history, space)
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
        if self._resumption:
            store = stack.enter_context(contextlib.closing(Store.reopen(self._resumption.path)))
            history, (metric, mode) = store.history, self._tune_config._objective()
            history.metric, history.mode = metric or history.metric, mode or history.mode
            _settings.rebuild_configs(history, self._space)
            again = _requeue_interrupted(store, self._resumption)
        else:
            header = new_header(self._trainable.name, *self._tune_config._objective(), _new_seed())
            history, again = History(self._new_path(header["id"]), header), []
        search, schedule = self._begin_search(history)
        queue = TrialQueue(self._trainable, self._tune_config, history, search)
        queue.first.extend(again)
        queue.check_ahead()
        function = aliquot.put(self._trainable.function)
        if not self._resumption:
            settings = _settings.pack(
                param_space=self._space,
                tune_config=self._tune_config,
                run_config=self._run_config,
                resources=self._trainable.resources,
            )
            store = stack.enter_context(contextlib.closing(Store.create(history.path, header, settings)))
        self._history = store.history
        progress = _progress.show(store.history, search.total, self._run_config.verbose)
        progress.open()
        stack.callback(progress.close)
        return Driver(function, queue, search, schedule, store, progress, self._tune_config, self._run_config)

    def _new_path(self, sweep_id: str = "") -> Path:
        usual = f"{safe_name(self._trainable.name)}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{sweep_id}"
        storage = os.path.expanduser(self._run_config.storage_path or "~/aliquot_results")
        return Path(os.path.abspath(storage), self._run_config.name or usual, _journal.FILE_NAME)

    def _begin_search(self, history: History) -> tuple[Search, Schedule]:
        config, earlier = self._tune_config, {trial._index: trial for trial in history.trials}
        problem = Problem(self._space, config.num_samples, *config._objective(), history.seed, earlier)
        schedule = (config.scheduler or FIFOScheduler())._begin(*config._objective())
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


def _new_seed() -> int:
    """Follow `numpy.random.seed`, with which Ray Tune's users make a sweep repeatable."""
    numpy = sys.modules.get("numpy")
    return int(numpy.random.randint(2**31)) if numpy else random.getrandbits(31)
