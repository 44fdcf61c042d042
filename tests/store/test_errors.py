import asyncio
import errno
import inspect
import json
import pickle
import subprocess
import sys
import threading
import types

import pytest

from aliquot import exceptions
from aliquot._store.errors import capture, restore
from aliquot._store.serialization import dumps, loads
from aliquot.exceptions import RayError, RayTaskError

CLASSES = [cls for _, cls in inspect.getmembers(exceptions, inspect.isclass) if issubclass(cls, RayError)]


class TwoPart(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)
        self.first = first


class Prefixed(Exception):
    def __init__(self, code):
        super().__init__(f"failed with {code}")


class Locked(KeyError):
    def __init__(self):
        self.lock, self.status = threading.Lock(), 503

    def __str__(self):
        return f"locked={self.lock.locked()}"


def fail_remotely(error, name="work"):
    try:
        raise error
    except BaseException as caught:
        return restore(pickle.loads(pickle.dumps(capture(caught, name))))


@pytest.mark.parametrize("cls", CLASSES)
def test_every_error_takes_a_message_and_pickles(cls):
    back = pickle.loads(pickle.dumps(cls("the reason")))
    assert (type(back), str(back)) == (cls, "the reason")


def test_an_actor_error_keeps_its_actor_id():
    assert pickle.loads(pickle.dumps(exceptions.ActorDiedError("gone", actor_id="ab"))).actor_id == "ab"


@pytest.mark.parametrize(
    "error",
    [
        ValueError("bad"),
        ValueError("\ud800"),
        ValueError(threading.Lock()),
        KeyError("key"),
        TwoPart("a", "b"),
        Prefixed(3),
        Locked(),
        FileNotFoundError(errno.ENOENT, "No such file", "/a"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
        json.JSONDecodeError("Expecting value", "x", 0),
        subprocess.CalledProcessError(2, "ls"),
        exceptions.GetTimeoutError("late"),
        MemoryError(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_remote_error_keeps_its_type_and_message_over_any_number_of_hops(error):
    first = fail_remotely(error)
    for back in (first, fail_remotely(first), loads(dumps(first))):
        assert isinstance(back, RayTaskError)
        assert isinstance(back, type(error))
        assert str(back.cause) == str(error)
        assert "in fail_remotely" in str(back)
        str(back).encode()


def test_the_causes_attributes_are_the_errors_own():
    missing = fail_remotely(FileNotFoundError(errno.ENOENT, "No such file", "/a"))
    assert (missing.errno, missing.filename) == (errno.ENOENT, "/a")
    assert fail_remotely(KeyError("key")).args == ("key",)
    assert fail_remotely(TwoPart("a", "b")).first == "a"
    assert fail_remotely(Locked()).status == 503


@pytest.mark.parametrize("cls", [KeyboardInterrupt, asyncio.CancelledError])
def test_an_interruption_arrives_as_a_cancellation_and_does_not_interrupt_the_caller(cls):
    back = pickle.loads(pickle.dumps(fail_remotely(cls())))
    assert isinstance(back, exceptions.TaskCancelledError)
    assert not isinstance(back, cls)
    assert type(back.cause) is cls


class Abort(BaseException):
    pass


def test_a_programs_own_base_exception_can_be_caught_by_its_class():
    back = fail_remotely(Abort("stop"))
    assert isinstance(back, Abort)
    assert isinstance(back, RayTaskError)


@pytest.mark.parametrize("cls", [StopIteration, StopAsyncIteration, SystemExit, GeneratorExit])
def test_an_exception_that_steers_control_flow_is_only_the_cause(cls):
    back = fail_remotely(cls())
    assert type(back) is RayTaskError
    assert type(back.cause) is cls


def test_a_nested_failure_keeps_its_root_cause_and_both_tracebacks():
    back = fail_remotely(fail_remotely(ValueError("root"), "inner"), "outer")
    assert type(back.cause) is ValueError
    assert str(back).index("outer()") < str(back).index("inner()") < str(back).index("ValueError: root")


def test_a_class_that_the_caller_cannot_import_keeps_its_name_and_builtin_base(monkeypatch):
    module = types.ModuleType("only_in_the_worker")
    module.Rare = type("Rare", (LookupError,), {"__module__": module.__name__})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        record = capture(module.Rare("absent"), "work")

    back = restore(record)
    assert isinstance(back, LookupError)
    assert (type(back.cause).__name__, str(back.cause)) == ("Rare", "absent")


def test_the_runtimes_own_frames_are_left_out():
    with pytest.raises(TypeError) as caught:
        dumps(threading.Lock())
    text = restore(capture(caught.value, "work")).traceback_str
    assert "test_errors.py" in text
    assert "serialization.py" not in text


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_an_exception_group_can_still_be_split():
    back = fail_remotely(ExceptionGroup("several", [ValueError(1), KeyError(2)]))  # noqa: F821
    assert isinstance(back, RayTaskError)
    assert [type(error) for error in back.subgroup(KeyError).exceptions] == [KeyError]
