import pytest

from aliquot._control.state import usage
from aliquot._core import FrameError
from aliquot._wire import messages, queries
from tests.control.harness import DRIVER, Rig


def rig_with(blob_size=0):
    """The driver is at home, and `far` has the only CPUs and perhaps the only copy of blob 7."""
    rig = Rig(disk=1)
    rig.add_node("far", CPU=2)
    if blob_size:
        writer = rig.add_driver(DRIVER + 1, "far")
        rig.tell(messages.Seal(0, 7, blob_size), writer)
        rig.tell(messages.Hold((7,), DRIVER), writer)
        rig.report("far", messages.DriverLeft(writer))
    return rig


def test_an_idle_node_leaves_once_its_object_has_a_copy_however_long_that_takes():
    rig = rig_with(blob_size=1000)
    assert rig.ask(queries.Drain("far"))
    rig.report("home", messages.BlobNotCopied(7))
    rig.wait(3600)
    assert len(rig.all(messages.CopyBlob)) == 2 and not rig.all(messages.Dismiss)

    rig.report("home", messages.BlobCopied(7))

    assert rig.all(messages.Dismiss) and rig.ask(queries.BlobLocations((7,))) == [["home"]]


def test_a_node_with_work_or_with_very_much_to_copy_is_not_idle():
    busy = rig_with()
    busy.create_actor(CPU=1)
    for rig in (busy, rig_with(blob_size=usage.MOST_BYTES_TO_MOVE + 1)):
        assert not rig.ask(queries.Drain("far"))
        assert not rig.state.draining


def test_a_copy_on_another_draining_node_does_not_count():
    rig = rig_with(blob_size=1000)
    rig.add_node("next", CPU=1)
    rig.report("next", messages.BlobCopied(7))
    rig.add_driver(DRIVER + 2, "next")
    rig.report("next", messages.Stopping(60.0))
    rig.report("far", messages.Stopping(60.0))

    assert rig.all(messages.CopyBlob) and not rig.all(messages.Dismiss)


def test_the_autoscaler_sees_no_capacity_on_a_draining_node_and_sees_what_waits():
    rig = rig_with()
    rig.create_actor(CPU=1)
    rig.ask(queries.Drain("far", 60.0))
    lane = rig.submit(CPU=1)

    demand = rig.ask(queries.Demand())
    (far,) = (node for node in demand["nodes"] if node["id"] == "far")
    assert not rig.leases(lane) and len(demand["waiting"]) == 1
    assert (far["total"], far["free"], far["idle"]) == ({}, {}, False)
    assert [node["free"] for node in rig.ask(queries.Nodes()) if node["draining"]] == [{}]


def test_a_second_request_brings_the_deadline_forward_and_never_back():
    rig = rig_with()
    actor = rig.create_actor(CPU=1)
    for seconds in (60.0, 5.0, 600.0):
        rig.ask(queries.Drain("far", seconds))
    rig.wait(4)
    assert not rig.all(messages.KillWorker)

    rig.wait(2)

    assert rig.all(messages.KillWorker) == [(actor.worker.id, 0.0)]


def test_a_node_whose_worker_will_not_die_is_told_to_exit_but_keeps_its_shares():
    rig = rig_with()
    actor = rig.create_actor(CPU=1)
    rig.ask(queries.Drain("far", 1.0))
    rig.wait(30)

    assert rig.all(messages.Dismiss) and actor.worker.grants


@pytest.mark.parametrize("seconds", [-1.0, float("nan"), float("inf")])
def test_a_senseless_deadline_changes_nothing(seconds):
    rig = rig_with()
    with pytest.raises(FrameError):
        rig.ask(queries.Drain("far", seconds))
    assert not rig.state.nodes["far"].drain_reason


def test_work_that_only_a_draining_node_could_run_is_told_so():
    rig = rig_with()
    rig.create_actor(CPU=1)
    rig.ask(queries.Drain("far", 60.0, "new disks"))
    rig.submit(CPU=1)
    rig.wait(5)

    (warning,) = (line for output in rig.all(messages.Output) for line in output.lines)
    assert "no node has any CPU; the node far is being drained (new disks)" in warning
