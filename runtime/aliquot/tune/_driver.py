"""The loop that runs a sweep. Each seat has one reference outstanding, and a handler for its value."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import aliquot
from aliquot.exceptions import GetTimeoutError, RayError, RayTaskError
from aliquot.tune import _ranking
from aliquot.tune._config import CheckpointConfig, FailureConfig, RunConfig, TuneConfig
from aliquot.tune._history import as_result
from aliquot.tune._journal import Record
from aliquot.tune._progress import Silent
from aliquot.tune._queue import TrialQueue
from aliquot.tune._seat import Seat
from aliquot.tune._session import Report
from aliquot.tune._store import Store, record, requeue
from aliquot.tune.experiment import Trial
from aliquot.tune.schedulers._scheduler import Schedule
from aliquot.tune.search._searcher import Search
from aliquot.tune.stopper import Stopper, _is_met

_GROUPS_IN_WAITING = 16  # Enough to keep the cluster full, and to show an autoscaler the demand.

Handler = Callable[[Seat, Any], None]


class Driver:
    def __init__(
        self,
        function: Any,
        queue: TrialQueue,
        search: Search,
        schedule: Schedule,
        store: Store,
        progress: Silent,
        tune_config: TuneConfig,
        run_config: RunConfig,
    ) -> None:
        self._function, self._queue, self._store, self._progress = function, queue, store, progress
        self._search, self._schedule, self._stop = search, schedule, run_config.stop
        self._reuse = tune_config.reuse_actors
        self._failures = run_config.failure_config or FailureConfig()
        self._keep = run_config.checkpoint_config or CheckpointConfig()
        self._limit = min(tune_config.max_concurrent_trials or math.inf, search.max_concurrent or math.inf)
        budget = tune_config.time_budget_s
        budget = budget.total_seconds() if isinstance(budget, timedelta) else budget
        self._deadline = None if budget is None else time.monotonic() + budget
        self._seats: set[Seat] = set()
        self._waiting: dict[Seat, Any] = {}  # Those whose group is not placed yet, with its `ready()`.
        self._expected: dict[Any, tuple[Seat, Handler]] = {}
        self._halted = False
        self._unchecked_names = _names_relied_on(tune_config, run_config)

    def run(self) -> None:
        try:
            self._fill()
            while self._expected and not self._halted:
                self._step()
                self._fill()
            self._store.write(record("finish"))
        finally:
            for seat in self._seats:
                with contextlib.suppress(RayError):  # The runtime's own end must not hide its cause.
                    seat.release()

    def _step(self) -> None:
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        if timeout is not None and timeout <= 0:
            return self._stop_all("time_budget_s")
        for reference in aliquot.wait(list(self._expected), timeout=timeout)[0]:
            seat, handler = self._expected.pop(reference)
            self._waiting.pop(seat, None)
            try:
                value = aliquot.get(reference)
            except RayError as error:
                aliquot.nodes()  # Raises if the whole runtime is gone, which is no failure of this trial.
                self._release(seat)
                self._fail(seat.trial, error)
            else:
                handler(seat, value)

    def _fill(self) -> None:
        most_waiting = 1 if self._search.learns else _GROUPS_IN_WAITING
        while not self._halted and len(self._seats) < self._limit and len(self._waiting) < most_waiting:
            if (trial := self._queue.pop()) is None:
                return
            try:
                seat = Seat(trial, self._queue.resources_of(trial))
            except ValueError as error:
                self._fail(trial, error, retry=False)
                continue
            self._seats.add(seat)
            self._await_group(seat)

    def _await_group(self, seat: Seat) -> None:
        self._waiting[seat] = ready = seat.group.ready()
        self._expected[ready] = seat, self._start

    def _start(self, seat: Seat, _: object = None) -> None:
        try:
            devices = seat.devices()
        except GetTimeoutError:  # Its node has just been lost, and the next may be busy with our own trials.
            return self._await_group(seat)
        self._store.admit(seat.trial)
        self._store.write(record("start", seat.trial, devices=devices))
        self._progress.started(seat.trial)
        first_report = seat.begin(self._function, self._store.history.path.parent.name)
        self._expected[first_report] = seat, self._take_report

    def _take_report(self, seat: Seat, report: Report | None) -> None:
        trial = seat.trial
        if report is None:
            self._end(trial, None)
            return self._vacate(seat, True)
        metrics, checkpoint = _with_timing(trial, *report[:2]), report[2]
        result = record("result", trial, metrics=metrics, checkpoint=checkpoint)
        try:
            stopped_by = self._reason_to_stop(trial, metrics, checkpoint)
        except BaseException:
            self._store.write(result)
            raise
        if stopped_by:
            self._end(trial, stopped_by, result)  # In one write, so that no restore finds it unfinished.
            self._expected[seat.runner.stop.remote()] = seat, self._vacate
        else:
            self._store.write(result)
            self._expected[seat.runner.resume.remote()] = seat, self._take_report
            self._progress.got_result(trial)
        if checkpoint:
            self._drop_spare_checkpoints(trial)
        if isinstance(self._stop, Stopper) and self._stop.stop_all():
            self._stop_all("stop")

    def _reason_to_stop(self, trial: Trial, metrics: dict[str, Any], checkpoint: str | None) -> str | None:
        result = as_result(trial, metrics, checkpoint)
        pruned = self._schedule.stops(trial, result)
        if metrics.get("done") is True or _is_met(self._stop, trial.trial_id, result):
            return "stop"
        return "scheduler" if pruned else None

    def _drop_spare_checkpoints(self, trial: Trial) -> None:
        if (count := self._keep.num_to_keep) is None:
            return
        pairs = trial._checkpointed()[::-1]
        newest_first, best = [checkpoint for checkpoint, _ in pairs], []
        if metric := self._keep.checkpoint_score_attribute:
            best = _ranking.ranked_checkpoints(pairs, metric, self._keep.checkpoint_score_order)
        by_merit = list(dict.fromkeys([*best, *newest_first]))
        self._store.drop(trial, [spare for spare in by_merit[count:] if spare != newest_first[0]])

    def _end(self, trial: Trial, stopped_by: str | None, *before: Record) -> None:
        self._store.write(*before, record("end", trial, stopped_by=stopped_by))
        self._learn_from(trial)
        self._progress.ended(trial)
        while self._unchecked_names and trial.results:
            if not trial._values(name := self._unchecked_names.pop()):
                warnings.warn(f"{trial} has ended. {_ranking.why_no_best([trial], name)}", stacklevel=1)

    def _learn_from(self, trial: Trial) -> None:
        self._search.finished(trial)
        self._schedule.finished(trial)

    def _fail(self, trial: Trial, error: Exception, retry: bool = True) -> None:
        if trial.is_finished():
            return warnings.warn(f"{trial} failed while it was being stopped: {error}", stacklevel=1)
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
            return self._queue.first.appendleft(trial)
        trial.error = error
        self._learn_from(trial)
        if self._failures.fail_fast in ("raise", "RAISE"):
            raise error
        self._halted = bool(self._failures.fail_fast)

    def _stop_all(self, stopped_by: str) -> None:
        self._halted = True
        for seat in self._seats:
            if seat.trial.status == Trial.RUNNING:
                self._end(seat.trial, stopped_by)

    def _vacate(self, seat: Seat, reusable: bool) -> None:
        if not (self._reuse and reusable):
            return self._release(seat)
        self._seats.remove(seat)
        try:
            self._fill()
        finally:
            self._seats.add(seat)
        heir = next((other for other in self._waiting if other.resources == seat.resources), None)
        if heir is None:
            return self._release(seat)
        del self._expected[self._waiting.pop(heir)]
        self._release(heir)
        seat.trial = heir.trial
        self._start(seat)

    def _release(self, seat: Seat) -> None:
        self._seats.remove(seat)
        seat.release()


def _names_relied_on(tune_config: TuneConfig, run_config: RunConfig) -> set[str]:
    """The reported values that the settings name. Misspelt, one would silently do nothing."""
    names = [
        getattr(part, "metric", None) for part in (tune_config, tune_config.search_alg, tune_config.scheduler)
    ]
    names.append(getattr(tune_config.scheduler, "time_attr", None))
    names.append(getattr(run_config.checkpoint_config, "checkpoint_score_attribute", None))
    names.extend(run_config.stop if isinstance(run_config.stop, Mapping) else ())
    return set(filter(None, names))


def _with_timing(trial: Trial, metrics: dict[str, Any], took: float) -> dict[str, Any]:
    so_far = trial.last_result.get("time_total_s")
    automatic = {
        "training_iteration": len(trial.results) + 1,
        "time_this_iter_s": round(took, 6),
        "time_total_s": round(took + (so_far if isinstance(so_far, int | float) else 0), 6),
        "timestamp": int(time.time()),
    }
    return {**metrics, **{name: value for name, value in automatic.items() if name not in metrics}}
