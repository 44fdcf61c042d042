"""The worker processes of one node."""

from __future__ import annotations

import asyncio
import errno
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from aliquot._core import BOARD_SIZE, Board, encode_message, memfd_create
from aliquot._node.agent.gpus import Gpus
from aliquot._node.agent.jobs import Jobs, LocalJob, Waiter
from aliquot._node.agent.peer import Peer
from aliquot._node.agent.preloads import Preloads
from aliquot._node.code.setups import Setup, Setups
from aliquot._node.forking.channel import close_all
from aliquot._node.forking.environment import WORKER_ENTRY
from aliquot._node.machine.devices import device_environment
from aliquot._node.machine.memory_watch import MemoryWatch
from aliquot._node.machine.resources import Offer
from aliquot._node.processes.supervisor import Exit, Supervisor
from aliquot._node.store.service import StoreService
from aliquot._runtime_env import DEVICE_VARIABLES, chooses_own_devices
from aliquot._wire import messages
from aliquot._wire.payloads import failure
from aliquot._wire.specs import Identity

_KEPT_DESCRIPTORS = 32  # No new worker gets these, so that callers can still reach the present ones.


@dataclass
class LocalWorker:
    job: LocalJob
    peer: Peer
    board: Board
    unspawned: list[int]  # Its descriptors, until it is forked.
    setup: Setup | None = None
    lease: int = 0
    kill_timer: asyncio.TimerHandle | None = None


