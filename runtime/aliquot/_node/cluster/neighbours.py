"""An agent's dealings with other agents: its one TCP port, calls to their workers, and their blobs."""

from __future__ import annotations

import asyncio
import random
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from aliquot._node.agent.agent import Agent
from aliquot._node.agent.peer import Peer
from aliquot._node.cluster import heartbeat
from aliquot._node.code import shipping
from aliquot._node.code.exchange import DialHead
from aliquot._node.store.transfer import Transfers
from aliquot._wire import messages
from aliquot._wire.network import Hello, Listener, dial
from aliquot._wire.security import Security
from aliquot.exceptions import ObjectFetchTimedOutError, ObjectLostError, RayError

_MOST_DIALS = 32  # At once to one agent, which gives each unproved connection only so much room.
_MOST_PREFETCHES = 16  # At once for one request.
_FETCH_PAUSE = 0.25  # Between attempts to reach a holder that is silent, but not yet known to be lost.
_FIRST_DIAL_PAUSE, _LONGEST_DIAL_PAUSE = 0.2, 5.0


class Neighbours:
    """Binds at once, because the agent's description holds the port. `serve` completes it."""

    agent: Agent

    def __init__(self, host: str, port: int, security: Security) -> None:
        self.security = security
        self.listener = Listener(host, port, security, self._on_peer)
        self.services: dict[str, Callable[[socket.socket, Hello], Awaitable[None]]] = {
            "worker": self._introduce,
            "blobs": lambda sock, _: self.transfers.serve(sock),
            "code": shipping.serve_own,
        }
        self._dials: dict[str, asyncio.Semaphore] = {}
        self._locating: dict[int, asyncio.Future[messages.Located]] = {}
        self._copies: dict[asyncio.Task[None], str] = {}

    def serve(self, agent: Agent, dial_head: DialHead, lease: Callable[[], float]) -> None:
        self.agent, agent.remote, self._lease = agent, self, lease
        self.transfers = Transfers(agent.store, lambda address: self.dial(address, {"purpose": "blobs"}))
        agent.workers.setups.dial_head = dial_head
        agent.from_controller |= {
            messages.Located: self._on_located,
            messages.CopyBlob: lambda message: agent.spawn(self._take_over(message.blob)),
            messages.AgentGone: self.forget,
            messages.Disconnect: self._disconnect,
        }

    async def dial(self, address: str, hello: Hello) -> socket.socket:
        async with self._dials.setdefault(address, asyncio.Semaphore(_MOST_DIALS)):
            return await dial(address, self.security, hello)

    @property
    def verdict_seconds(self) -> float:
        """By then, a node that has stopped answering has been declared lost."""
        return self._lease() + heartbeat.MARGIN + 2 * heartbeat.INTERVAL

    async def dial_worker(self, address: str, worker: int, caller: int) -> socket.socket:
        deadline, pause = heartbeat.now() + self.verdict_seconds, _FIRST_DIAL_PAUSE
        while True:
            try:
                return await self.dial(address, {"purpose": "worker", "worker": worker, "caller": caller})
            except ConnectionError:
                if heartbeat.now() > deadline:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_DIAL_PAUSE)

    async def fetch(self, blob: int) -> None:
        """Asks again after each failure: another node may have a copy by now, or the holder been lost."""
        failure = ObjectLostError("The object is no longer in any node's store.")
        passed_over = {self.agent.spec.address, ""}
        silent: dict[str, OSError] = {}
        loop, deadline = asyncio.get_running_loop(), 0.0
        with self.transfers.expecting(blob):
            while holders := set((located := await self._locate(blob)).addresses) - passed_over:
                if located.source not in passed_over and located.source not in silent:
                    address = located.source
                elif untried := sorted(holders - silent.keys()):
                    address = random.choice(untried)
                elif loop.time() < deadline:
                    await asyncio.sleep(_FETCH_PAUSE)
                    address = random.choice(sorted(holders))
                else:
                    address = min(holders)
                    raise ObjectFetchTimedOutError(
                        f"The object could not be fetched from {address}: {silent[address]}"
                    )
                try:
                    if await self._copy(blob, address, address in holders):
                        self.agent.report(messages.BlobCopied(blob))
                        return
                except ObjectLostError as error:
                    failure = error
                    passed_over.add(address)
                except OSError as error:
                    silent[address] = error
                    deadline = deadline or loop.time() + self.verdict_seconds
        raise failure

    async def prefetch(self, blobs: Sequence[int], client: int) -> None:
        """Copy several at once, but no more than would crowd the first ones out before they are read."""
        store = self.agent.store
        if not (absent := [blob for blob in blobs if not store.holds(blob)]):
            return
        room, waiting = store.unpinned_room // 2, iter(absent)

        async def copy_in_turn() -> None:
            nonlocal room
            for blob in waiting:
                size = (await self._locate(blob)).size
                room -= size
                if room < 0 or client not in self.agent.clients:
                    return
                await store.preload(blob)

        # A failure is met again, and reported, when the client pins that blob.
        await asyncio.gather(*(copy_in_turn() for _ in absent[:_MOST_PREFETCHES]), return_exceptions=True)

    def forget(self, gone: messages.AgentGone) -> None:
        self._dials.pop(gone.address, None)
        self.transfers.forget(gone.address)
        for copy, address in self._copies.items():
            if address == gone.address:
                copy.cancel()

    async def _copy(self, blob: int, address: str, is_complete: bool) -> bool:
        """False if that node was lost meanwhile. If its address is listed again, it is a new agent's."""
        copy = asyncio.create_task(self.transfers.fetch(blob, address, is_complete))
        self._copies[copy] = address
        await asyncio.wait([copy])
        del self._copies[copy]
        if not copy.cancelled():
            copy.result()
        return not copy.cancelled()

    async def _take_over(self, blob: int) -> None:
        """For a node that is being drained."""
        try:
            await self.agent.store.preload(blob)
        except (RayError, MemoryError):
            self.agent.report(messages.BlobNotCopied(blob))

    def _locate(self, blob: int) -> Awaitable[messages.Located]:
        if blob not in self._locating:
            self._locating[blob] = asyncio.get_running_loop().create_future()
            self.agent.report(messages.Locate(blob))
        return self._locating[blob]

    def _disconnect(self, message: messages.Disconnect) -> None:
        if peer := self.agent.clients.get(message.client):
            peer.close()

    def _on_located(self, message: messages.Located) -> None:
        self._locating.pop(message.blob).set_result(message)

    def _on_peer(self, sock: socket.socket, hello: Hello) -> None:
        self.agent.spawn(self._attend(sock, hello))

    async def _attend(self, sock: socket.socket, hello: Hello) -> None:
        with sock, suppress(OSError):
            if service := self.services.get(hello["purpose"]):
                await service(sock, hello)
            elif hello["purpose"] == "join":
                _send_refusal(sock, f"{self.agent.spec.address} is not a head. Give the head's address.")

    async def _introduce(self, sock: socket.socket, hello: Hello) -> None:
        await self.agent.workers.heard_of(hello["worker"])  # The caller can hear of it before this node does.
        self.agent.introduce(hello["worker"], hello["caller"], sock.detach())


def _send_refusal(sock: socket.socket, reason: str) -> None:
    peer = Peer(sock.detach(), lambda message: None, lambda: None)
    peer.send(messages.Admitted(reason))
    peer.close()
