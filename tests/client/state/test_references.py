"""What a reference offers besides `get`, and what becomes of streams and handles in other processes."""

import asyncio
import multiprocessing
import os
import pickle
import signal
from collections.abc import AsyncGenerator, Generator

import pytest

import aliquot
from aliquot import ObjectRef
from aliquot._core import ID_BLOCK_BITS, Ids
from aliquot.exceptions import ObjectLostError, OwnerDiedError, TaskCancelledError
from tests.support import Gate, eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@aliquot.remote
def call(function, *args):
    return function(*args)


@aliquot.remote
def count(length, then=None):
    yield from range(length)
    if then:
        then()
        yield length


@aliquot.remote(num_cpus=0)
class Host:
    def call(self, function, *args):
        return function(*args)


def read(stream):
    return [aliquot.get(item) for item in stream]


def test_a_reference_made_from_an_id_stands_for_the_original(runtime, tmp_path):
    gate = Gate(tmp_path / "gate")
    original = call.remote(lambda: gate.wait() or "value")
    again = ObjectRef.from_hex(original.hex())
    gate.open()

    assert again == original == ObjectRef(original.binary())
    assert len({again, original}) == 1
    del original
    assert aliquot.get([again, call.remote(aliquot.get, [again])]) == ["value", ["value"]]


def test_a_reference_to_nothing_says_so(runtime):
    assert pickle.loads(pickle.dumps(ObjectRef.nil())) == ObjectRef.nil()
    assert ObjectRef.nil().is_nil() and not ObjectRef.from_random().is_nil()
    with pytest.raises(ValueError, match="names no object"):
        aliquot.get(ObjectRef.nil())
    with pytest.raises(ObjectLostError):
        aliquot.get(ObjectRef.from_random(), timeout=20)
    with pytest.raises(ValueError, match=f"{ObjectRef.size()} bytes, not 3"):
        ObjectRef(b"abc")


def test_every_result_of_a_call_names_that_call(runtime):
    def own_id():
        return [aliquot.get_runtime_context().get_task_id()] * 2

    refs, stream = call.options(num_returns=2).remote(own_id), count.remote(1)

    assert [ref.task_id().hex() for ref in refs] == aliquot.get(refs)
    assert next(stream).task_id() == stream.completed().task_id()
    assert refs[0].job_id().hex() == aliquot.get_runtime_context().get_job_id()


def test_asyncio_wait_takes_references(runtime, tmp_path):
    gate = Gate(tmp_path / "gate")

    async def main():
        calls = [call.remote(gate.wait), call.remote(int, "x")]
        (failed,), (late,) = await asyncio.wait(calls, return_when=asyncio.FIRST_EXCEPTION)
        late.cancel()
        gate.open()
        return failed.exception(), await late, await call.remote(abs, -1).as_future()

    error, *values = asyncio.run(main())
    assert isinstance(error, ValueError)
    assert values == [None, 1]


def test_a_completion_callback_gets_the_value_or_the_error_and_may_block(runtime):
    seen = []
    for argument in ("1", "x"):
        call.remote(int, argument)._on_completed(
            lambda outcome: seen.append(aliquot.get(call.remote(type, outcome)))
        )

    eventually(lambda: len(seen) == 2)
    assert int in seen and any(issubclass(kind, ValueError) for kind in seen)


def test_a_futures_callback_may_wait_for_another_future(runtime, tmp_path):
    gate, seen = Gate(tmp_path / "gate"), []
    call.remote(gate.wait).future().add_done_callback(
        lambda _: seen.append(call.remote(abs, -1).future().result())
    )
    gate.open()

    assert eventually(lambda: seen) == [1]


@pytest.mark.parametrize("wait", [lambda ref: ref.future().result(), lambda ref: asyncio.run(awaited(ref))])
def test_a_task_lends_its_cpus_however_it_waits(runtime, wait):
    greedy = call.options(num_cpus=4)

    assert aliquot.get(greedy.remote(lambda: wait(greedy.remote(abs, -1))), timeout=20) == 1


async def awaited(ref):
    return await ref


