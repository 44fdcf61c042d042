import asyncio
import os
import pickle

import pytest

from aliquot._node.store import garbage
from aliquot._node.store.service import StoreService
from aliquot._store.layout import ON_DISK
from aliquot._wire import messages
from aliquot._wire.payloads import FAILURE, PICKLED, blob_in
from aliquot.exceptions import ObjectLostError

MB = 1 << 20


class Client:
    def __init__(self, service, id):
        self._service, self._id, self.received = service, id, asyncio.Queue()

    def send(self, message, descriptor=-1):
        self.received.put_nowait(message)
        if descriptor >= 0:
            os.close(descriptor)

    def say(self, *sequence):
        for message in sequence:
            self._service.from_clients[type(message)](self._id, message)

    async def next(self, kind):
        while type(message := await self.received.get()) is not kind:
            pass
        return message

    async def ask(self, message):
        self.say(message)
        return (await self.next(messages.Answer)).payload

    async def store_and_pin(self, blob, size):
        place = (await self.ask(messages.Allocate(1, blob, size)))[1]
        self.say(messages.Seal(0, blob, size))
        await self.ask(messages.Pin(blob, blob))
        return place


@pytest.fixture
async def service(tmp_path):
    async def fetch(blob):
        raise ObjectLostError("nowhere")

    clients, events = {}, []
    service = StoreService(
        "node", 4 * MB, str(tmp_path), fetch, clients, lambda _, event: events.append(event)
    )
    service.events = events
    service.client = clients[1] = Client(service, 1)
    service.writer = clients[2] = Client(service, 2)
    yield service
    await asyncio.get_running_loop().shutdown_default_executor()
    service.store.close()


async def test_undoing_a_failed_pin_leaves_a_later_pin_of_the_same_blob(service):
    assert (await service.client.ask(messages.Pin(99, 7)))[0] == FAILURE
    await service.client.store_and_pin(7, MB)

    service.client.say(messages.Unpin(99), messages.Unpin(99))

    assert service.store.stats()["pinned"] == MB


async def test_a_request_that_is_undone_in_the_same_read_leaves_nothing(service):
    client = service.client
    await client.ask(messages.Allocate(1, 7, MB))
    client.say(messages.Pin(2, 7), messages.Unpin(2), messages.Seal(0, 7, MB))
    client.say(messages.Allocate(3, 8, 5 * MB), messages.Discard(8))

    assert [(await client.next(messages.Answer)).payload[0] for _ in range(2)] == [FAILURE] * 2
    stats = service.store.stats()
    assert (stats["pinned"], stats["objects"], stats["spilled"]) == (0, 1, 0)


async def test_a_full_store_has_its_readers_collect_garbage_before_it_uses_the_disk(service):
    client = service.client
    await client.store_and_pin(7, 3 * MB)

    client.say(messages.Allocate(1, 8, 3 * MB))
    await client.next(messages.CollectGarbage)
    service.store.free(7)
    client.say(messages.Unpin(7), messages.GarbageCollected())

    assert (await client.next(messages.Answer)).payload[1] == 0
    assert service.store.stats()["spilled_total"] == 0


async def test_a_reader_that_does_not_answer_is_waited_for_once(service, monkeypatch):
    monkeypatch.setattr(garbage, "DEADLINE", 0.01)
    await service.client.store_and_pin(7, 3 * MB)
    assert await service.writer.store_and_pin(8, 3 * MB) >= ON_DISK

    monkeypatch.setattr(asyncio, "wait", None)
    await service._garbage.collect(2, [1])


async def test_while_the_head_is_full_small_values_stay_in_the_store_and_then_on_its_disk(service):
    values = {id: os.urandom(80_000) for id in range(1, 101)}
    service.client.say(messages.Resolve(200, values[1]))
    service.from_controller[messages.KeepSmallValues](messages.KeepSmallValues(True))
    service.client.say(messages.Resolve(201, b"tiny"))
    for id, value in values.items():
        service.client.say(
            messages.Share(id, True, (PICKLED, pickle.dumps(value), (5,)) if id % 2 else value)
        )

    assert [event.payload for event in service.events[:2]] == [values[1], b"tiny"]
    shares = [event for event in service.events if type(event) is messages.Share]
    assert [share.payload[2][:-1] for share in shares] == [(5,), ()] * 50
    assert service.store.stats()["used"] <= 4 * MB
    for share in shares:
        view = service.store.view(*await service.store.pin(blob_in(share.payload)[0], "reader"))
        assert pickle.loads(view) == values[share.object]
