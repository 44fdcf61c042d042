"""The rows of calls.py that Dask distributed can run, on a local cluster of one-thread processes."""

import asyncio
import time
from typing import Any

from harness.timing import Plan

BATCH = 1000


def echo(value: int) -> int:
    return value


class Echo:
    def echo(self, value: int) -> int:
        return value


class AsyncEcho:
    async def echo(self, value: int) -> int:
        return value


class Rows:
    def __init__(self, plan: Plan, client: Any) -> None:
        self.plan, self.client = plan, client

    def task_sync(self) -> float:
        def step() -> None:
            assert self.client.submit(echo, 7, pure=False).result() == 7

        return self.plan.rate(step)

    def task_batch(self) -> float:
        def step() -> None:
            assert self.client.gather(self.client.map(echo, range(BATCH), pure=False)) == list(range(BATCH))

        return self.plan.rate(step, BATCH)

    def wait_drain(self) -> float:
        from distributed import as_completed

        def drain() -> list[Any]:
            return list(as_completed(self.client.map(echo, range(BATCH), pure=False)))

        def check(finished: list[Any]) -> None:
            assert sorted(self.client.gather(finished)) == list(range(BATCH))

        return self.plan.rate(drain, BATCH, check=check)

    def actor_sync(self) -> float:
        actor = self.client.submit(Echo, actor=True).result()

        def step() -> None:
            assert actor.echo(7).result() == 7

        return self.plan.rate(step)

    def actor_batch(self) -> float:
        return self._in_batches(Echo)

    def async_actor_batch(self) -> float:
        return self._in_batches(AsyncEcho)

    def _in_batches(self, cls: type) -> float:
        actor = self.client.submit(cls, actor=True).result()

        def step() -> None:
            futures = [actor.echo(value) for value in range(BATCH)]
            assert [future.result() for future in futures] == list(range(BATCH))

        return self.plan.rate(step, BATCH)

    def async_actor_await(self) -> float:
        actor = self.client.submit(AsyncEcho, actor=True).result()

        async def calls() -> None:
            for value in range(200):
                assert await actor.echo(value) == value

        loop = self.client.loop.asyncio_loop  # Dask's futures are awaited on its client's own loop.
        return self.plan.rate(lambda: asyncio.run_coroutine_threadsafe(calls(), loop).result(), 200)

    def put_get_small(self) -> float:
        def step() -> None:
            assert self.client.scatter(7, hash=False, direct=True).result() == 7

        return self.plan.rate(step)

    def put_100mb(self) -> float:
        from harness.workloads import arrays

        return arrays.round_trips_per_second(
            self.plan, lambda array: self.client.scatter(array, hash=False, direct=True).result()
        )


def main(plan: Plan) -> None:
    began = time.perf_counter()
    from distributed import Client

    shape = {"n_workers": plan.cores, "threads_per_worker": 1}
    with Client(**shape, host="127.0.0.1", dashboard_address=None, direct_to_workers=True) as client:
        assert client.submit(echo, 1).result() == 1
        plan.record("cold_start", 1 / (time.perf_counter() - began))
        rows = Rows(plan, client)
        plan.measure(getattr(rows, row) for row in plan.rows if row != "cold_start")


if __name__ == "__main__":
    main(Plan.from_argv())
