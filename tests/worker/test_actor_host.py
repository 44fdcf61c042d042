import asyncio
import os
import signal
import sys
import threading

import psutil
import pytest

import aliquot
from aliquot.exceptions import ActorDiedError, RayTaskError, WorkerCrashedError
from tests.support import Gate, eventually

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote
class Later:
    async def __init__(self, refs, divisor=1):
        self.value = await refs[0] / divisor

    def read(self):
        return self.value


def error_of(ref):
    with pytest.raises(aliquot.exceptions.RayError) as caught:
        aliquot.get(ref, timeout=30)
    return caught.value


def test_an_async_constructor_ends_before_the_first_call(tmp_path):
    gate = Gate(tmp_path / "gate")
    actor = Later.remote([aliquot.remote(lambda: gate.wait() or 6).remote()], divisor=2)
    early = actor.read.remote()
    gate.open()
    assert aliquot.get(early, timeout=30) == 3


def test_a_dead_actors_error_names_it_and_says_whether_it_was_ever_built():
    broken, crashed, killed = (Later.remote([aliquot.put(1)], divisor) for divisor in (0, 1, 1))
    crashed.__ray_call__.remote(lambda self: os._exit(1))
    aliquot.kill(killed)
    for actor in (broken, crashed, killed):
        error = error_of(actor.read.remote())
        assert isinstance(error, ActorDiedError)
        assert (error.actor_id, error.actor_init_failed) == (actor._actor_id.hex(), actor is broken)
    assert "ZeroDivisionError" in str(error_of(broken.read.remote()))


def test_a_constructors_error_is_printed_though_nobody_calls_the_actor(capfd):
    never_called = Later.remote([aliquot.put("text")])
    eventually(lambda: "unsupported operand" in capfd.readouterr().err)
    del never_called


def test_a_call_whose_argument_was_lost_says_so_down_the_chain():
    keep = aliquot.remote(lambda value: value)
    lost = aliquot.remote(max_retries=0)(lambda: os._exit(1)).remote()
    assert not isinstance(error_of(lost), RayTaskError)
    error = error_of(keep.remote(keep.options(name="first").remote(lost)))
    assert isinstance(error, RayTaskError)
    assert isinstance(error, WorkerCrashedError)
    assert (error.function_name, type(error.cause)) == ("first", WorkerCrashedError)


def test_an_actors_errors_and_output_show_its_own_repr(capfd):
    @aliquot.remote
    class Shard:
        def __repr__(self):
            return "Shard(rank=3)"

        def fail(self):
            print("failing")
            raise KeyError

    shard = Shard.remote()
    assert f"actor_id={shard._actor_id.hex()}, repr=Shard(rank=3)" in str(error_of(shard.fail.remote()))
    eventually(lambda: "(Shard(rank=3) pid=" in capfd.readouterr().out)


def test_the_default_group_has_the_main_thread_while_others_run_beside_it(tmp_path):
    @aliquot.remote(concurrency_groups={"side": 1})
    class Trial:
        def train(self, gate):
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            gate.wait()
            return threading.current_thread().name

        @aliquot.method(concurrency_group="side")
        def release(self, gate):
            gate.open()

    gate, trial = Gate(tmp_path / "gate"), Trial.remote()
    trained = trial.train.remote(gate)
    trial.release.remote(gate)
    assert aliquot.get(trained, timeout=30) == "MainThread"


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="nest_asyncio does not support this Python")
def test_nest_asyncio_works_with_other_calls_waiting_their_turn():
    pytest.importorskip("nest_asyncio")

    @aliquot.remote
    class Client:
        async def fetch(self, refs):
            import nest_asyncio

            async def value():
                return await refs[0]

            nest_asyncio.apply()
            return asyncio.run(value()) + asyncio.run(asyncio.sleep(0, 1))

    client, square = Client.remote(), aliquot.remote(lambda number: number**2)
    calls = [client.fetch.remote([square.remote(number)]) for number in range(4)]
    assert aliquot.get(calls, timeout=30) == [1, 2, 5, 10]
    assert aliquot.get(client.fetch.remote([aliquot.put(0)]), timeout=30) == 1


def test_a_worker_is_titled_after_what_it_runs():
    def title(pid=None):
        return psutil.Process(pid).cmdline()[0].removeprefix("aliquot::").removeprefix("ray::")

    assert aliquot.get(aliquot.remote(title).options(name="shard-7").remote()) == "shard-7"
    assert aliquot.get(aliquot.remote(title).options(name="é" * 900).remote()).startswith("é" * 10)
    actor = Later.remote([aliquot.put(1)])
    pid, busy = aliquot.get(actor.__ray_call__.remote(lambda self: (os.getpid(), title())))
    assert (busy, title(pid)) == ("Later.__ray_call__", "Later")


def test_an_async_actor_answers_generator_exit_and_awaits_its_shutdown_hook(tmp_path):
    closed = Gate(tmp_path / "closed")

    @aliquot.remote
    class Server:
        async def fail(self):
            raise GeneratorExit

        async def __ray_shutdown__(self):
            await asyncio.sleep(0)
            closed.open()

    server = Server.remote()
    assert isinstance(error_of(server.fail.remote()).cause, GeneratorExit)
    server.__ray_terminate__.remote()
    closed.wait()
