import io
import sys

import psutil
import pytest

import aliquot
from aliquot._observe.debugger import Mailbox, choose_and_attach
from aliquot._observe.observer import observing
from aliquot.exceptions import RayTaskError, TaskCancelledError
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote
def scaled(value):
    factor = 2
    breakpoint()
    result = factor * value
    return result


def paused(count=1):
    with observing() as observer:
        eventually(lambda: len(Mailbox(observer.ask).pauses()) == count)
        return Mailbox(observer.ask).pauses()


@pytest.fixture
def debug(monkeypatch, capsys):
    """Types lines into `aliquot debug`, and returns what it has printed."""

    def debug(*lines, id=None):
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        with observing() as observer:
            choose_and_attach(observer, id)
        return capsys.readouterr().out

    return debug


def test_a_paused_task_can_be_left_and_taken_up_again_and_listens_on_nothing(debug):
    ref = scaled.remote(21)
    (pause,) = paused()
    worker = psutil.Process(int(pause.place.partition("(pid ")[2].split()[0]))

    assert "test_pdb.py" in pause.place
    assert not [each for each in worker.net_connections("all") if each.status == psutil.CONN_LISTEN]
    assert "42\n(Pdb) \nThe call stays paused" in debug("p factor * value")
    debug("factor = 3", "continue", id=pause.id)
    assert aliquot.get(ref) == 63


def test_a_breakpoint_set_at_the_prompt_ends_with_the_call(debug):
    ref = scaled.remote(1)
    paused()
    line = scaled._function.__code__.co_firstlineno + 5

    assert "(Pdb) 2\n" in debug(f"break {line}", "continue", "p result", "continue")
    assert aliquot.get(ref) == 2


def test_stepping_out_of_an_async_method_ends_the_session(debug):
    @aliquot.remote
    class Server:
        async def answer(self, pause):
            if pause:
                breakpoint()
            return sys.gettrace() is not None

    server = Server.remote()
    ref = server.answer.remote(True)
    paused()

    assert "stays paused" not in debug(*["next"] * 5)
    assert aliquot.get(ref) is True
    assert aliquot.get(server.answer.remote(False)) is False


def test_one_of_several_paused_calls_is_chosen_by_id_and_the_others_can_be_cancelled(debug):
    refs = [scaled.remote(1), scaled.remote(2)]
    first, _ = paused(2)

    with pytest.raises(LookupError, match="No paused call has the id 'typo'"):
        debug("typo")
    debug(first.id, "quit")
    (failed,), (other,) = aliquot.wait(refs)
    aliquot.cancel(other)

    with pytest.raises(RayTaskError, match="BdbQuit"):
        aliquot.get(failed)
    with pytest.raises(TaskCancelledError):
        aliquot.get(other)
    with pytest.raises(LookupError, match="No task or actor is paused"):
        debug()


def test_a_second_terminal_is_refused_and_a_killed_worker_is_no_longer_listed(debug):
    ref = scaled.remote(1)
    (pause,) = paused()
    with observing() as observer:
        assert Mailbox(observer.ask).claim(pause.id)

    with pytest.raises(LookupError, match="Another terminal"):
        debug()
    aliquot.cancel(ref, force=True)
    assert paused(0) == []


def test_post_mortem_shows_the_frame_that_raised(debug):
    def divide(numerator):
        return numerator / 0

    @aliquot.remote
    def careful():
        try:
            divide(7)
        except ZeroDivisionError:
            aliquot.util.pdb.post_mortem()
        return "went on"

    ref = careful.remote()
    paused()

    assert "(Pdb) 7\n" in debug("p numerator", "continue")
    assert aliquot.get(ref) == "went on"
