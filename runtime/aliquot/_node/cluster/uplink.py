"""A node's connection to its head, and to each head that follows. It lasts as long as the node's lease."""

from __future__ import annotations

import asyncio
import enum
import socket
from contextlib import suppress
from typing import Any

from aliquot._node.agent.agent import Agent
from aliquot._node.agent.peer import Peer
from aliquot._node.cluster import heartbeat
from aliquot._node.cluster.reporter import Reporter
from aliquot._node.cluster.watchdog import Watchdog
from aliquot._wire import messages
from aliquot._wire.network import HANDSHAKE_DEADLINE, Hello, dial, receive_value
from aliquot._wire.security import Security
from aliquot._wire.specs import Epoch

_MOST_UNSENT = 4 << 20  # Past this, workers' prints wait for the network.
_FAREWELL_SECONDS = 5.0
_RETRY_SECONDS = 0.25
_CONNECT_SECONDS = 1.0  # The head's name may lead to another machine by the next try.
_LEAST_HANG = 5.0  # Seconds. A shorter pause of the agent never counts as a hang.
_WATCHDOG_DELAY = 0.5  # After the lease. An agent that is running ends its workers itself.


class Membership(enum.IntEnum):
    """What a head makes of a node that comes to it for a lease."""

    MEMBER = 0
    AWAITED = 1  # It must report first.
    UNKNOWN = 2


class Uplink:
    def __init__(self, address: str, security: Security) -> None:
        self.address = address
        self.trouble = ""  # Why the node had to leave, unless it was asked to.
        self.lease = heartbeat.DEFAULT_LEASE
        self._security = security
        self._reporter = Reporter(lambda client, message: self._agent.deliver(client, message))
        self._peer: Peer | None = None
        self._epoch = Epoch("", 0, "")
        self._expires = float("inf")
        self._closed = asyncio.Event()
        self._watchdog: Watchdog | None = None  # From the first worker on.
        self._fed_at = 0.0

    async def join(self, agent: Agent, replaces: str = "") -> None:
        """`replaces` is the id of the node that this process was, whose workers are all gone."""
        self._agent = agent
        await self._connect({"purpose": "join", "spec": agent.spec, "replaces": replaces})
        self._tasks = [asyncio.create_task(self._keep_lease()), asyncio.create_task(self._watch_lease())]

    def send(self, client: int, message: Any) -> None:
        # Told of the workers that are being ended, the controller would start others here.
        if not self._agent.finished.is_set() or type(message) is messages.Printed:
            self._reporter.from_node(client, message)

    async def dial(self, hello: Hello) -> socket.socket:
        """Connect to the head, and if it is away wait for the next."""
        while True:
            try:
                return await dial(self.address, self._security, hello, _CONNECT_SECONDS)
            except ConnectionError:
                if self._agent.finished.is_set():
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def leave(self) -> None:
        """Call once the workers are gone."""
        for task in self._tasks:
            task.cancel()
        if self._watchdog is not None:
            self._watchdog.close()
        if self._peer is not None and not self._peer.closed:
            self._send(0, messages.NodeLost(self.trouble or "its agent was stopped"), 0)
            self._peer.flush()
            if not self.trouble:
                await asyncio.wait([asyncio.create_task(self._closed.wait())], timeout=_FAREWELL_SECONDS)

    async def _connect(self, hello: Hello) -> None:
        sock = await dial(self.address, self._security, hello)
        asked_at = heartbeat.now()  # The first lease runs from here, before the head starts its clock.
        admitted: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def on_answer(answer: Any) -> None:
            if type(answer) is not messages.Admitted or admitted.done():
                return
            if not answer.refusal:
                self._epoch, self.lease = Epoch(*answer.epoch), answer.lease
                peer.on_message = self._on_message
                self._expires = min(self._expires, asked_at + self.lease)
                self._peer, self._closed = peer, closed
                if "epoch" in hello:
                    self._reporter.report_to(self._send)
                self._reporter.send = self._send
            admitted.set_result(answer.refusal)

        def on_end() -> None:
            closed.set()
            if self._peer is peer:
                self._reporter.send = None
            if not admitted.done():
                admitted.set_result(f"The head at {self.address} closed the connection.")

        peer, closed = Peer(sock.detach(), on_answer, on_end), asyncio.Event()
        await asyncio.wait([admitted], timeout=HANDSHAKE_DEADLINE + 5)
        if refusal := admitted.result() if admitted.done() else f"The head at {self.address} did not answer.":
            peer.close()
            raise ConnectionError(refusal)

    async def _keep_lease(self) -> None:
        while not self.trouble:
            hello = {"purpose": "beat", "node": self._agent.spec.id, "epoch": self._epoch.token}
            with suppress(OSError, asyncio.TimeoutError), await self.dial(hello) as sock:
                epoch, membership = await asyncio.wait_for(receive_value(sock), HANDSHAKE_DEADLINE)
                await self._heed(Epoch(*epoch), membership, sock)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _heed(self, epoch: Epoch, membership: int, sock: socket.socket) -> None:
        assert self._peer is not None
        if (
            epoch != self._epoch
            and epoch.cluster == self._epoch.cluster
            and epoch.number <= self._epoch.number
        ):
            return  # It has been superseded, or is about to find that out.
        if membership == Membership.AWAITED:
            if epoch == self._epoch and not self._peer.closed:
                return  # The report is on its way. A long one would never arrive if it began again.
            self._peer.close()
            await self._connect({"purpose": "join", "spec": self._agent.spec, "epoch": self._epoch.token})
        elif membership == Membership.MEMBER and not self._peer.closed:
            await heartbeat.beat(sock, self._on_echo)
        elif epoch.cluster != self._epoch.cluster:
            self._give_up("the head there has begun a new cluster")
        else:
            self._give_up("its connection to the head broke, or the head has given it up")

    async def _watch_lease(self) -> None:
        while self._has_lease():
            await asyncio.sleep(min(heartbeat.INTERVAL, self._expires - heartbeat.now()))

    def _has_lease(self) -> bool:
        if heartbeat.now() >= self._expires:
            self._give_up(f"its head has not answered for {self.lease:g} s")
        elif heartbeat.now() >= self._fed_at + heartbeat.INTERVAL:
            self._feed_watchdog()
        return not self.trouble

    def _on_echo(self, sent_at: float) -> None:
        if self._has_lease():
            self._expires = sent_at + self.lease
            self._feed_watchdog()

    def _feed_watchdog(self) -> None:
        self._fed_at = heartbeat.now()
        if self._watchdog and not self._watchdog.kill_workers_at(self._expires + _WATCHDOG_DELAY):
            self._give_up(f"its agent hung for {self._watchdog.patience:.0f} s")

    def _send(self, client: int, message: Any, serial: int) -> None:
        assert self._peer is not None
        self._peer.send(messages.Routed(client, messages.to_frame(message), serial))
        if type(message) is messages.Printed and self._peer.unsent > _MOST_UNSENT:
            self._agent.wait_for_reader(self._peer)

    def _on_message(self, routed: messages.Routed) -> None:
        if self._agent.finished.is_set() or not self._has_lease():  # It may have just woken from a freeze.
            return
        message = messages.from_frame(routed.frame)
        if self._watchdog is None and type(message) is messages.StartWorker:
            self._watchdog = Watchdog(self.address, self._agent.spec.id, max(self.lease / 3, _LEAST_HANG))
            self._feed_watchdog()
        self._reporter.from_head(routed.client, message)

    def _give_up(self, trouble: str) -> None:
        if not self._agent.finished.is_set():
            self.trouble = trouble
            self._agent.finished.set()
