"""The loop that runs a sweep: it gives trials slots, and carries their reports and the replies."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import aliquot
from aliquot.exceptions import GetTimeoutError, RayError, RayTaskError
from aliquot.tune._config import TuneConfig
from aliquot.tune._running.queue import TrialQueue
from aliquot.tune._running.slot import TrialSlot
from aliquot.tune._running.sweep import Sweep
from aliquot.tune._trial.session import Report
from aliquot.tune.experiment import Trial
from aliquot.tune.search._searcher import Search

_GROUPS_IN_WAITING = 16  # Enough to keep the cluster full, and to show an autoscaler the demand.
_CLEANUP_VARIABLE = "TUNE_FORCE_TRIAL_CLEANUP_S"

Handler = Callable[[TrialSlot, Any], None]


class Driver:
    def __init__(
        self, trainable: Any, sweep: Sweep, queue: TrialQueue, search: Search, config: TuneConfig
    ) -> None:
        self._trainable, self._sweep, self._queue = trainable, sweep, queue
        self._reuse = config.reuse_actors
        self._limit = min(config.max_concurrent_trials or math.inf, search.max_concurrent or math.inf)
        self._most_waiting = 1 if search.learns else _GROUPS_IN_WAITING
        budget = config.time_budget_s
        budget = budget.total_seconds() if isinstance(budget, timedelta) else budget
        self._deadline = math.inf if budget is None else time.monotonic() + budget
        self._cleanup_seconds = cleanup_seconds()
        self._slots: set[TrialSlot] = set()
        self._waiting: dict[TrialSlot, None] = {}  # Those whose group is not placed yet, oldest first.
        self._leaving: dict[TrialSlot, float] = {}  # Those that only clean up, and when they are killed.
        self._expected: dict[Any, tuple[TrialSlot, Handler]] = {}

    def run(self) -> None:
        try:
            self._fill()
            while self._expected:
                with self._sweep.step():
                    self._handle_next()
                    self._enforce_deadlines()
                    self._fill()
            self._sweep.finish()
        finally:
            for slot in self._slots:
                with contextlib.suppress(RayError):  # The runtime's own end must not hide its cause.
                    slot.release()

    def _handle_next(self) -> None:
        if (now := time.monotonic()) >= self._deadline:
            return
        until = min(self._deadline, now + self._sweep.longest_step, *self._leaving.values())
        timeout = None if until == math.inf else max(0, until - now)
        for reference in aliquot.wait(list(self._expected), timeout=timeout)[0]:
            slot, handler = self._expected.pop(reference)
            try:
                value = aliquot.get(reference)
            except RayError as error:
                aliquot.nodes()  # Raises if the whole runtime is gone, which is no failure of this trial.
                self._on_error(slot, error)
            else:
                handler(slot, value)

    def _enforce_deadlines(self) -> None:
        now = time.monotonic()
        if now >= self._deadline:
            self._deadline = math.inf
            self._sweep.halt("time_budget_s")
        for slot in [slot for slot, deadline in self._leaving.items() if now >= deadline]:
            expected = [reference for reference, (owner, _) in self._expected.items() if owner is slot]
            if aliquot.wait(expected, timeout=0)[0]:
                continue  # It is we who are late, perhaps through a slow callback.
            self._release(slot)
            warnings.warn(
                f"{slot.trial} was killed, because its cleanup took more than {self._cleanup_seconds:g} s. "
                f"Set {_CLEANUP_VARIABLE} to allow more.",
                stacklevel=1,
            )

    def _fill(self) -> None:
        while not self._sweep.halted and len(self._slots) < self._limit:
            trial = self._queue.pop(self._may_start) if len(self._waiting) < self._most_waiting else None
            if trial is None:
                return
            try:
                slot = TrialSlot(trial, self._queue.resources_of(trial))
            except ValueError as error:
                self._sweep.failed(trial, error, retry=False)
            else:
                self._slots.add(slot)
                self._await_group(slot)
        if self._sweep.halted:
            for slot in self._slots - self._leaving.keys():
                if self._queue.runs_class and slot.trial.is_finished() and slot not in self._waiting:
                    self._leaving[slot] = time.monotonic() + self._cleanup_seconds  # Stops after its step.
                else:
                    self._release(slot)

    def _may_start(self, trial: Trial) -> bool:
        """Not while its last run is still cleaning up, in the same folder."""
        return not self._sweep.holds_back(trial) and all(slot.trial is not trial for slot in self._slots)

    def _await_group(self, slot: TrialSlot) -> None:
        self._waiting[slot] = None
        self._expected[slot.group.ready()] = slot, self._start

    def _start(self, slot: TrialSlot, _: object = None) -> None:
        try:
            devices = slot.devices()
        except GetTimeoutError:  # Its node has just been lost, and the next may be busy with our own trials.
            return self._await_group(slot)
        self._waiting.pop(slot, None)
        self._sweep.started(slot.trial, devices)
        first_report, end = slot.begin(self._trainable)
        self._expected[first_report] = slot, self._on_report
        self._expected[end] = slot, self._on_end

    def _on_report(self, slot: TrialSlot, report: Report | None) -> None:
        if report is None:
            return
        others_wait = bool(self._waiting or self._queue.ahead)
        reply = "stop" if slot in self._leaving else self._sweep.reported(slot.trial, report, others_wait)
        self._expected[slot.reply(reply)] = slot, self._on_report
        if reply == "stop":
            self._leaving[slot] = time.monotonic() + self._cleanup_seconds

    def _on_end(self, slot: TrialSlot, needs_closing: bool) -> None:
        if slot not in self._leaving:
            self._sweep.returned(slot.trial)
        self._forget(slot)
        if self._reuse and (trial := self._successor(slot)):
            slot.trial = trial
            self._start(slot)
        elif needs_closing:
            self._close(slot)
        else:
            self._release(slot)

    def _on_error(self, slot: TrialSlot, error: RayError) -> None:
        was_leaving = slot in self._leaving
        if isinstance(error, RayTaskError) and not slot.is_closing:
            self._close(slot)
        else:
            self._release(slot)
        if was_leaving:
            warnings.warn(f"{slot.trial} failed while it was being stopped: {error}", stacklevel=1)
        else:
            self._sweep.failed(slot.trial, error)

    def _successor(self, slot: TrialSlot) -> Trial | None:
        """Take the next trial that needs the same resources out of the line for a group."""
        self._slots.remove(slot)  # It no longer counts against the limit.
        try:
            self._fill()
        finally:
            self._slots.add(slot)
        for other in self._waiting:
            if other.resources == slot.resources:
                self._release(other)
                return other.trial
        return None

    def _close(self, slot: TrialSlot) -> None:
        self._forget(slot)
        self._leaving[slot] = time.monotonic() + self._cleanup_seconds
        self._expected[slot.close()] = slot, self._release

    def _release(self, slot: TrialSlot, _: object = None) -> None:
        self._forget(slot)
        self._slots.remove(slot)
        slot.release()

    def _forget(self, slot: TrialSlot) -> None:
        self._waiting.pop(slot, None)
        self._leaving.pop(slot, None)
        self._expected = {ref: entry for ref, entry in self._expected.items() if entry[0] is not slot}


def cleanup_seconds() -> float:
    """How long a trial's `finally` blocks may take, and then its `atexit` hooks."""
    text = os.environ.get(_CLEANUP_VARIABLE) or "10"
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) or math.inf
    raise ValueError(f"{_CLEANUP_VARIABLE} must be a number of seconds, or 0 for no limit, not {text!r}.")
