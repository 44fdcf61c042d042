"""What the controller keeps of deaths, output and GPUs, with agents and workers played by the test."""

import pytest

from aliquot._control.state import deaths, history
from aliquot._control.state.gpu_history import UNKNOWN, Reading
from aliquot._wire import messages, queries
from aliquot._wire.payloads import failure
from aliquot._wire.specs import Needs
from tests.control.harness import Rig, amounts


def failures(rig, **bounds):
    return rig.ask(queries.Search("failures", **bounds))["rows"]


def say(rig, worker, *lines):
    rig.report(worker.node.spec.id, messages.Printed(worker.id, 1, 1, lines))


def test_a_crash_keeps_its_last_lines_through_anothers_flood():
    rig = Rig(CPU=2, GPU=1)
    quiet, loud = rig.create_actor(GPU=0.5), rig.create_actor(CPU=1)
    say(rig, quiet.worker, *map(str, range(100)))
    for _ in range(5):
        say(rig, loud.worker, *["x" * 1000] * (history.MOST_OUTPUT // 4000))

    rig.exit(quiet.worker.id, code=None, signal=11)

    (row,) = failures(rig)
    assert (row["kind"], row["gpus"]) == ("actor", {"0": 0.5}) and "killed by SIGSEGV" in row["cause"]
    assert [text for _, text in row["lines"]] == [str(n) for n in range(100 - deaths.LAST_LINES, 100)]
    assert rig.ask(queries.FindOutput(0, 10, actor=quiet.spec.id))["is_cut"]


@pytest.mark.parametrize(
    ("reason", "is_failure"),
    [("it called exit_actor().", False), ("its constructor raised an error.\nValueError", True)],
)
def test_an_actor_that_ends_itself_has_failed_only_if_it_did_not_mean_to(reason, is_failure):
    rig = Rig(CPU=1)
    worker = rig.create_actor().worker

    rig.tell(messages.Ending(failure("ActorDiedError", f"The actor A (1) died: {reason}")), worker.id)
    rig.exit(worker.id)

    assert [row["cause"].lower() for row in failures(rig)] == [reason.lower()] * is_failure


def test_what_the_program_ends_or_leaves_idle_is_no_failure():
    rig = Rig(CPU=2)
    rig.end_actor(rig.create_actor())
    cancelled, finished = rig.leases(rig.submit(2, CPU=1))
    rig.tell(messages.KillLease(cancelled.lease))
    rig.finish(finished)

    for leased in (cancelled, finished):
        rig.exit(leased.worker, code=None, signal=9)

    assert failures(rig) == []


def test_an_actor_is_found_as_failed_only_if_a_failure_ended_it():
    rig = Rig(CPU=2)
    crashed, restarted = rig.create_actor(), rig.create_actor()
    restarted.spec = restarted.spec._replace(max_restarts=1)
    for actor in (crashed, restarted):
        rig.exit(actor.worker.id, code=1)
    rig.end_actor(restarted)

    (row,) = rig.ask(queries.Search("actors", "failed"))["rows"]
    assert row["actor_id"] == f"{crashed.spec.id:016x}" and row["has_failed"]
    assert len(failures(rig)) == 2


def test_a_task_that_crashes_again_and_again_has_one_row():
    rig = Rig(CPU=3)

    for leased in rig.leases(rig.submit(3, CPU=1)):
        rig.exit(leased.worker, code=1)

    assert [(row["kind"], row["times"]) for row in failures(rig)] == [("task", 3)]


def test_a_lost_node_is_one_failure_that_names_what_it_took_and_a_drained_one_is_none():
    rig = Rig(CPU=0.5)
    rig.add_node("far", CPU=2, GPU=2)
    rig.add_node("idle", CPU=0.5)
    actor, _ = rig.create_actor(GPU=1), rig.create_group({"GPU": 1})
    rig.submit(CPU=1)

    assert rig.ask(queries.Drain("idle"))
    rig.report("far", messages.NodeLost("its agent died"))

    (row,) = failures(rig)
    assert (row["name"], row["took_counts"]) == ("far", {"actor": 1, "task": 1, "placement group": 1})
    assert "lost with its node" in failures(rig, id=actor.spec.id)[0]["cause"]
    lost = rig.ask(queries.Status({}))["lost_nodes"]
    assert [(node["name"], node["lost_at"] is not None) for node in lost] == [("far", True), ("idle", False)]


def test_a_failed_gpu_is_a_failure_as_is_its_holders_end_and_its_history_shows_it():
    rig = Rig(CPU=1, GPU=2)
    worker = rig.create_actor(GPU=0.5).worker

    rig.report("home", messages.DeviceFailed(0, "it has fallen off the bus"))
    rig.exit(worker.id, code=None, signal=9)
    rig.report("home", messages.GpuLoad((None, None)))

    holder, device = failures(rig)
    assert (device["kind"], device["name"], device["cause"]) == ("GPU", "0", "It has fallen off the bus.")
    assert holder["kind"] == "actor" and "fallen off the bus" in holder["cause"]
    ((_, readings),) = rig.ask(queries.GpuHistory("home", -1.0))
    assert [Reading(*each).failed for each in readings] == [True, False]


def test_an_actor_that_can_never_start_is_a_failure_and_a_task_whose_bundle_was_removed_is_none():
    rig = Rig(CPU=2)
    group = rig.create_group({"CPU": 1}, {"CPU": 1}).spec.id
    _, second = rig.leases(rig.submit(2, needs=Needs(amounts(CPU=1), group=group)))
    rig.ask(queries.RemoveBundles(group, (1,)))
    assert rig.state.workers[second.worker].ending
    rig.exit(second.worker, code=None, signal=9)

    rig.create_actor(Needs(amounts(CPU=1), node="absent"))

    (row,) = failures(rig, text="absent")
    assert failures(rig) == [row] and (row["kind"], row["pid"]) == ("actor", None)


def test_output_is_found_by_its_job_and_read_on_from_a_cursor():
    rig = Rig(CPU=1)
    ours, theirs = rig.create_actor(), rig.create_actor(client=rig.add_driver(1 << 57))
    say(rig, ours.worker, "one", "two", "three")
    say(rig, theirs.worker, "not ours")
    query = queries.FindOutput(0, 2, jobs=(ours.job.public_id,))

    first = rig.ask(query)
    say(rig, ours.worker, "four")
    second = rig.ask(query._replace(after=first["cursor"]))

    assert [([each.lines for each in found["printouts"]], found["is_cut"]) for found in (first, second)] == [
        ([("two", "three")], True),
        ([("four",)], False),
    ]


def test_a_gpus_last_hour_is_kept_unasked_and_outlasts_its_node_by_an_hour():
    rig = Rig(CPU=1)
    rig.add_node("far", GPU=2)
    group = rig.create_group({"GPU": 0.75})
    worker = rig.create_actor(Needs(amounts(GPU=0.25), group=group.spec.id)).worker
    for _ in range(400):
        rig.wait(10)
        rig.report("far", messages.GpuLoad(((40, 80, 90, {worker.id: 21}), None)))
    rig.report("far", messages.NodeLost("its agent died"))

    kept = rig.ask(queries.GpuHistory("far", 0.0))
    assert (kept[0][0], kept[-1][0], len(kept)) == (400, 4000, 361)
    assert kept[-1][1] == [(2500, 5000, 5000, 9000, True, False), (0, 0, UNKNOWN, UNKNOWN, False, False)]

    rig.wait(3601)
    rig.add_node("next", GPU=1)
    rig.report("next", messages.GpuLoad((None,)))
    assert rig.ask(queries.GpuHistory("far", 0.0)) == []


def test_a_counter_named_with_and_without_its_suffix_is_one_series_with_a_trend():
    rig = Rig(CPU=1)

    for name in ("requests", "requests_total") * 200:
        rig.wait(10)
        rig.ask(queries.RecordMetrics((queries.Sample(name, "counter", "", (), (), (1.0,)),)))

    (row,) = rig.ask(queries.Search("metrics"))["rows"]
    assert (row["name"], row["values"]) == ("requests", (400,))
    assert (row["trend"][:2], row["trend"][-2:]) == ([400, 40], [4000, 400])


def test_a_programs_own_metrics_come_before_those_of_libraries():
    rig = Rig(CPU=1)
    samples = [queries.Sample(name, "gauge", "", (), (), (1.0,)) for name in ("data_spilled_bytes", "loss")]

    rig.ask(queries.RecordMetrics(tuple(samples)))

    assert [row["name"] for row in rig.ask(queries.Search("metrics", most=1))["rows"]] == ["loss"]
