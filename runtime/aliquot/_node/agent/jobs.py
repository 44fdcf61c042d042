"""The jobs that have work on this node, and the runtime environments that are ready for them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aliquot._core import decode_message
from aliquot._node.code.setups import Setup, Setups
from aliquot._node.processes.supervisor import Supervisor
from aliquot._runtime_env.uris import code_entries, is_snapshot
from aliquot._wire import messages
from aliquot._wire.specs import JobSpec, NodeSpec
from aliquot.exceptions import RuntimeEnvSetupError

_MOST_SETUPS = 256  # For each job. One that has been dropped is soon made again.


class Waiter(NamedTuple):
    """A worker that has no process yet."""

    say: Callable[[list[str]], bool]  # Prints in its name, unless it has been killed meanwhile.
    begin: Callable[[Setup], None]
    fail: Callable[[str], None]


class _Preparation:
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.waiters: list[Waiter] = []
        self.unsaid: list[str] = []  # Progress made before any worker was waiting.

    def say(self, lines: list[str]) -> None:
        self.unsaid = [*self.unsaid[-100:], *lines]
        if self.unsaid and any(waiter.say(self.unsaid) for waiter in self.waiters):
            self.unsaid = []


@dataclass(eq=False)
class LocalJob:
    spec: JobSpec
    public_id: int
    awaited_snapshots: set[str]  # Of its own environment. The driver hands them over after it has joined.
    setups: dict[bytes, Setup] = field(default_factory=dict)
    preparing: dict[bytes, _Preparation] = field(default_factory=dict)
    output_held: bool = False


class Jobs(dict[int, LocalJob]):
    def __init__(
        self,
        node: NodeSpec,
        supervisor: Supervisor,
        setups: Setups,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        self._node, self._supervisor, self._setups, self._spawn = node, supervisor, setups, spawn

    def add(self, message: messages.AddJob) -> None:
        snapshots = filter(is_snapshot, code_entries(decode_message(message.spec.runtime_env)))
        job = self[message.job] = LocalJob(message.spec, message.public_id, set(snapshots))
        if not job.awaited_snapshots:
            self._get_ahead(job)

    def on_snapshot(self, job_id: int, uri: str) -> None:
        if (job := self.get(job_id)) and uri in job.awaited_snapshots:
            job.awaited_snapshots.remove(uri)
            if not job.awaited_snapshots:
                self._get_ahead(job)

    def drop(self, message: messages.DropJob) -> None:
        gone = self.pop(message.job)
        for preparation in gone.preparing.values():
            preparation.task.cancel()
        if all(job.public_id != gone.public_id for job in self.values()):
            self._spawn(self._setups.release(gone.public_id))
        in_use = {setup.launch for job in self.values() for setup in job.setups.values()}
        for launch in {setup.launch for setup in gone.setups.values()} - in_use:
            self._supervisor.retire(launch)

    def set_up(self, job: LocalJob, runtime_env: bytes, waiter: Waiter | None) -> None:
        """The waiter begins or fails, at once if there is nothing to wait for."""
        setup = job.setups.get(runtime_env)
        if setup is None or (setup.venv and setup.venv.removed):
            setup = self._setups.at_once(job.spec, decode_message(runtime_env))
            if setup is None:
                self._wait(job, runtime_env, waiter)
                return
            self._remember(job, runtime_env, setup)
        if waiter is not None:
            waiter.begin(setup)

    def own_setups(self) -> list[Setup]:
        """Those that jobs were given at `init`, whose fork servers are kept warm."""
        return [setup for job in self.values() if (setup := job.setups.get(job.spec.runtime_env))]

    async def stop_preparing(self) -> None:
        if tasks := [each.task for job in self.values() for each in job.preparing.values()]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _get_ahead(self, job: LocalJob) -> None:
        """On the driver's node, make the job's own environment ready before its first call."""
        is_eager = decode_message(job.spec.runtime_env).get("config", {}).get("eager_install", True)
        if is_eager and not self._node.guest and job.spec.origin == self._node.address:
            self.set_up(job, job.spec.runtime_env, None)

    def _wait(self, job: LocalJob, runtime_env: bytes, waiter: Waiter | None) -> None:
        preparation = job.preparing.get(runtime_env)
        if preparation is None:
            preparation = job.preparing[runtime_env] = _Preparation()
            preparation.task = asyncio.create_task(self._prepare(job, runtime_env, preparation))
        if waiter is not None:
            preparation.waiters.append(waiter)
            preparation.say([])

    async def _prepare(self, job: LocalJob, runtime_env: bytes, preparation: _Preparation) -> None:
        try:
            setup = await self._setups.prepare(
                job.public_id, job.spec, decode_message(runtime_env), preparation.say
            )
        except Exception as error:
            is_explained = isinstance(error, RuntimeEnvSetupError)
            reason = str(error) if is_explained else f"The runtime_env could not be set up: {error!r}"
            for waiter in preparation.waiters:
                waiter.fail(reason)
        else:
            self._remember(job, runtime_env, setup)
            for waiter in preparation.waiters:
                waiter.begin(setup)
        finally:
            del job.preparing[runtime_env]

    def _remember(self, job: LocalJob, runtime_env: bytes, setup: Setup) -> None:
        if len(job.setups) >= _MOST_SETUPS:
            del job.setups[next(key for key in job.setups if key != job.spec.runtime_env)]
        job.setups[runtime_env] = setup
        if runtime_env == job.spec.runtime_env:
            self._supervisor.warm(setup.launch)
