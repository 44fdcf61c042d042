"""The put_100mb row, for any runtime."""

from collections.abc import Callable

import numpy as np

from harness.timing import Plan


def round_trips_per_second(plan: Plan, put_and_get: Callable[[np.ndarray], np.ndarray]) -> float:
    array = np.arange(100_000_000 // 8, dtype=float)

    def step() -> None:
        array[-1] += 1  # Or a store's reused pages would hold the right answer without being written.
        assert put_and_get(array)[-1] == array[-1]

    for _ in range(30):  # The first writes pay for a store's pages, and a peer may walk through all of them.
        step()
    rate = plan.rate(step)
    array += 1
    assert np.array_equal(put_and_get(array), array)
    return rate
