"""The measured process's side of a turn: read the plan, time each row, write the figures."""

import json
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

STARTS_PROCESSES = 2.5  # The `stretch` of the rows that do.


@dataclass(frozen=True)
class Plan:
    runtime: str
    rows: list[str]
    cores: int
    seconds: float
    output: str

    @classmethod
    def from_argv(cls) -> "Plan":
        return cls(**json.loads(sys.argv[1]))

    def rate(
        self,
        step: Callable[[], Any],
        operations: int = 1,
        *,
        check: Callable[[Any], None] | None = None,
        stretch: float = 1,
    ) -> float:
        """Return operations per second, after a first step and a warm-up.

        Args:
            check: Is given each step's result, off the clock.
            stretch: Lengthens the timing, for steps so slow on a peer that few would fit.
        """
        _steps_per_second(step, check, 0)  # Starts processes, which may take longer than the whole warm-up.
        _steps_per_second(step, check, self.seconds / 2)
        return operations * _steps_per_second(step, check, self.seconds * stretch)

    def record(self, row: str, figure: float) -> None:
        self._write({"row": row, "figure": figure})

    def measure(self, rows: Iterable[Callable[[], float]]) -> None:
        """Record each planned row under its function's name."""
        for row in rows:
            self.measure_as(row.__name__, row)

    def measure_as(self, row: str, figure: Callable[[], float]) -> None:
        """Record the row if it is planned. One that fails does not stop the next."""
        if row in self.rows:
            try:
                self.record(row, figure())
            except Exception:
                self._write({"row": row, "error": traceback.format_exc()})

    def _write(self, entry: dict[str, object]) -> None:
        # Runtimes print, so figures go to a file; and at once, so that a later hang does not lose them.
        with open(self.output, "a") as file:
            print(json.dumps(entry), file=file)


def _steps_per_second(step: Callable[[], Any], check: Callable[[Any], None] | None, seconds: float) -> float:
    clock, steps = time.perf_counter, 0
    start = clock()
    while True:
        result = step()
        if check:
            paused = clock()
            check(result)
            start += clock() - paused
        del result  # Releasing it is part of the step.
        steps += 1
        if (took := clock() - start) >= seconds:
            return steps / took
