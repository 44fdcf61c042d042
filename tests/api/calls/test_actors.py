import asyncio
import contextvars
import os
import pickle
import threading

import pytest

import aliquot
from aliquot.exceptions import ActorDiedError, PendingCallsLimitExceeded, RayActorError
from aliquot.util import actor_death, actor_is_alive, list_named_actors
from tests.support import Gate, eventually, is_running

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote
class Journal:
    LIMIT = 3

    def __init__(self, *entries):
        self.entries = list(entries)

    def add(self, entry):
        self.entries.append(entry)
        return len(self.entries)

    def read(self):
        return self.entries

    def call(self, function, *args):
        return function(*args)

    @aliquot.method(num_returns=2)
    def ends(self):
        return self.entries[0], self.entries[-1]

    @staticmethod
    def double(value):
        return 2 * value


@aliquot.remote
def call(function, *args):
    return function(*args)


def test_calls_run_in_order():
    journal = Journal.remote()
    assert aliquot.get([journal.add.remote(i) for i in range(5000)]) == list(range(1, 5001))


def test_order_holds_past_an_argument_that_is_not_ready_or_fails(tmp_path):
    gate, journal = Gate(tmp_path / "gate"), Journal.remote()
    journal.add.remote(call.remote(lambda: gate.wait() or "slow"))
    failed = journal.add.remote(call.remote(int, "x"))
    last = journal.add.remote("quick")
    assert aliquot.wait([last], timeout=0.05)[0] == []
    gate.open()
    assert aliquot.get(journal.read.remote()) == ["slow", "quick"]
    with pytest.raises(ValueError, match="invalid literal"):
        aliquot.get(failed)


def test_the_constructor_takes_references_and_methods_take_options():
    journal = Journal.remote(call.remote(str, "a"), aliquot.put("b"))
    assert aliquot.get(journal.ends.remote()) == ["a", "b"]
    assert aliquot.get(journal.ends.options(num_returns=1).remote()) == ("a", "b")
    assert (aliquot.get(journal.double.remote(2)), Journal.LIMIT) == (4, 3)


def test_a_failed_constructor_fails_calls_with_its_traceback():
    @aliquot.remote(max_restarts=3)
    class Broken:
        def __init__(self):
            raise KeyError("no checkpoint")

    with pytest.raises(ActorDiedError, match=r"(?s)constructor.*no checkpoint"):
        aliquot.get(Broken.remote().__ray_ready__.remote())


def test_an_unknown_method_is_refused_with_the_nearest_name():
    with pytest.raises(AttributeError, match="'read'"):
        Journal.remote().raed  # noqa: B018


def test_an_actor_ends_with_its_last_handle_after_its_calls(tmp_path):
    shut_down, deleted = Gate(tmp_path / "shut down"), Gate(tmp_path / "deleted")

    @aliquot.remote
    class Tidy:
        def pid(self):
            return os.getpid()

        def __ray_shutdown__(self):
            shut_down.open()

        def __del__(self):
            deleted.open()

    pid = aliquot.get(Tidy.remote().pid.remote())
    eventually(lambda: not is_running(pid))
    assert shut_down.is_open() and deleted.is_open()


def test_a_handle_held_by_another_process_keeps_the_actor():
    inner = Journal.remote("kept")
    death, holder = actor_death(inner), Journal.remote()
    aliquot.get(holder.add.remote(inner))
    del inner
    assert aliquot.get(
        holder.__ray_call__.remote(lambda self: aliquot.get(self.entries[0].read.remote()))
    ) == ["kept"]
    assert aliquot.wait([death], timeout=0)[0] == []
    aliquot.kill(holder)
    assert "last handle" in aliquot.get(death, timeout=30)


def test_a_handle_survives_the_programs_own_pickle():
    pickled = pickle.dumps(Journal.remote("kept"))
    assert aliquot.get(call.remote(lambda: aliquot.get(pickle.loads(pickled).read.remote()))) == ["kept"]


def test_kill_fails_running_and_later_calls_and_frees_the_name(tmp_path):
    journal = Journal.options(name="doomed").remote()
    running = journal.call.remote(Gate(tmp_path / "never").wait)
    assert actor_is_alive(journal)
    aliquot.kill(journal)
    for ref in (journal.read.remote(), running):
        with pytest.raises(ActorDiedError, match=r"kill\(\)"):
            aliquot.get(ref)
    assert not actor_is_alive(journal)
    assert "doomed" not in list_named_actors()


def test_names_are_per_namespace_and_taken_once():
    here = Journal.options(name="log").remote("here")
    there = Journal.options(name="log", namespace="other").remote("there")
    assert aliquot.get(call.remote(aliquot.get_actor, "log")) == here
    assert aliquot.get_actor("log", namespace="other") == there
    assert Journal.options(name="log", get_if_exists=True).remote("ignored") == here
    assert {"name": "log", "namespace": "other"} in list_named_actors(all_namespaces=True)
    with pytest.raises(ValueError, match="is taken"):
        Journal.options(name="log").remote()
    with pytest.raises(ValueError, match="No actor is named 'missing'"):
        aliquot.get_actor("missing")


def test_racing_get_if_exists_makes_one_actor():
    shared = Journal.options(name="shared", get_if_exists=True)
    assert len(set(aliquot.get([call.remote(lambda: shared.remote()) for _ in range(8)]))) == 1


