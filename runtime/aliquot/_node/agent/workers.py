"""The worker processes of one node."""

from __future__ import annotations

import asyncio
import errno
import os
import resource
import signal
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from aliquot._core import BOARD_SIZE, Board, decode_message, encode_message, memfd_create
from aliquot._node.agent.inspector import final_history
from aliquot._node.agent.peer import Peer
from aliquot._node.forking.channel import close_all
from aliquot._node.forking.environment import WORKER_ENTRY, inherited_from, launch_for
from aliquot._node.machine.devices import device_environment
from aliquot._node.machine.memory_watch import MemoryWatch
from aliquot._node.processes.supervisor import Exit, Launch, Supervisor
from aliquot._runtime_env import DEVICE_VARIABLES, chooses_own_devices, variables
from aliquot._wire import messages
from aliquot._wire.specs import Identity, JobSpec
from aliquot.exceptions import RuntimeEnvSetupError

if TYPE_CHECKING:
    from aliquot._node.agent.agent import Agent
    from aliquot._node.code.shipping import CodeCopies

_KEPT_DESCRIPTORS = 32  # No new worker gets these, so that callers can still reach the present ones.


@dataclass
class LocalJob:
    spec: JobSpec
    public_id: int
    launches: dict[bytes, tuple[Launch, Mapping[str, Any]]] = field(default_factory=dict)


@dataclass
class LocalWorker:
    peer: Peer
    board: Board
    unspawned: list[int]  # Its descriptors, until it is forked.
    lease: int = 0
    kill_timer: asyncio.TimerHandle | None = None


