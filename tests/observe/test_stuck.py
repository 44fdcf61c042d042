"""The stacks of stuck actors, and the waits that only their callers know of."""

import asyncio
import ctypes
import shutil
import sys

import pytest

import aliquot
from aliquot._node.agent import stacks as from_outside
from aliquot._observe import stacks
from aliquot._observe.observer import observing
from aliquot._observe.waits import WaitFinder
from aliquot._wire import queries
from tests.observe.work import started
from tests.support import Gate, eventually

pytestmark = pytest.mark.usefixtures("job")


def stack_of(actor):
    with observing(timeout=30) as observer:
        worker = observer.ask(queries.Identify(int(actor._actor_id.hex(), 16), {}))["worker"]
        return stacks.of_worker(observer, worker)


def functions_in(found):
    return [([frame["function"] for frame in each["frames"]], each["count"]) for each in found["threads"]]


def test_coroutines_that_await_are_shown_and_equal_ones_once():
    @aliquot.remote
    class Server:
        async def handle(self):
            await self.fetch()

        async def fetch(self):
            await asyncio.Event().wait()

    server = Server.remote()
    aliquot.get(server.__ray_ready__.remote())
    assert stack_of(server) == {"threads": [], "trouble": None}

    _refs = [server.handle.remote() for _ in range(3)]

    eventually(lambda: functions_in(stack_of(server)) == [(["handle", "fetch", "wait"], 3)])


@pytest.mark.skipif(not shutil.which("py-spy", path=f"{sys.prefix}/bin"), reason="needs py-spy")
def test_an_actor_that_holds_the_gil_is_read_from_outside(tmp_path):
    def hog(_, entered):
        entered.open()
        ctypes.PyDLL(None).sleep(600)

    (actor, _), entered = started(), Gate(tmp_path / "entered")
    _ref = actor.__ray_call__.remote(hog, entered)
    entered.wait()

    found = eventually(lambda: (found := stack_of(actor))["threads"] and found["trouble"] and found)
    assert "does not answer" in found["trouble"]
    assert found["threads"][0]["frames"][0]["function"].endswith("hog")


def test_without_py_spy_the_answer_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)

    assert "pip install py-spy" in from_outside.read_from_outside(0)


def test_calls_behind_a_busy_actor_wait_and_the_one_that_runs_does_not(occupy):
    (actor, _), finder = started(name="busy"), WaitFinder()
    _running = occupy(actor.hold)
    with observing() as observer:
        assert [finder.look(observer)["rows"] for _ in range(3)] == [[], [], []]

        refs = [actor.echo.remote(n) for n in range(2)]
        (row,) = eventually(lambda: finder.look(observer)["rows"])
        assert (row["name"], row["count"]) == ("Holder.echo", 2)
        assert row["cause"].startswith("waits for the actor busy")

        occupy.release()
        aliquot.get(refs)
        eventually(lambda: finder.look(observer)["rows"] == [])
