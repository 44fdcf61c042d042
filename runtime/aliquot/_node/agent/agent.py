"""One machine's agent: its clients' connections, its workers, and its object store.

Other machines plug in at three places. `uplink` carries events to the controller and `deliver` takes its
actions, in order, be it in this process or on the head. `remote` reaches other agents: a socket from
`remote.dial_worker` ends at their `introduce`.
"""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Protocol

from aliquot._core import FrameError
from aliquot._node.agent.inspector import Inspector
from aliquot._node.agent.peer import Peer
from aliquot._node.agent.printing import Printing
from aliquot._node.agent.workers import Workers
from aliquot._node.machine.exits import watch_exit
from aliquot._node.machine.resources import Offer
from aliquot._node.store.service import StoreService
from aliquot._wire import greeting, local, messages
from aliquot._wire.forms import check_form
from aliquot._wire.payloads import failure
from aliquot._wire.specs import Identity
from aliquot.exceptions import ObjectLostError, RayError

ACCEPT_PAUSE_SECONDS = 0.1


class Remote(Protocol):
    async def dial_worker(self, address: str, worker: int, caller: int) -> socket.socket: ...
    async def fetch(self, blob: int) -> None: ...
    async def prefetch(self, blobs: Sequence[int], client: int) -> None: ...


