"""A node's connection to its head. The node lives no longer than this does."""

from __future__ import annotations

import asyncio
from typing import Any

from aliquot._node.agent.agent import Agent
from aliquot._node.agent.peer import Peer
from aliquot._node.cluster import heartbeat
from aliquot._wire import messages
from aliquot._wire.network import HANDSHAKE_DEADLINE, dial
from aliquot._wire.security import Security

_MOST_UNSENT = 4 << 20  # Past this, workers' prints wait for the network.
_FAREWELL_SECONDS = 5.0


class Uplink:
    def __init__(self, address: str, security: Security) -> None:
        self.address = address
        self.trouble = ""  # Why the node had to leave, unless it was asked to.
        self._security = security
        self._admitted: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._closed = asyncio.Event()
        self._watchdog: heartbeat.Watchdog | None = None

    async def join(self, agent: Agent) -> None:
        self._agent = agent
        sock = await dial(self.address, self._security, {"purpose": "join", "spec": agent.spec})
        asked_at = heartbeat.now()  # The first lease runs from here, before the head starts its clock.
        self._peer = Peer(sock.detach(), self._on_message, self._on_end)
        try:
            refusal = await asyncio.wait_for(asyncio.shield(self._admitted), HANDSHAKE_DEADLINE + 5)
        except asyncio.TimeoutError:
            refusal = f"The head at {self.address} did not answer."
        if refusal:
            raise ConnectionError(refusal)
        self._watchdog = None if agent.spec.guest else heartbeat.Watchdog()
        self._beating = asyncio.create_task(self._keep_lease(asked_at))

    def send(self, client: int, message: Any) -> None:
        if self._agent.finished.is_set() and type(message) is not messages.Printed:
            return  # Told of the workers that are being ended, the controller would start others here.
        self._peer.send(messages.Routed(client, messages.to_frame(message)))
        if type(message) is messages.Printed and self._peer.unsent > _MOST_UNSENT:
            self._agent.wait_for_reader(self._peer)

    async def leave(self) -> None:
        """Call once the workers are gone."""
        if self._watchdog is not None:
            self._watchdog.kill_at(0)
            self._watchdog = None
        self._beating.cancel()
        farewell = messages.NodeLost(self.trouble or "its agent was stopped")
        self._peer.send(messages.Routed(0, messages.to_frame(farewell)))
        self._peer.flush()
        if not self.trouble:
            await asyncio.wait([asyncio.create_task(self._closed.wait())], timeout=_FAREWELL_SECONDS)

    async def _keep_lease(self, granted: float) -> None:
        try:
            hello = {"purpose": "beat", "node": self._agent.spec.id}
            sock = await asyncio.wait_for(dial(self.address, self._security, hello), heartbeat.LEASE / 2)
        except (ConnectionError, asyncio.TimeoutError):
            self._give_up("its head is gone")
            return
        with sock:
            self._give_up(await heartbeat.keep_lease(sock, granted, self._watchdog))

    def _on_message(self, message: Any) -> None:
        if type(message) is messages.Admitted:
            self._admitted.set_result(message.refusal)
        elif not self._agent.finished.is_set():
            self._agent.deliver(message.client, messages.from_frame(message.frame))

    def _on_end(self) -> None:
        self._closed.set()
        if not self._admitted.done():
            self._admitted.set_result(f"The head at {self.address} closed the connection.")
        self._give_up("its head is gone")

    def _give_up(self, trouble: str) -> None:
        if not self._agent.finished.is_set():
            self.trouble = trouble
            self._agent.finished.set()
