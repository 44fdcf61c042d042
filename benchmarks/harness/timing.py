"""The measured process's side of a turn: read the plan, time each row, write the figures."""

import json
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass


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

    def rate(self, step: Callable[[], object], operations: int = 1) -> float:
        """Return operations per second, after a warm-up of half the timed stretch."""
        _steps_per_second(step, self.seconds / 2)
        return operations * _steps_per_second(step, self.seconds)

    def record(self, row: str, figure: float) -> None:
        self._write({"row": row, "figure": figure})

    def measure(self, rows: Iterable[Callable[[], float]]) -> None:
        """Record each planned row under its function's name. A row that fails does not stop the next."""
        for row in rows:
            if row.__name__ in self.rows:
                try:
                    self.record(row.__name__, row())
                except Exception:
                    self._write({"row": row.__name__, "error": traceback.format_exc()})

    def _write(self, entry: dict[str, object]) -> None:
        # Runtimes print, so figures go to a file; and at once, so that a later hang does not lose them.
        with open(self.output, "a") as file:
            print(json.dumps(entry), file=file)


def _steps_per_second(step: Callable[[], object], seconds: float) -> float:
    clock, steps = time.perf_counter, 0
    start = clock()
    while True:
        step()
        steps += 1
        if (took := clock() - start) >= seconds:
            return steps / took
