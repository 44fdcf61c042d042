import asyncio
import queue

import pytest

import aliquot
from aliquot.util.queue import Empty, Full, Queue

pytestmark = pytest.mark.usefixtures("runtime")


def test_a_bounded_queue_carries_a_tasks_items_in_order():
    items = Queue(maxsize=2)
    producer = aliquot.remote(lambda items: [items.put(i) for i in range(50)]).remote(items)

    assert [items.get() for _ in range(50)] == list(range(50))
    aliquot.get(producer)
    assert items.empty()


def test_full_and_empty_are_the_standard_errors_and_lose_nothing():
    items = Queue(maxsize=1)
    with pytest.raises(queue.Empty):
        items.get(timeout=0.01)
    items.put(None)
    with pytest.raises(queue.Full):
        items.put_nowait(2)

    assert items.full()
    assert items.get_nowait() is None


def test_a_batch_moves_whole_or_not_at_all():
    items = Queue(maxsize=3)
    items.put_nowait_batch([1, 2])

    with pytest.raises(Full):
        items.put_nowait_batch([3, 4])
    with pytest.raises(Empty):
        items.get_nowait_batch(3)
    assert items.get_nowait_batch(2) == [1, 2]


async def test_more_readers_than_an_actors_default_concurrency_do_not_keep_the_writer_out():
    items = Queue()
    readers = asyncio.gather(*(items.get_async() for _ in range(1100)))
    await asyncio.sleep(0)

    items.put_nowait_batch(range(1100))

    assert sorted(await readers) == list(range(1100))


async def test_a_reader_that_gave_up_takes_no_item():
    items = Queue()
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(items.get_async(), 0.05)

    await items.put_async("kept")

    assert await items.get_async(timeout=10) == "kept"


def test_a_queue_that_was_shut_down_says_so():
    items = Queue()
    items.shutdown()

    with pytest.raises(RuntimeError, match="shut down"):
        items.put(1)


def test_the_queues_actor_gives_references_to_wait_on():
    items = Queue(maxsize=1)
    taken = items.actor.get.remote()
    assert aliquot.wait([taken], timeout=0)[0] == []

    items.actor.put_nowait.remote("episode")

    assert aliquot.get(taken) == "episode"
    assert aliquot.get([items.actor.empty.remote(), items.actor.full.remote()]) == [True, False]
