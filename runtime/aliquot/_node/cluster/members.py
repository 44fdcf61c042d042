"""The head's connections to the other nodes, and its verdict on when one is lost."""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import socket
from contextlib import closing
from typing import Any

from aliquot._core import FrameError
from aliquot._node.agent.peer import Peer
from aliquot._node.cluster import heartbeat
from aliquot._node.cluster.neighbours import Neighbours
from aliquot._node.cluster.reporter import Part
from aliquot._node.cluster.restartable_head import RestartableHead
from aliquot._node.cluster.uplink import Membership
from aliquot._node.code.shipping import CodeCache
from aliquot._wire import messages
from aliquot._wire.addresses import split_address
from aliquot._wire.network import Hello, dial, send_value
from aliquot._wire.specs import NodeSpec

KEEPER_SECONDS = 1.0  # How long after an agent's death its keepers have surely ended its workers.

log = logging.getLogger("aliquot")


class Members:
    def __init__(self, head: RestartableHead, neighbours: Neighbours, code: CodeCache, lease: float) -> None:
        self.head, self.neighbours, self.code, self.lease = head, neighbours, code, lease
        self.pulses = heartbeat.Pulses()
        neighbours.listener.carry_tls_in_a_thread()  # Or heartbeats would wait for the controller.
        self.changed = asyncio.Event()  # Set when a node joins, reports or is lost.
        self.nodes: dict[str, Member] = {}
        neighbours.services |= {"join": self._join, "beat": self._beat, "hung": self._hung, **code.services}
        for id, node in head.controller.state.awaited_nodes.items():
            self.nodes[id] = Member(self, node.spec)
            self.nodes[id].await_report()

    async def dismiss_all(self) -> None:
        for member in self.nodes.values():
            member.deliver(0, messages.Dismiss())
        waiting = asyncio.create_task(self._all_have_left())
        await asyncio.wait([waiting], timeout=2.0)
        waiting.cancel()

    def remove(self, member: Member, reason: str) -> None:
        spec = member.spec
        del self.nodes[spec.id]
        self.head.lose_node(spec.id, reason)
        self.changed.set()
        if spec.address != self.neighbours.agent.spec.address:  # Or it was the last head's own node.
            self.neighbours.forget(messages.AgentGone(spec.address))
        for other in self.nodes.values():
            other.deliver(0, messages.AgentGone(spec.address))

    async def _all_have_left(self) -> None:
        while any(member.is_connected for member in self.nodes.values()):
            self.changed.clear()
            await self.changed.wait()

    async def _join(self, sock: socket.socket, hello: Hello) -> None:
        spec = NodeSpec(*hello["spec"])
        if "epoch" in hello:
            if self._membership(spec.id, hello["epoch"]) == Membership.AWAITED:
                self.nodes[spec.id].resume(sock)
            return
        if earlier := self.nodes.get(hello["replaces"]):
            earlier.lose("it lost its lease, and has joined again as a new node")
        member = self.nodes[spec.id] = Member(self, spec)
        member.connect(sock)
        try:
            (await dial(spec.address, self.neighbours.security, {"purpose": "probe"})).close()
        except ConnectionError as error:
            member.refuse(f"The head could not connect back to this machine. {error}")
        else:
            member.admit()

    async def _beat(self, sock: socket.socket, hello: Hello) -> None:
        membership = self._membership(hello["node"], hello["epoch"])
        await send_value(sock, (tuple(self.head.journal.epoch), int(membership)))
        if membership == Membership.MEMBER and (member := self.nodes.get(hello["node"])) and member.pulse:
            self.pulses.attach(member.pulse, sock)

    async def _hung(self, sock: socket.socket, hello: Hello) -> None:
        """From a node's watchdog, which has ended its workers."""
        if member := self.nodes.get(hello["node"]):
            member.lose(f"its agent hung for {hello['seconds']:.0f} s")

    def _membership(self, node: str, token: str) -> Membership:
        """A node that has obeyed a head of which the journal knows nothing may hold anything."""
        member = self.nodes.get(node)
        if member is None or token not in self.head.journal.tokens:
            return Membership.UNKNOWN
        if member.is_awaited:
            return Membership.AWAITED
        return Membership.MEMBER if member.is_connected else Membership.UNKNOWN


