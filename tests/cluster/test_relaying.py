"""Real stores and transfers in one process, told by the real controller where to fetch from."""

import asyncio
import os
import socket
import threading
from types import SimpleNamespace

import pytest
import uvloop

from aliquot._node.cluster.neighbours import Neighbours
from aliquot._node.store.object_store import ObjectStore
from aliquot._wire import messages
from aliquot._wire.security import Security
from tests.control.harness import DRIVER, Rig, node_spec

BLOB, DATA = 7, os.urandom(3_000_001)
SENDERS = {}  # The node behind each descriptor.


@pytest.fixture(autouse=True)
def count_what_is_sent(monkeypatch):
    sendfile = os.sendfile

    def send_and_count(sock, file, offset, count):
        node = SENDERS[sock]
        if node.sent >= node.fails_after:
            raise BrokenPipeError
        sent = sendfile(sock, file, offset, min(count, 1 << 18))
        with node.counting:
            node.sent += sent
        return sent

    monkeypatch.setattr(os, "sendfile", send_and_count)


class Node:
    def __init__(self, network, name):
        self.network, self.spec = network, node_spec(name)._replace(address=name)
        self.sent, self.counting, self.fails_after = 0, threading.Lock(), float("inf")
        self.neighbours = Neighbours("127.0.0.1", 0, Security("a token for these tests"))
        self.neighbours.listener.close()
        self.neighbours.dial = network.dial
        self.store = ObjectStore(2 * len(DATA), network.folder, self.neighbours.fetch)
        self.workers, self.from_controller = SimpleNamespace(setups=SimpleNamespace()), {}
        self.neighbours.serve(self, None, lambda: 45.0)
        network.rig.report(name, messages.NodeJoined(self.spec))

    def report(self, event):
        self.network.rig.report(self.spec.id, event)
        if type(event) is messages.Locate:
            located = self.network.rig.all(messages.Located)[-1]
            asyncio.get_running_loop().call_soon(self.from_controller[messages.Located], located)

    async def read(self):
        return self.store.view(*await self.store.pin(BLOB, "reader")) == DATA


class Network:
    """A holder of the blob, and eight other nodes."""

    def __init__(self, folder):
        self.folder = str(folder)

    async def __aenter__(self):
        self.rig, self.serving = Rig(), []
        self.nodes = {name: Node(self, name) for name in ("holder", *"12345678")}
        self.holder, *self.readers = self.nodes.values()
        self.holder.store.view(await self.holder.store.allocate(BLOB, len(DATA), "writer"), len(DATA))[:] = (
            DATA
        )
        self.holder.store.seal(BLOB)
        self.rig.tell(messages.Seal(0, BLOB, len(DATA)), self.rig.add_driver(DRIVER, "holder"))
        return self

    async def __aexit__(self, *exception):
        for node in self.nodes.values():
            for address in self.nodes:
                node.neighbours.forget(messages.AgentGone(address))
        await asyncio.gather(*self.serving)
        for node in self.nodes.values():
            node.store.close()

    async def dial(self, address, hello):
        ours, theirs = socket.socketpair()
        node = SENDERS[theirs.fileno()] = self.nodes[address]
        ours.setblocking(False)
        theirs.setblocking(False)
        self.serving.append(asyncio.create_task(node.neighbours.transfers.serve(theirs)))
        return ours


def test_eight_nodes_read_one_object_at_once_and_none_sends_it_more_than_twice(tmp_path):
    async def story():
        async with Network(tmp_path) as network:
            assert await asyncio.gather(*(node.read() for node in network.readers)) == [True] * 8
        return [node.sent / len(DATA) for node in network.nodes.values()]

    assert uvloop.run(story()) == [2, 2, 2, 2, 0, 0, 0, 0, 0]


def test_that_also_holds_if_they_read_it_one_after_another(tmp_path):
    async def story():
        async with Network(tmp_path) as network:
            assert [await node.read() for node in network.readers] == [True] * 8
        return network.holder.sent / len(DATA)

    assert uvloop.run(story()) == 2


def test_the_nodes_behind_one_that_fails_halfway_get_the_object_elsewhere(tmp_path):
    async def story():
        async with Network(tmp_path) as network:
            network.readers[0].fails_after = len(DATA) // 2
            assert await asyncio.gather(*(node.read() for node in network.readers)) == [True] * 8

    uvloop.run(story())
