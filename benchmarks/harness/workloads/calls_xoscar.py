"""The rows of calls.py that xoscar can run. It has actors only, and every call is awaited."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from harness.timing import STARTS_PROCESSES, Plan

BATCH = 1000

began = time.perf_counter()
import uvloop  # noqa: E402
import xoscar  # noqa: E402


class Echo(xoscar.Actor):
    def echo(self, value: int) -> int:
        return value


class AsyncEcho(xoscar.StatelessActor):  # Takes no lock, so calls overlap as an async actor's do.
    async def echo(self, value: int) -> int:
        return value


class Rows:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.run = plan, uvloop.new_event_loop().run_until_complete
        self.pool = self.run(xoscar.create_actor_pool("127.0.0.1", n_process=plan.cores))

    def start(self, cls: type) -> Any:
        in_subprocess = xoscar.allocate_strategy.ProcessIndex(1)
        return self.run(
            xoscar.create_actor(cls, address=self.pool.external_address, allocate_strategy=in_subprocess)
        )

    def _rate(self, step: Callable[[], Awaitable[None]], operations: int) -> float:
        return self.plan.rate(lambda: self.run(step()), operations)

    def _one_at_a_time(self, actor: Any) -> float:
        async def step() -> None:
            for value in range(200):
                assert await actor.echo(value) == value

        return self._rate(step, 200)

    def _in_batches(self, actor: Any) -> float:
        async def step() -> None:
            assert await asyncio.gather(*map(actor.echo, range(BATCH))) == list(range(BATCH))

        return self._rate(step, BATCH)

    def actor_sync(self) -> float:
        return self._one_at_a_time(self.start(Echo))

    def async_actor_await(self) -> float:
        return self._one_at_a_time(self.start(AsyncEcho))

    def actor_batch(self) -> float:
        return self._in_batches(self.start(Echo))

    def async_actor_batch(self) -> float:
        return self._in_batches(self.start(AsyncEcho))

    def actor_cycle(self) -> float:
        async def step() -> None:
            address = await self.pool.append_sub_pool()  # The row gives each actor a process of its own.
            actor = await xoscar.create_actor(Echo, address=address)
            assert await actor.echo(7) == 7
            await self.pool.remove_sub_pool(address, force=True)

        return self.plan.rate(lambda: self.run(step()), stretch=STARTS_PROCESSES)


def main(plan: Plan) -> None:
    rows = Rows(plan)
    assert rows.run(rows.start(Echo).echo(1)) == 1
    plan.record("cold_start", 1 / (time.perf_counter() - began))
    plan.measure(getattr(rows, row) for row in plan.rows if row != "cold_start")
    rows.run(rows.pool.stop())


if __name__ == "__main__":
    main(Plan.from_argv())