def test_each_copy_of_a_stream_yields_what_had_not_been_taken(runtime, tmp_path):
    gate = Gate(tmp_path / "gate")
    stream = count.remote(3, gate.wait)
    assert isinstance(stream, Generator) and isinstance(stream, AsyncGenerator)
    next(stream)

    direct = call.remote(read, stream)
    passed_on = call.remote(lambda copy: aliquot.get(call.remote(read, copy)), stream)
    gate.open()

    assert aliquot.get([direct, passed_on], timeout=20) == [[1, 2, 3]] * 2
    assert read(stream) == [1, 2, 3]
    assert aliquot.get(call.remote(read, stream)) == []


def test_a_stream_that_was_passed_on_ends_with_its_error_and_can_be_cancelled(runtime, tmp_path):
    never = Gate(tmp_path / "never")
    stream = aliquot.get(Host.remote().call.remote(lambda copy: copy, count.remote(1, never.wait)))
    assert aliquot.get(next(stream)) == 0

    aliquot.cancel(stream)

    with pytest.raises(TaskCancelledError):
        read(stream)
    assert stream.is_finished()


def test_a_stream_whose_starter_dies_ends_with_an_error(runtime, tmp_path):
    starter, never = Host.remote(), Gate(tmp_path / "never")
    stream = aliquot.get(starter.call.remote(lambda: count.remote(1, never.wait)))
    assert aliquot.get(next(stream)) == 0

    aliquot.kill(starter)

    with pytest.raises(OwnerDiedError):
        read(stream)
    never.open()


def test_a_stream_with_backpressure_is_not_passed_on(runtime):
    with pytest.raises(TypeError, match="_generator_backpressure_num_objects"):
        call.remote(read, count.options(_generator_backpressure_num_objects=1).remote(1))


def test_a_forked_child_calls_its_parents_actor(runtime):
    host = Host.remote()
    pid = aliquot.get(host.call.remote(os.getpid))

    def in_child():
        assert (
            aliquot.get([host.call.remote(os.getpid), host.call.options(name="x").remote(os.getpid)])
            == [pid] * 2
        )

    run_in_a_fork(in_child)
    assert aliquot.get(host.call.remote(os.getpid)) == pid


def test_a_forked_childs_calls_run_though_it_does_not_wait_for_them(runtime, tmp_path):
    host, gate = Host.remote(), Gate(tmp_path / "gate")

    run_in_a_fork(lambda: host.call.remote(gate.open))

    assert gate.is_open()


def test_a_forked_child_reads_its_parents_large_values(runtime):
    large = aliquot.put(bytes(1 << 20))
    nested = aliquot.put([large])

    def in_child():
        assert aliquot.get([large, call.remote(abs, -1)]) == [bytes(1 << 20), 1]
        assert aliquot.get(aliquot.get(nested)) == [bytes(1 << 20)]

    run_in_a_fork(in_child)


def run_in_a_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_a_handler_that_forks_during_get_leaves_the_child_an_error_and_the_parent_its_value(
    runtime, tmp_path
):
    gate, parent, children = Gate(tmp_path / "gate"), os.getpid(), []

    def fork(*_):
        children.append(os.fork())
        gate.open()

    ref, usual = call.remote(gate.wait), signal.signal(signal.SIGALRM, fork)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    outcome = "unset"
    try:
        outcome = aliquot.get(ref, timeout=20)
    except aliquot.exceptions.RaySystemError:
        outcome = "refused"
    finally:
        if os.getpid() != parent:
            os._exit(outcome != "refused")
        signal.signal(signal.SIGALRM, usual)

    assert (outcome, os.waitpid(children[0], 0)[1]) == (None, 0)


def test_the_next_block_of_ids_is_asked_for_at_half_and_awaited_only_near_the_end():
    events, eighth = [], 1 << (ID_BLOCK_BITS - 3)
    ids = Ids(5, lambda: events.append("ask"))
    ids.wait_for_block = lambda: (events.append("wait"), ids.supply(9))

    taken = [(ids.take(eighth) // eighth, len(events)) for _ in range(8)]

    assert taken == [(40, 0), (41, 0), (42, 0), (43, 0), (44, 1), (45, 1), (72, 2), (73, 2)]


def test_a_process_goes_on_calling_past_the_end_of_its_block(runtime):
    first = aliquot.put(0)
    first._client.requests.ids.take((7 << ID_BLOCK_BITS) // 8)
    later = call.remote(abs, -1)

    assert later._id >> ID_BLOCK_BITS != first._id >> ID_BLOCK_BITS
    assert aliquot.get(later) == 1