@pytest.mark.parametrize("options", [{}, {"max_concurrency": 2}])
def test_exit_actor_fails_the_call_and_never_restarts(options):
    journal = Journal.options(max_restarts=5, max_task_retries=5, **options).remote()
    with pytest.raises(ActorDiedError, match="exit_actor"):
        aliquot.get(journal.call.remote(aliquot.actor.exit_actor))
    assert "exit_actor" in aliquot.get(actor_death(journal))


def test_terminate_lets_earlier_calls_finish():
    journal = Journal.remote()
    earlier = [journal.add.remote(i) for i in range(100)]
    journal.__ray_terminate__.remote()
    with pytest.raises(RayActorError):
        aliquot.get(journal.read.remote())
    assert aliquot.get(earlier) == list(range(1, 101))


def test_replies_before_a_crash_are_not_lost():
    journal = Journal.remote()
    aliquot.get(journal.call.remote(int))
    earlier = [journal.add.remote(i) for i in range(300)]
    with pytest.raises(ActorDiedError, match="exited with code 3"):
        aliquot.get(journal.call.remote(os._exit, 3))
    assert aliquot.get(earlier) == list(range(1, 301))


def test_max_pending_calls_refuses_the_next_call(tmp_path):
    gate, journal = Gate(tmp_path / "gate"), Journal.options(max_pending_calls=2).remote()
    pending = [journal.call.remote(gate.wait), journal.add.remote(1)]
    with pytest.raises(PendingCallsLimitExceeded):
        journal.add.remote(2)
    gate.open()
    aliquot.get(pending)
    assert aliquot.get(journal.add.remote(3)) == 2


def test_a_threaded_actor_runs_calls_side_by_side():
    @aliquot.remote(max_concurrency=3)
    class Meeting:
        def __init__(self):
            self.barrier = threading.Barrier(3, timeout=30)

        def meet(self):
            return self.barrier.wait()

    meeting = Meeting.remote()
    assert sorted(aliquot.get([meeting.meet.remote() for _ in range(6)])) == [0, 0, 1, 1, 2, 2]


def test_an_async_actor_runs_up_to_max_concurrency_calls():
    @aliquot.remote(max_concurrency=5)
    class Room:
        def __init__(self):
            self.inside = self.most = 0
            self.full = asyncio.Event()

        async def visit(self):
            self.inside += 1
            self.most = max(self.most, self.inside)
            if self.inside == 5:
                self.full.set()
            await self.full.wait()
            await asyncio.sleep(0)
            self.inside -= 1
            return self.most

    room = Room.remote()
    assert max(aliquot.get([room.visit.remote() for _ in range(50)])) == 5


def test_an_async_actor_does_not_wait_for_an_earlier_calls_argument(tmp_path):
    @aliquot.remote
    class Echo:
        async def echo(self, value):
            return value

    gate, echo = Gate(tmp_path / "gate"), Echo.remote()
    held = echo.echo.remote(call.remote(gate.wait))
    assert aliquot.get(echo.echo.remote("first"), timeout=30) == "first"
    gate.open()
    assert aliquot.get(held) is None


@pytest.mark.parametrize("is_async", [False, True])
def test_a_blocked_concurrency_group_does_not_block_another(tmp_path, is_async):
    gate = Gate(tmp_path / "gate")

    class Server:
        def work(self):
            gate.wait()

        @aliquot.method(concurrency_group="control")
        def release(self):
            gate.open()

    class AsyncServer(Server):
        async def ping(self):
            pass

    server = aliquot.remote(concurrency_groups={"control": 1})(AsyncServer if is_async else Server).remote()
    assert aliquot.get([server.work.remote(), server.release.remote()], timeout=30) == [None, None]
    with pytest.raises(ValueError, match="concurrency group 'io'"):
        server.work.options(concurrency_group="io").remote()


def test_an_actor_knows_itself():
    def look():
        context = aliquot.get_runtime_context()
        return (
            context.current_actor,
            context.get_actor_id(),
            context.get_actor_name(),
            context.get_task_name(),
        )

    journal = Journal.options(name="me").remote()
    assert aliquot.get(journal.call.remote(look)) == (journal, journal._actor_id.hex(), "me", "Journal.call")
    assert aliquot.get_runtime_context().get_actor_id() is None


def test_an_attribute_does_not_hide_the_method_of_the_same_name():
    @aliquot.remote
    class Counter:
        def __init__(self):
            self.value = 7

        def value(self):
            return self.value

    assert aliquot.get(Counter.remote().value.remote()) == 7


def test_each_async_call_starts_from_the_context_variables_that_the_constructor_left():
    @aliquot.remote(max_concurrency=1)
    class Server:
        def __init__(self):
            self.request = contextvars.ContextVar("request")
            self.request.set("none")

        async def serve(self, request):
            before = self.request.get()
            self.request.set(request)
            return before

    server = Server.remote()

    for _ in range(2):
        assert aliquot.get([server.serve.remote(n) for n in range(3)]) == ["none"] * 3


def test_enable_task_events_on_a_class_is_the_default_of_its_methods():
    @aliquot.remote(enable_task_events=False)
    class Quiet:
        def hidden(self):
            pass

        @aliquot.method(enable_task_events=True)
        def shown(self):
            pass

    quiet = Quiet.remote()
    aliquot.get([quiet.hidden.remote(), quiet.shown.remote()])

    names = {event["name"] for event in aliquot.timeline() if event["ph"] == "X"}
    assert {name for name in names if name.startswith("Quiet.")} == {"Quiet.shown"}