class Agent:
    def __init__(
        self,
        offer: Offer,
        spill_directory: str | None,
        uplink: Callable[[int, Any], None],
        role: local.Role | None = None,
    ) -> None:
        self.spec, self.inventory, self.uplink = offer.spec, offer.inventory, uplink
        self.remote: Remote | None = None
        self.finished = asyncio.Event()
        self.clients: dict[int, Peer] = {}
        self.store_service = StoreService(
            self.spec.id, offer.store_bytes, spill_directory, self._fetch, self.clients, uplink
        )
        self.store = self.store_service.store
        self.workers = Workers(
            offer, self.store_service, self.report, self.add_client, self.complete, self.spawn
        )
        self._printing = Printing(self.workers.hold_output)
        self._inspector = inspector = Inspector(
            self.workers.gpus,
            self.workers.running,
            self.workers.supervisor.pid,
            self.store.stats,
            self.report,
        )
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener, self.address = local.listen(role)
        self.from_controller: dict[type, Callable[[Any], object]] = {
            messages.AddJob: self.workers.jobs.add,
            messages.DropJob: self.workers.jobs.drop,
            messages.StartWorker: self.workers.start,
            messages.KillWorker: self.workers.kill,
            **self.store_service.from_controller,
            messages.Inquiry: lambda inquiry: self.spawn(inspector.answer(inquiry)),
            messages.Dismiss: lambda message: self.finished.set(),
        }
        self._from_clients: dict[type, Callable[[int, Any], None]] = {
            messages.Connect: self._on_connect,
            messages.OutputBacklog: self._printing.on_backlog,
            messages.Prefetch: self._on_prefetch,
            messages.Imported: self.workers.preloads.on_imported,
            **self.store_service.from_clients,
        }

    async def run(self) -> None:
        """Serve until `finished` is set. No worker is left when this returns."""
        self.workers.gpus.start_watching()
        self._resume_accepting()
        reporting = self._loop.create_task(self._inspector.report_loads())
        try:
            await self.finished.wait()
        finally:
            reporting.cancel()
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()
            await self.workers.close()
            self.store.abandon()  # While drivers' pins still count.
            for peer in list(self.clients.values()):
                peer.close()

    def report(self, event: Any) -> None:
        if not (self.finished.is_set() and type(event) is messages.WorkerExited):  # Or it would be replaced.
            self.uplink(0, event)

    def deliver(self, client: int, message: Any) -> None:
        kind = type(message)
        if not client:
            self.from_controller[kind](message)
            return
        if kind is messages.BeginLease:
            self.workers.open_lease(client, message.lease)
        elif kind is messages.EndLease and message.now:
            self.workers.close_lease(client, message.lease)
        if (peer := self.clients.get(client)) is None:
            return
        if kind is messages.Welcome:
            self._printing.add_driver(client, message.identity.job, peer)
            self._welcome(peer, message.identity)
            self.store_service.joining.discard(client)
        elif kind is messages.Output:
            self._printing.send(client, message)
        else:
            _send_if_it_fits(peer, message)

    def complete(self, identity: Identity) -> Identity:
        as_given = str if self.inventory.from_list else int
        return identity._replace(
            node=self.spec.id,
            host=self.spec.host,
            address=self.address,
            arena_size=self.store.capacity,
            device_ids=tuple(as_given(device.id) for device in self.inventory.devices),
        )

    def add_client(self, id: int, fd: int) -> Peer:
        peer = self.clients[id] = Peer(fd, partial(self._on_message, id), partial(self._forget, id))
        return peer

    def add_driver(self, sock: socket.socket, pid: int, on_left: Callable[[], None] | None = None) -> None:
        """A driver's end is seen by its pid too, since a child that it forked can keep the socket open."""
        id = int.from_bytes(os.urandom(7), "big") | 1 << 56  # Above every worker's.
        exited = watch_exit(pid) if pid else -1  # A driver in another pid namespace has no pid here.
        peer = self.add_client(id, sock.detach())
        self.store_service.joining.add(id)

        def on_end() -> None:
            if exited >= 0:
                self._loop.remove_reader(exited)
                os.close(exited)
            del self.clients[id]
            self.store_service.forget_client(id)
            self._printing.forget(id)
            self.report(messages.DriverLeft(id))
            if on_left is not None:
                on_left()

        peer.on_message, peer.on_end = partial(self._on_greeting, id, peer), on_end
        peer.refusal_for = greeting.refusal_for
        if exited >= 0:
            self._loop.add_reader(exited, peer.close_after_reading)

    def introduce(self, worker: int, caller: int, fd: int) -> None:
        """Hand a worker its end of a caller's socket. If the worker is gone, the socket is closed."""
        if peer := self.clients.get(worker):
            peer.send(messages.Caller(caller, caller in self.clients), fd)
        else:
            os.close(fd)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _forget(self, id: int) -> None:
        del self.clients[id]

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
            with sock:
                if (pid := local.peer_pid(sock)) is not None:
                    self.add_driver(sock, pid)
        except (BlockingIOError, ProcessLookupError):
            pass
        except OSError:  # Out of descriptors. The listener stays readable, so look away for a moment.
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(ACCEPT_PAUSE_SECONDS, self._resume_accepting)

    def _resume_accepting(self) -> None:
        if not self.finished.is_set():
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _on_greeting(self, id: int, peer: Peer, message: Any) -> None:
        if type(message) is messages.KeepSnapshot:
            check_form(message)
            self.spawn(self._keep_snapshot(peer, message, peer.take_descriptor()))
            return
        if type(message) is not messages.Join:
            raise FrameError("A driver must begin with Join.")
        peer.refusal_for = None
        check_form(message)
        peer.on_message = partial(self._on_message, id)
        # The environment crosses the network, which the token never does.
        environ = {name: value for name, value in message.job.environ.items() if name != "ALIQUOT_TOKEN"}
        job = message.job._replace(origin=self.spec.address, environ=environ) if self.remote else message.job
        self.uplink(id, message._replace(job=job))

    async def _keep_snapshot(self, peer: Peer, message: messages.KeepSnapshot, fd: int) -> None:
        try:
            archive = os.fdopen(fd, "rb") if message.has_archive else None
            await self.workers.setups.archives.keep(message.job, message.uri, archive)
        except (RayError, OSError, ValueError) as error:
            peer.send(messages.Answer(0, f"The program's files could not be handed to the cluster: {error}"))
        else:
            self.workers.jobs.on_snapshot(message.job, message.uri)
            peer.send(messages.Answer(0, None))

    def _welcome(self, peer: Peer, identity: Identity) -> None:
        try:
            peer.send(messages.Welcome(self.complete(identity)), os.dup(self.store.fd))
        except OSError as error:
            peer.send(
                messages.Answer(0, failure("ConnectionError", f"The agent cannot take a driver: {error}"))
            )
        if self.inventory.warnings:
            peer.send(messages.Output("", 2, tuple(f"aliquot: {text}" for text in self.inventory.warnings)))

    def _on_message(self, client: int, message: Any) -> None:
        check_form(message)
        self._from_clients.get(type(message), self.uplink)(client, message)

    def _on_connect(self, client: int, message: messages.Connect) -> None:
        if message.node != self.spec.id:
            self.spawn(self._connect_remotely(client, message))
            return
        try:
            callers_end, workers_end = socket.socketpair()
        except OSError as error:
            reason = f"its agent could not open a socket ({error.strerror}). Raise `ulimit -n`"
            self.clients[client].send(messages.Connected(message.worker, False, reason))
            return
        self.introduce(message.worker, client, workers_end.detach())
        self.clients[client].send(messages.Connected(message.worker, True, ""), callers_end.detach())

    async def _connect_remotely(self, client: int, message: messages.Connect) -> None:
        assert self.remote is not None
        try:
            sock = await self.remote.dial_worker(message.address, message.worker, client)
        except OSError as error:  # Had the node been lost, the controller would have said so by now.
            self.deliver(client, messages.Connected(message.worker, False, str(error).rstrip(".")))
            return
        with sock:
            if peer := self.clients.get(client):
                peer.send(messages.Connected(message.worker, True, ""), sock.detach())

    def _on_prefetch(self, client: int, message: messages.Prefetch) -> None:
        if self.remote is not None:
            self.spawn(self.remote.prefetch(message.blobs, client))

    async def _fetch(self, blob: int) -> None:
        if self.remote is None:
            raise ObjectLostError("The object is no longer in the store.")
        await self.remote.fetch(blob)

    def wait_for_reader(self, uplink: Peer) -> None:
        """Pause every worker's output until the connection to the head has caught up."""

        def resume() -> None:
            uplink.on_drained = None
            self.workers.supervisor.resume_output()

        uplink.on_drained = resume
        self.workers.supervisor.pause_output()


def _send_if_it_fits(peer: Peer, message: Any) -> None:
    try:
        peer.send(message)
    except FrameError as error:
        if type(message) is not messages.Answer:
            raise
        peer.send(message._replace(payload=failure("RaySystemError", f"The answer is too large. {error}")))
