import io
import socket
import threading

import aliquot
from aliquot.util import deregister_serializer, inspect_serializability, register_serializer


class Holder:
    def __init__(self, **parts):
        vars(self).update(parts)


def inspected(value, **options):
    report = io.StringIO()
    is_fine, failures = inspect_serializability(value, print_file=report, **options)
    assert is_fine == (not failures)
    return {"".join(failure.path): failure for failure in failures}, report.getvalue()


def test_a_value_that_pickles_has_no_failures():
    assert inspected({"rate": lambda step: step}, name="config") == ({}, "config can be serialized.\n")


def test_every_part_that_fails_is_named_with_its_path_and_parent():
    lock = threading.Lock()
    with socket.socket() as connection:
        engine = Holder(fine=1, locks=[None, lock], connection=connection)
        failures, report = inspected(engine, name="engine")

    assert set(failures) == {"engine.locks[1]", "engine.connection"}
    assert failures["engine.locks[1]"].obj is lock
    assert failures["engine.locks[1]"].parent is engine.locks
    assert "  engine.locks[1] is a _thread.lock\n" in report
    assert set(inspected(engine.locks, depth=0)[0]) == {"value"}


def test_remote_functions_and_classes_are_searched_through_what_they_capture():
    lock = threading.Lock()

    @aliquot.remote
    def step():
        return lock

    @aliquot.remote
    class Learner:
        def learn(self):
            return lock

    assert set(inspected(step)[0]) == {"step -> variable 'lock' of step()"}
    assert set(inspected(Learner)[0]) == {"Learner.learn -> variable 'lock' of learn()"}


def test_a_parent_that_its_child_points_back_to_is_not_blamed():
    parent = Holder()
    parent.child = Holder(parent=parent, lock=threading.Lock())

    assert set(inspected(parent)[0]) == {"value.child.lock"}


def test_a_registered_serializer_counts():
    register_serializer(Holder, serializer=lambda _: None, deserializer=lambda _: Holder())
    try:
        assert not inspected(Holder(lock=threading.Lock()))[0]
    finally:
        deregister_serializer(Holder)
