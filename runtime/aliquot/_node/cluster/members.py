"""The head's connections to the other nodes, and its verdict on when one is lost."""

from __future__ import annotations

import asyncio
import logging
import socket
from contextlib import closing
from typing import Any

from aliquot._core import FrameError
from aliquot._node.agent.peer import Peer
from aliquot._node.cluster import heartbeat
from aliquot._node.cluster.head import Head
from aliquot._node.cluster.neighbours import Neighbours
from aliquot._node.code.shipping import CodeCache
from aliquot._wire import messages
from aliquot._wire.addresses import split_address
from aliquot._wire.network import Hello, dial
from aliquot._wire.specs import NodeSpec

# How long after an agent's death its keepers have surely ended its workers. Also, if a firewall only
# made it look dead, its own next beat has been refused by then.
_KEEPER_SECONDS = heartbeat.INTERVAL + 0.5

log = logging.getLogger("aliquot")


class Members:
    def __init__(self, head: Head, neighbours: Neighbours) -> None:
        self.head, self.neighbours = head, neighbours
        self.code = CodeCache(
            head.controller.state, neighbours.dial, neighbours.agent.workers.setups.own_archives
        )
        self.nodes: dict[str, _Member] = {}
        self._emptied = asyncio.Event()
        neighbours.services |= {"join": self._join, "beat": self._beat, **self.code.services}

    async def dismiss_all(self) -> None:
        for member in self.nodes.values():
            member.deliver(0, messages.Dismiss())
        if self.nodes:
            self._emptied.clear()
            waiting = asyncio.create_task(self._emptied.wait())
            await asyncio.wait([waiting], timeout=2.0)
            waiting.cancel()

    def remove(self, spec: NodeSpec, reason: str) -> None:
        del self.nodes[spec.id]
        self.head.lose_node(spec.id, reason)
        self.neighbours.forget(messages.AgentGone(spec.address))
        for member in self.nodes.values():
            member.deliver(0, messages.AgentGone(spec.address))
        if not self.nodes:
            self._emptied.set()

    async def _join(self, sock: socket.socket, hello: Hello) -> None:
        spec = NodeSpec(*hello["spec"])
        member = self.nodes[spec.id] = _Member(self, spec, sock)
        try:
            (await dial(spec.address, self.neighbours.security, {"purpose": "probe"})).close()
        except ConnectionError as error:
            member.refuse(f"The head could not connect back to this machine. {error}")
        else:
            member.admit()

    async def _beat(self, sock: socket.socket, hello: Hello) -> None:
        if member := self.nodes.get(hello["node"]):
            await heartbeat.echo(sock, member.on_beat)


class _Member:
    def __init__(self, members: Members, spec: NodeSpec, sock: socket.socket) -> None:
        self._members, self._spec = members, spec
        self._loop = asyncio.get_running_loop()
        self._spawn = members.neighbours.agent.spawn
        self._peer = Peer(sock.detach(), self._on_message, self._on_end)
        self._deadline: asyncio.TimerHandle | None = None
        self._lost = False

    def admit(self) -> None:
        if self._peer.closed:
            self._lose("it left while it was joining")
            return
        try:
            self._members.head.add_node(self._spec, self.deliver)  # Its first orders go out in a later turn.
        except FrameError as error:
            self.refuse(str(error))
            return
        self._peer.send(messages.Admitted(""))
        self.on_beat()

    def refuse(self, reason: str) -> None:
        self._peer.send(messages.Admitted(reason))
        self._lose(reason)

    def deliver(self, client: int, message: Any) -> None:
        self._peer.send(messages.Routed(client, messages.to_frame(message)))

    def on_beat(self) -> None:
        if self._peer.closed:
            raise ConnectionError("No more leases: the node can no longer hear the controller.")
        self._lose_in(heartbeat.LOST_AFTER, f"it was not heard from for {heartbeat.LOST_AFTER:g} s")

    def _on_message(self, routed: messages.Routed) -> None:
        message = messages.from_frame(routed.frame)
        if type(message) is messages.NodeLost and not routed.client:  # It has ended its workers.
            self._lose(message.reason)
            return
        try:
            self._members.head.submit(self._spec.id, routed.client, message)
        except FrameError as error:
            if not routed.client:
                raise
            log.warning("aliquot: closing a client's connection on the node %s: %s", self._spec.host, error)
            self.deliver(0, messages.Disconnect(routed.client))
            return
        if type(message) is messages.CreateActor and message.spec.detached:
            self._members.code.keep_for(routed.client, message.spec.runtime_env)

    def _on_end(self) -> None:
        if not self._lost and self._deadline is not None:
            self._spawn(self._check_for_death())

    async def _check_for_death(self) -> None:
        """A closed connection alone proves nothing about the workers. A closed port does."""
        try:
            reader, writer = await asyncio.open_connection(*split_address(self._spec.address))
            with closing(writer):  # A dying process can have closed one socket and not yet the other.
                await reader.readexactly(1)
        except (ConnectionRefusedError, ConnectionResetError, asyncio.IncompleteReadError):
            self._lose_in(_KEEPER_SECONDS, "its agent died")
        except OSError:
            pass

    def _lose_in(self, seconds: float, reason: str) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline = self._loop.call_later(seconds, self._lose, reason)

    def _lose(self, reason: str) -> None:
        if not self._lost:
            self._lost = True
            self._members.remove(self._spec, reason)
            self._spawn(self._hang_up())

    async def _hang_up(self) -> None:
        """An agent that is leaving waits for this, so its driver's code can still be copied."""
        await self._members.code.settled()
        self._peer.close()