class Member:
    def __init__(self, members: Members, spec: NodeSpec) -> None:
        self._members, self.spec = members, spec
        self._head, self._spawn = members.head, members.neighbours.agent.spawn
        self.is_awaited = self._lost = False
        self.pulse: heartbeat.Pulse | None = None
        self._peer: Peer | None = None
        self._report: list[Part] = []

    @property
    def is_connected(self) -> bool:
        return self._peer is not None and not self._peer.closed

    @property
    def is_serving(self) -> bool:
        return self.is_connected and self.pulse is not None and not self.is_awaited

    def connect(self, sock: socket.socket) -> None:
        if self._peer is not None:
            self._peer.on_end = lambda: None
            self._peer.close()
        self._peer, self._report = Peer(sock.detach(), self._on_message, self._on_end), []

    def admit(self) -> None:
        if not self.is_connected:
            self.lose("it left while it was joining")
            return
        try:
            self._head.add_node(self.spec, self.deliver)  # Its first orders go out in a later turn.
        except FrameError as error:
            self.refuse(str(error))
            return
        self._watch(self._members.lease)
        self._send_admission()
        self._members.changed.set()

    def refuse(self, reason: str) -> None:
        self._send(messages.Admitted(reason))
        self.lose(reason)

    def await_report(self) -> None:
        """The node was the last head's. For all that this one knows, its lease was renewed a moment ago."""
        self.is_awaited = True
        self._watch(self._head.journal.longest_lease)
        if self._is_on_this_machine() and self.spec.address != self._members.neighbours.agent.spec.address:
            self._spawn(self._check_for_death())

    def resume(self, sock: socket.socket) -> None:
        self.connect(sock)
        self._send_admission()

    def deliver(self, client: int, message: Any) -> None:
        if not self.is_awaited or type(message) in (messages.Dismiss, messages.AgentGone):
            self._send(messages.Routed(client, messages.to_frame(message)))

    def lose(self, reason: str) -> None:
        """Call only when the node's workers are known to be gone."""
        if not self._lost:
            self._lost = True
            if self.pulse is not None:
                self._members.pulses.forget(self.pulse)
            self._members.remove(self, reason)
            self._spawn(self._hang_up())

    def _send(self, message: Any) -> None:
        if self._peer is not None:
            self._peer.send(message)

    def _send_admission(self) -> None:
        self._send(messages.Admitted("", tuple(self._head.journal.epoch), self._members.lease))

    def _watch(self, lease: float) -> None:
        reason = f"it was not heard from for {lease + heartbeat.MARGIN:g} s"
        self.pulse = self._members.pulses.watch(lease, lambda: self.lose(reason))

    def _on_message(self, routed: messages.Routed) -> None:
        message = messages.from_frame(routed.frame)
        if type(message) is messages.NodeLost and not routed.client:  # It has ended its workers.
            self.lose(message.reason)
        elif not self.is_awaited:
            self._submit(routed.client, message, routed.serial)
        elif not self._lost:
            self._report.append((routed.client, message, routed.serial))
            if type(message) is messages.NodeReport:
                report, self._report, self.is_awaited = self._report, [], False
                self._head.take_report(self.spec.id, report, self.deliver)
                self._members.changed.set()

    def _submit(self, client: int, message: Any, serial: int) -> None:
        try:
            self._head.submit_numbered(self.spec.id, client, message, serial)
        except FrameError as error:
            if not client:
                raise
            log.warning("aliquot: closing a client's connection on the node %s: %s", self.spec.host, error)
            self.deliver(0, messages.Disconnect(client))
            return
        if type(message) is messages.CreateActor and message.spec.detached:
            self._members.code.keep_for(client, message.spec.runtime_env)

    def _on_end(self) -> None:
        self._members.changed.set()
        if not self._lost and self.pulse is not None:
            self.pulse.renews = self.is_awaited  # A node that cannot hear the controller gets no more leases.
            self._spawn(self._check_for_death())

    async def _check_for_death(self) -> None:
        """A closed connection proves nothing about the workers. Nor does a port that a firewall shuts."""
        try:
            reader, writer = await asyncio.open_connection(*split_address(self.spec.address))
            with closing(writer):  # A dying process can have closed one socket and not yet the other.
                await reader.readexactly(1)
        except (ConnectionRefusedError, ConnectionResetError, asyncio.IncompleteReadError):
            await asyncio.sleep(KEEPER_SECONDS)
            if self._is_on_this_machine() or self._has_closed_in_order():
                self.lose("its agent died")
        except OSError:
            pass

    def _has_closed_in_order(self) -> bool:
        """Behind TLS, a firewall's reset looks the same."""
        is_plain = not self._members.neighbours.security.tls
        return is_plain and self.pulse is not None and self.pulse.closed_in_order

    def _is_on_this_machine(self) -> bool:
        host = self.spec.host
        return host == self._members.neighbours.agent.spec.host or ipaddress.ip_address(host).is_loopback

    async def _hang_up(self) -> None:
        """An agent that is leaving waits for this, so its driver's code can still be copied."""
        await self._members.code.settled()
        if self._peer is not None:
            self._peer.close()