class Workers:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.supervisor = Supervisor(WORKER_ENTRY, self._on_output, self._on_exit)
        self.running: dict[int, LocalWorker] = {}
        self.code: CodeCopies | None = None
        self._newest = 0  # Workers start in the order of their ids.
        self._news = asyncio.Event()
        self._jobs: dict[int, LocalJob] = {}
        self._memory = MemoryWatch(
            lambda used, limit: agent.report(messages.MemoryShort(used, limit)), os.environ
        )

    def add_job(self, message: messages.AddJob) -> None:
        job = self._jobs[message.job] = LocalJob(message.spec, message.public_id)
        if not self._agent.spec.guest and not self._needs_code(job, job.spec.runtime_env):
            self.supervisor.warm(self._launch(job, job.spec.runtime_env)[0])

    def drop_job(self, message: messages.DropJob) -> None:
        gone = self._jobs.pop(message.job)
        if self.code is not None and all(job.public_id != gone.public_id for job in self._jobs.values()):
            self._agent.spawn(self.code.discard(gone.public_id))
        dropped = {launch for launch, _ in gone.launches.values()}
        in_use = {launch for job in self._jobs.values() for launch, _ in job.launches.values()}
        for launch in dropped - in_use:
            self.supervisor.retire(launch)

    def start(self, message: messages.StartWorker) -> None:
        id, job = message.worker, self._jobs[message.job]
        self._newest = id
        self._news.set()
        try:
            ours, board, theirs = self._connections()
        except OSError as error:
            reason = f"the agent could not open its connections: {error.strerror}. Raise `ulimit -n`."
            self._agent.report(messages.WorkerExited(id, 0, None, None, "", reason, 0, b"", ()))
            return
        self.running[id] = LocalWorker(self._agent.add_client(id, ours), board, theirs)
        if self._needs_code(job, message.runtime_env):
            self._agent.spawn(self._spawn_with_code(job, message))
        else:
            self._spawn(job, message)

    async def heard_of(self, worker: int) -> None:
        while self._newest < worker:
            self._news.clear()
            await self._news.wait()

    def _needs_code(self, job: LocalJob, encoded: bytes) -> bool:
        return job.spec.origin != self._agent.spec.address and encoded not in job.launches

    async def _spawn_with_code(self, job: LocalJob, message: messages.StartWorker) -> None:
        assert self.code is not None
        if message.worker not in self.running:
            return
        try:
            spec, runtime_env = await self.code.localise(
                job.public_id,
                job.spec,
                decode_message(message.runtime_env),
                lambda text: self._on_output(message.worker, 0, 2, [f"aliquot: {text}"]),
            )
        except RuntimeEnvSetupError as error:
            self._abandon(message.worker, Exit(0, None, None, "", str(error)))
            return
        job.launches.setdefault(message.runtime_env, (launch_for(spec, runtime_env), runtime_env))
        if message.worker in self.running:
            self._spawn(job, message)

    def _abandon(self, id: int, exit: Exit) -> None:
        if (worker := self.running.get(id)) and worker.unspawned:
            close_all(worker.unspawned)
            self._on_exit(id, exit)

    def _spawn(self, job: LocalJob, message: messages.StartWorker) -> None:
        id, worker = message.worker, self.running[message.worker]
        theirs, worker.unspawned = worker.unspawned, []
        launch, runtime_env = self._launch(job, message.runtime_env)
        asked = variables(runtime_env, inherited_from(job.spec))
        keeps_list = _keeps_device_list({**job.spec.environ, **asked}, asked, message.visible_gpus)
        visible = tuple(range(len(self._agent.inventory.devices))) if keeps_list else message.visible_gpus
        identity = self._agent.complete(
            Identity(id, id, job.public_id, job.spec.namespace, message.runtime_env, visible_gpus=visible)
        )
        env = {**self._variables(job, message, keeps_list), **asked}
        cwd = job.spec.cwd if os.path.isdir(job.spec.cwd) else None
        payload = encode_message((identity, message.is_actor, runtime_env))  # With this node's paths.
        self.supervisor.spawn(id, launch, env, cwd, payload, theirs)
        self._memory.start()

    def kill(self, message: messages.KillWorker) -> None:
        self._abandon(message.worker, Exit(0, None, int(signal.SIGKILL), "", None))
        worker = self.running.get(message.worker)
        if worker is not None and message.grace and worker.kill_timer is None:
            worker.kill_timer = asyncio.get_running_loop().call_later(
                message.grace, self.supervisor.kill, message.worker
            )
        elif not message.grace:
            self.supervisor.kill(message.worker)

    def open_lease(self, id: int, lease: int) -> None:
        if worker := self.running.get(id):
            worker.lease = lease
            worker.board.open_lease(lease)

    def close_lease(self, id: int, lease: int) -> None:
        if (worker := self.running.get(id)) and (started := worker.board.close_lease(lease)) >= 0:
            self._agent.report(messages.LeaseClosed(id, lease, started))

    async def close(self) -> None:
        self._memory.stop()
        await self.supervisor.close()
        if self.code is not None:
            self.code.close()

    def _connections(self) -> tuple[int, Board, list[int]]:
        """Our end of the worker's socket, its board, and the descriptors that it gets."""
        with ExitStack() as undo:
            ours, theirs = map(undo.enter_context, socket.socketpair())
            arena = os.dup(self._agent.store.fd)
            undo.callback(os.close, arena)
            memory = memfd_create("aliquot-board")
            undo.callback(os.close, memory)
            # The kernel gives out the lowest free number, so a high one means that few are left.
            if memory >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _KEPT_DESCRIPTORS:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            os.ftruncate(memory, BOARD_SIZE)
            board = Board(memory)
            undo.pop_all()
        return ours.detach(), board, [theirs.detach(), arena, memory]

    def _launch(self, job: LocalJob, encoded: bytes) -> tuple[Launch, Mapping[str, Any]]:
        if encoded not in job.launches:
            runtime_env = decode_message(encoded)
            job.launches[encoded] = launch_for(job.spec, runtime_env), runtime_env
        return job.launches[encoded]

    def _variables(
        self, job: LocalJob, message: messages.StartWorker, keeps_list: bool
    ) -> dict[str, str | None]:
        inventory = self._agent.inventory
        env: dict[str, str | None]
        if keeps_list:  # The machine's own, even if the driver is the child of a worker that saw less.
            env = {name: os.environ.get(name) for name in DEVICE_VARIABLES} | inventory.env
        else:
            env = device_environment(inventory, message.visible_gpus)
        if "OMP_NUM_THREADS" not in job.spec.environ:
            env["OMP_NUM_THREADS"] = str(message.threads)
        return {**env, "RAY_ADDRESS": self._agent.address, "ALIQUOT_ADDRESS": None}

    def _on_output(self, id: int, pid: int, stream: int, lines: list[str]) -> None:
        call = self.running[id].board.latest_name()
        self._agent.report(messages.Printed(id, pid, stream, tuple(lines), call))

    def _on_exit(self, id: int, exit: Exit) -> None:
        worker = self.running.pop(id)
        worker.peer.close_after_reading()
        if worker.kill_timer is not None:
            worker.kill_timer.cancel()
        if not self.running:
            self._memory.stop()
        self._agent.store_service.forget_client(id)
        board = worker.board
        self._agent.report(
            messages.WorkerExited(
                id,
                exit.pid,
                exit.code,
                exit.signal,
                exit.stderr_tail,
                exit.start_error,
                board.close_lease(worker.lease),
                board.last_replies(),
                final_history(board),
                worker.lease,
            )
        )


def _keeps_device_list(settings: Mapping[str, str], asked: Mapping[str, str], gpus: tuple[int, ...]) -> bool:
    if chooses_own_devices(settings):
        return True
    return not gpus and (
        settings.get("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO") == "0"
        or any(name in asked for name in DEVICE_VARIABLES)
    )
