"""What each event of a trial means: it is stored, searcher and scheduler learn of it, and users see it."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from aliquot.exceptions import RayError, RayTaskError
from aliquot.tune._common.data import as_data
from aliquot.tune._config import CheckpointConfig, FailureConfig, RunConfig
from aliquot.tune._results import ranking
from aliquot.tune._running.callbacks import Callbacks
from aliquot.tune._running.progress import Silent
from aliquot.tune._running.queue import TrialQueue
from aliquot.tune._storage.history import as_metrics, as_result
from aliquot.tune._storage.journal import Record
from aliquot.tune._storage.store import Store, record, requeue
from aliquot.tune._trial.session import Reply, Report
from aliquot.tune.experiment import Trial
from aliquot.tune.schedulers._scheduler import Schedule
from aliquot.tune.search._searcher import Search
from aliquot.tune.stopper import Stopper, _is_met

_SECONDS_BETWEEN_IDLE_STEPS = 0.5  # Reporters and callbacks act on the clock too.


class Sweep:
    def __init__(
        self,
        store: Store,
        queue: TrialQueue,
        search: Search,
        schedule: Schedule,
        progress: Silent,
        callbacks: Callbacks,
        config: RunConfig,
        names_relied_on: set[str],
    ) -> None:
        self._store, self._queue, self._search, self._schedule = store, queue, search, schedule
        self._progress, self._callbacks, self._stop = progress, callbacks, config.stop
        self._failures = config.failure_config or FailureConfig()
        self._checkpoints = config.checkpoint_config or CheckpointConfig()
        self._unchecked_names = names_relied_on
        self._saving: dict[Trial, str | None] = {}  # Asked for a checkpoint, and why they stop after it.
        self._stopping_all: Trial | None = None  # The trial whose result ends the sweep.
        self.halted = False
        watched = config.callbacks or config.progress_reporter
        self.longest_step = _SECONDS_BETWEEN_IDLE_STEPS if watched else math.inf

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self._callbacks.tell("on_step_begin")
        yield
        self._callbacks.end_step()
        self._progress.refresh()

    def holds_back(self, trial: Trial) -> bool:
        return self._schedule.holds_back(trial)

    def started(self, trial: Trial, devices: list[dict[str, Any]]) -> None:
        self._store.admit(trial)
        self._store.write(record("start", trial, devices=devices))
        self._progress.started(trial)
        self._callbacks.tell("on_trial_start", trial=trial)
        if trial.checkpoint:
            self._callbacks.tell("on_trial_restore", trial=trial)

    def reported(self, trial: Trial, report: Report, others_wait: bool) -> Reply:
        metrics, took, checkpoint = report
        if trial in self._saving:
            saved = record("checkpoint", trial, checkpoint=checkpoint)
            return self._decide(trial, saved, self._saving.pop(trial), others_wait)
        metrics = _with_timing(trial, metrics, took)
        result = as_result(trial, metrics, checkpoint)
        try:
            stopped_by = self._reason_to_stop(trial, result, metrics.get("done") is True)
            if self._callbacks:
                result["done"] = bool(stopped_by)
                self._callbacks.tell("on_trial_result", trial=trial, result=result)
                metrics = as_data(as_metrics(result, metrics))  # They may have added to it.
        except BaseException:
            self._store.write(record("result", trial, metrics=metrics, checkpoint=checkpoint))
            raise
        stored = record("result", trial, metrics=metrics, checkpoint=checkpoint)
        if self._queue.saves_on_demand and self._wants_checkpoint(trial, result, bool(stopped_by)):
            self._store.write(stored)
            self._saving[trial] = stopped_by
            return "save"
        return self._decide(trial, stored, stopped_by, others_wait)

    def returned(self, trial: Trial) -> None:
        self._end(trial, None)

    def failed(self, trial: Trial, error: Exception, retry: bool = True) -> None:
        self._saving.pop(trial, None)
        self._store.admit(trial)
        failures, allowed = trial.num_failures + 1, self._failures.max_failures
        retry = retry and (allowed == -1 or failures <= allowed)
        died = isinstance(error, RayError) and not isinstance(error, RayTaskError)
        failure = record("error", trial, traceback=str(error), died=died)
        self._store.write(failure, *([requeue(trial, failures)] if retry else []))
        with contextlib.suppress(OSError), open(os.path.join(trial.path, "error.txt"), "ab") as file:
            file.write(f"Failure {failures}:\n{error}\n\n".encode(errors="backslashreplace"))
        self._progress.failed(trial, error)
        if retry:
            self._queue.ahead.appendleft(trial)
            return self._callbacks.tell("on_trial_recover", trial=trial)
        trial.error = error
        self._learn_from(trial)
        self._callbacks.tell("on_trial_error", trial=trial)
        if self._failures.fail_fast in ("raise", "RAISE"):
            raise error
        self.halted |= bool(self._failures.fail_fast)

    def halt(self, stopped_by: str) -> None:
        self.halted = True
        for trial in self._store.history.trials:
            if trial.status in (Trial.RUNNING, Trial.PAUSED):
                self._end(trial, stopped_by)

    def finish(self) -> None:
        self._store.write(record("finish"))

    def _reason_to_stop(self, trial: Trial, result: dict[str, Any], is_done: bool) -> str | None:
        pruned = self._schedule.stops(trial, result)
        stops = is_done or _is_met(self._stop, trial.trial_id, result)
        if isinstance(self._stop, Stopper) and self._stop.stop_all():
            self._stopping_all, stops = trial, True
        return "stop" if stops else "scheduler" if pruned else None

    def _wants_checkpoint(self, trial: Trial, result: dict[str, Any], stops: bool) -> bool:
        every, iteration = self._checkpoints.checkpoint_frequency, result["training_iteration"]
        if result.get("should_checkpoint") or (every and iteration % every == 0):
            return True
        return bool(self._checkpoints.checkpoint_at_end) if stops else self._schedule.is_due(trial, result)

    def _decide(self, trial: Trial, news: Record, stopped_by: str | None, others_wait: bool) -> Reply:
        """`news` is a result or a checkpoint. One write ends the trial, so no restore finds it unfinished."""
        self._store.write(news, *([record("end", trial, stopped_by=stopped_by)] if stopped_by else []))
        if news["checkpoint"]:
            self._drop_spare_checkpoints(trial)
            self._callbacks.tell("on_trial_save", trial=trial)
            self._callbacks.tell("on_checkpoint", trial=trial, checkpoint=trial.checkpoint)
        if stopped_by:
            self._ended(trial)
            if trial is self._stopping_all:
                self.halt("stop")
            return "stop"
        self._progress.got_result(trial)
        if not self._schedule.pauses(trial, others_wait):
            return "go on"
        self._store.write(record("pause", trial))
        self._exploit()
        self._queue.ahead.append(trial)
        return "stop"

    def _exploit(self) -> None:
        for trial, source, config, is_announced in self._schedule.take_exploits():
            self._store.exploit(trial, source, config)
            self._drop_spare_checkpoints(trial)
            if is_announced:
                self._progress.exploited(trial, source)

    def _drop_spare_checkpoints(self, trial: Trial) -> None:
        if (count := self._checkpoints.num_to_keep) is None:
            return
        pairs = trial._checkpointed()[::-1]
        newest_first, best = [checkpoint for checkpoint, _ in pairs], []
        if metric := self._checkpoints.checkpoint_score_attribute:
            best = ranking.ranked_checkpoints(pairs, metric, self._checkpoints.checkpoint_score_order)
        by_merit = list(dict.fromkeys([*best, *newest_first]))
        self._store.drop(trial, [spare for spare in by_merit[count:] if spare != newest_first[0]])

    def _end(self, trial: Trial, stopped_by: str | None) -> None:
        self._store.write(record("end", trial, stopped_by=stopped_by))
        self._ended(trial)

    def _ended(self, trial: Trial) -> None:
        self._learn_from(trial)
        self._progress.ended(trial)
        self._callbacks.tell("on_trial_complete", trial=trial)
        while self._unchecked_names and trial.results:
            if not trial._values(name := self._unchecked_names.pop()):
                warnings.warn(f"{trial} has ended. {ranking.why_no_best([trial], name)}", stacklevel=1)

    def _learn_from(self, trial: Trial) -> None:
        self._search.finished(trial)
        self._schedule.finished(trial)
        if not self.halted and not self._stopping_all:
            self._exploit()  # The others may have been waiting for this one.


def _with_timing(trial: Trial, metrics: Mapping[str, Any], took: float) -> dict[str, Any]:
    iteration, seconds = map(trial._continues_from.get, ("training_iteration", "time_total_s"))
    automatic = {
        "training_iteration": (iteration if isinstance(iteration, int) else len(trial.results)) + 1,
        "time_this_iter_s": round(took, 6),
        "time_total_s": round(took + (seconds if isinstance(seconds, int | float) else 0), 6),
        "timestamp": int(time.time()),
    }
    return {**metrics, **{name: value for name, value in automatic.items() if name not in metrics}}
