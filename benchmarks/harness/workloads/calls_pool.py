"""The rows of calls.py that the standard library's process pool can run."""

import time

from harness.timing import Plan

BATCH = 1000


def echo(value: int) -> int:
    return value


def main(plan: Plan) -> None:
    began = time.perf_counter()
    from concurrent.futures import Future, ProcessPoolExecutor, as_completed

    def task_sync() -> float:
        def step() -> None:
            assert pool.submit(echo, 7).result() == 7

        return plan.rate(step)

    def task_batch() -> float:
        def step() -> None:
            assert list(pool.map(echo, range(BATCH))) == list(range(BATCH))

        return plan.rate(step, BATCH)

    def wait_drain() -> float:
        def drain() -> list[Future[int]]:
            return list(as_completed([pool.submit(echo, value) for value in range(BATCH)]))

        def check(finished: list[Future[int]]) -> None:
            assert sorted(future.result() for future in finished) == list(range(BATCH))

        return plan.rate(drain, BATCH, check=check)

    with ProcessPoolExecutor(plan.cores) as pool:
        assert pool.submit(echo, 1).result() == 1
        plan.record("cold_start", 1 / (time.perf_counter() - began))
        plan.measure([task_sync, task_batch, wait_drain])


if __name__ == "__main__":
    main(Plan.from_argv())
