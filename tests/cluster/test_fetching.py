import asyncio
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import uvloop

import aliquot
from aliquot._node.cluster.neighbours import Neighbours
from aliquot._node.store.object_store import ObjectStore
from aliquot._node.store.transfer import Transfers
from aliquot._wire import messages
from aliquot._wire.security import Security
from aliquot.exceptions import ObjectLostError
from aliquot.util.state import status
from tests.support import eventually

SIZE = 1 << 20
CLIENT = 7


class Reader:
    """A node with room for eight blobs. The node at "holder" has twenty, and any other refuses."""

    def __init__(self, folder):
        self.neighbours = Neighbours("127.0.0.1", 0, Security("a token for these tests"))
        self.neighbours.dial = self._dial
        self.store = ObjectStore(8 * SIZE, folder, self.neighbours.fetch)
        self.holder = ObjectStore(20 * SIZE, folder, None)
        self.spec, self.workers = SimpleNamespace(address="reader"), SimpleNamespace(setups=SimpleNamespace())
        self.clients, self.from_controller = {CLIENT: None}, {}
        self.locations = lambda: ("holder",)
        self.served = {}
        self.lease = 45.0
        self.neighbours.serve(self, None, lambda: self.lease)

    def report(self, event):
        if type(event) is messages.Locate:
            located = messages.Located(event.blob, self.locations(), SIZE)
            asyncio.get_running_loop().call_soon(self.from_controller[messages.Located], located)

    async def first_byte_of(self, blob):
        return self.store.view(*await self.store.pin(blob, CLIENT))[0]

    async def _dial(self, address, hello):
        if address != "holder":
            raise ConnectionRefusedError(address)
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        theirs.setblocking(False)
        self.served[theirs] = asyncio.create_task(Transfers(self.holder, None).serve(theirs))
        return ours


@asynccontextmanager
async def reading(folder):
    reader = Reader(str(folder))
    for blob in range(20):
        reader.holder.view(await reader.holder.allocate(blob, SIZE, "writer"), SIZE)[0] = blob
        reader.holder.seal(blob)
    yield reader
    reader.neighbours.listener.close()
    reader.neighbours.forget(messages.AgentGone("holder"))
    await asyncio.gather(*reader.served.values())


def test_a_prefetch_copies_together_pins_nothing_and_stops_at_half_of_the_room(tmp_path):
    async def story():
        async with reading(tmp_path) as reader:
            await reader.first_byte_of(18)
            await reader.first_byte_of(19)
            await reader.neighbours.prefetch(range(20), CLIENT)

            assert [blob for blob in range(18) if reader.store.holds(blob)] == [0, 1, 2]
            assert len(reader.served) == 3
            assert reader.store.stats()["pinned"] == 2 * SIZE

    uvloop.run(story())


def test_a_failed_prefetch_leaves_the_error_to_the_reader(tmp_path):
    async def story():
        async with reading(tmp_path) as reader:
            reader.locations, reader.lease = lambda: ("dead",), -60.0
            await reader.neighbours.prefetch(range(3), CLIENT)
            with pytest.raises(ObjectLostError, match="from dead"):
                await reader.first_byte_of(1)

    uvloop.run(story())


def test_a_copy_made_while_the_only_holder_was_dying_is_found(tmp_path):
    async def story():
        async with reading(tmp_path) as reader:
            reader.locations = iter([("dying",), ("dying", "holder")]).__next__
            assert await reader.first_byte_of(5) == 5

    uvloop.run(story())


def test_a_connection_that_was_dropped_while_idle_loses_no_object(tmp_path):
    async def story():
        async with reading(tmp_path) as reader:
            await reader.first_byte_of(1)
            for sock in reader.served:
                sock.shutdown(socket.SHUT_RDWR)
            assert await reader.first_byte_of(2) == 2

    uvloop.run(story())


def test_a_list_and_a_calls_arguments_are_on_their_way_while_the_first_is_read(cluster):
    def wait_for_all_four(padding):
        def bytes_here():
            here = aliquot.get_runtime_context().get_node_id()
            (node,) = [node for node in status()["nodes"] if node["node_id"] == here]
            return node["object_store"]["used"]

        return eventually(lambda: bytes_here() >= 4 * SIZE)

    class Patient:
        def __reduce__(self):
            return wait_for_all_four, (bytes(SIZE),)

    for name in ("maker", "reader"):
        cluster.add_node(resources={name: 1})
    make = aliquot.remote(resources={"maker": 1})(lambda: Patient())
    refs = [make.remote() for _ in range(4)]

    assert aliquot.get(refs) == [True] * 4
    assert aliquot.get(aliquot.remote(resources={"reader": 1})(lambda *values: all(values)).remote(*refs))