class Workers:
    def __init__(
        self,
        offer: Offer,
        store: StoreService,
        report: Callable[[Any], None],
        add_client: Callable[[int, int], Peer],
        complete: Callable[[Identity], Identity],
        spawn: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        self._store, self._report = store, report
        self._add_client, self._complete = add_client, complete
        self.supervisor = Supervisor(WORKER_ENTRY, self._on_output, self._on_exit)
        self.setups = Setups(offer.spec, self.supervisor, self._venvs_in_use)
        self.jobs = Jobs(offer.spec, self.supervisor, self.setups, spawn)
        self.gpus = Gpus(offer.inventory, self.supervisor.keepers, report)
        self.preloads = Preloads()
        self.running: dict[int, LocalWorker] = {}
        self._newest = 0  # Workers start in the order of their ids.
        self._news = asyncio.Event()
        self._memory = MemoryWatch(lambda used, limit: report(messages.MemoryShort(used, limit)), os.environ)

    def start(self, message: messages.StartWorker) -> None:
        id, job = message.worker, self.jobs[message.job]
        self._newest = id
        self._news.set()
        try:
            ours, board, theirs = self._connections()
        except OSError as error:
            reason = f"the agent could not open its connections: {error.strerror}. Raise `ulimit -n`."
            self._report(messages.WorkerExited(id, 0, None, None, "", reason, 0, b"", ()))
            return
        self.running[id] = LocalWorker(job, self._add_client(id, ours), board, theirs)
        waiter = Waiter(partial(self._say, id), partial(self._spawn, message), partial(self._fail_setup, id))
        self.jobs.set_up(job, message.runtime_env, waiter)

    async def heard_of(self, worker: int) -> None:
        while self._newest < worker:
            self._news.clear()
            await self._news.wait()

    def hold_output(self, job_id: int, held: bool) -> None:
        """Make a job's workers wait when they next print, or let them go on."""
        job = self.jobs.get(job_id)
        if job is None or job.output_held == held:
            return
        job.output_held = held
        for id, worker in self.running.items():
            if worker.job is job:
                self.supervisor.hold_output(id, held)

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
            self._report(messages.LeaseClosed(id, lease, started))

    async def close(self) -> None:
        self._memory.stop()
        self.gpus.close()
        await self.jobs.stop_preparing()
        await self.supervisor.close()
        self.setups.close()

    def _say(self, id: int, lines: list[str]) -> bool:
        if id in self.running:
            self._report(messages.Printed(id, 0, 2, tuple(lines)))
        return id in self.running

    def _fail_setup(self, id: int, reason: str) -> None:
        if worker := self.running.get(id):  # It ends as one would whose own setup hook had failed.
            worker.peer.on_message(messages.Ending(failure("RuntimeEnvSetupError", reason)))
            self._abandon(id, Exit(0, 1, None, "", None))

    def _abandon(self, id: int, exit: Exit) -> None:
        if (worker := self.running.get(id)) and worker.unspawned:
            close_all(worker.unspawned)
            self._on_exit(id, exit)

    def _spawn(self, message: messages.StartWorker, setup: Setup) -> None:
        id, worker = message.worker, self.running.get(message.worker)
        if worker is None:  # It was killed while it waited.
            return
        job, asked = worker.job, setup.variables
        settings = {**job.spec.environ, **asked}
        try:
            allowance = self.gpus.admit(message, settings)
        except ValueError as error:
            self._fail_setup(id, str(error))
            return
        theirs, worker.unspawned, worker.setup = worker.unspawned, [], setup
        keeps_list = _keeps_device_list(settings, asked, message.visible_gpus)
        visible = tuple(range(len(self.gpus.inventory.devices))) if keeps_list else message.visible_gpus
        identity = self._complete(
            Identity(id, id, job.public_id, job.spec.namespace, message.runtime_env, visible_gpus=visible)
        )
        env = {**self._variables(job, message, keeps_list), "RAY_ADDRESS": identity.address, **asked}
        if allowance.budgets:
            identity = identity._replace(gpu_budget=min(allowance.budgets.values()), gpu_caps=allowance.caps)
            env |= allowance.variables
        cwd = job.spec.cwd if os.path.isdir(job.spec.cwd) else None
        payload = encode_message((identity, message.is_actor, setup.env))
        launch = self.preloads.launch_for(message, setup, env)
        self.supervisor.spawn(id, launch, env, cwd, payload, theirs, allowance.cores)
        self._memory.start()

    def _venvs_in_use(self) -> set[object]:
        setups = (*self.jobs.own_setups(), *(worker.setup for worker in self.running.values()))
        return {setup.venv for setup in setups if setup}

    def _connections(self) -> tuple[int, Board, list[int]]:
        """Our end of the worker's socket, its board, and the descriptors that it gets."""
        with ExitStack() as undo:
            ours, theirs = map(undo.enter_context, socket.socketpair())
            arena = os.dup(self._store.store.fd)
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

    def _variables(
        self, job: LocalJob, message: messages.StartWorker, keeps_list: bool
    ) -> dict[str, str | None]:
        inventory = self.gpus.inventory
        env: dict[str, str | None]
        if keeps_list:  # The machine's own, even if the driver is the child of a worker that saw less.
            env = {name: os.environ.get(name) for name in DEVICE_VARIABLES} | inventory.env
        else:
            env = device_environment(inventory, message.visible_gpus)
        if "OMP_NUM_THREADS" not in job.spec.environ:
            env["OMP_NUM_THREADS"] = str(message.threads)
        return {**env, "ALIQUOT_ADDRESS": None}

    def _on_output(self, id: int, pid: int, stream: int, lines: list[str]) -> None:
        worker = self.running[id]
        self._report(messages.Printed(id, pid, stream, tuple(lines), worker.board.latest_name()))
        if worker.job.output_held:
            self.supervisor.hold_output(id, True)

    def _on_exit(self, id: int, exit: Exit) -> None:
        worker = self.running.pop(id)
        worker.peer.close_after_reading()
        if worker.kill_timer is not None:
            worker.kill_timer.cancel()
        if not self.running:
            self._memory.stop()
        self._store.forget_client(id)
        self.gpus.forget(id)
        self.preloads.forget(id)
        board = worker.board
        self._report(
            messages.WorkerExited(
                id,
                exit.pid,
                exit.code,
                exit.signal,
                exit.stderr_tail,
                exit.start_error,
                board.close_lease(worker.lease),
                board.last_replies(),
                _final_history(board),
                worker.lease,
            )
        )


def _final_history(board: Board) -> tuple[tuple[Any, ...], ...]:
    """A dead worker's recorded calls. Those that it left unfinished have failed just now."""
    now = time.time()
    return tuple(call if call[4] else (*call[:4], now, True) for call in board.history() if call[2])


def _keeps_device_list(settings: Mapping[str, str], asked: Mapping[str, str], gpus: tuple[int, ...]) -> bool:
    if chooses_own_devices(settings):
        return True
    return not gpus and (
        settings.get("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO") == "0"
        or any(name in asked for name in DEVICE_VARIABLES)
    )
