import json
import os
import signal

import numpy as np
import pytest

import aliquot
from aliquot.autoscaler.sdk import request_resources
from aliquot.util import placement_group, progress, span, state
from tests.observe.work import Holder, echo, hold, inside, started
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("job")


def mine(records):
    job = aliquot.get_runtime_context().get_job_id()
    return [record for record in records if record.job_id == job]


def my_tasks(*filters):
    return mine(state.list_tasks(filters=filters, limit=20_000))


def shares():
    return [
        [
            (share["share"], share["kind"], share["name"], share["group"], share["bundle"])
            for share in gpu["shares"]
        ]
        for gpu in state.status()["nodes"][0]["gpus"]
    ]


def test_the_map_shows_every_share_with_its_holder_group_and_bundle(occupy):
    group = placement_group([{"GPU": 0.75}, {"GPU": 0.5}], name="pair")
    _actor = started(num_gpus=0.5, name="learner", scheduling_strategy=inside(group, 0))
    _task = occupy(hold.options(num_gpus=0.5))

    assert shares() == [
        [(0.5, "actor", "learner", "pair", 0), (0.25, "reserved", None, "pair", 0)],
        [(0.5, "task", "hold", None, None), (0.5, "reserved", None, "pair", 1)],
    ]
    assert [gpu["free"] for gpu in state.status()["nodes"][0]["gpus"]] == [0.25, 0]


def test_looking_at_a_group_leaves_its_bundles_free_to_swap():
    group = placement_group([{"GPU": 1}] * 2)
    _anywhere = started(num_gpus=1, scheduling_strategy=inside(group))
    assert state.status() and state.list_placement_groups() and aliquot.explain(group)

    _indexed = started(num_gpus=1, scheduling_strategy=inside(group, 0))

    assert sorted(share[4] for gpu in shares() for share in gpu) == [0, 1]


def test_status_counts_what_waits_and_what_is_requested():
    _refs = [echo.options(num_gpus=3).remote() for _ in range(5)]
    request_resources(bundles=[{"GPU": 0.6}] * 3)

    found = state.status()

    assert [(row["kind"], row["name"], row["count"]) for row in found["waiting"]] == [("task", "echo", 5)]
    assert found["waiting"][0]["cause"] in aliquot.explain(_refs[0])
    assert found["requests"][0]["bundles"] == [{"resources": {"GPU": 0.6}, "count": 3}]
    assert json.loads(json.dumps(found)) == found


def test_tasks_are_listed_in_every_state(occupy):
    actor, pid = started()
    aliquot.wait([actor.get_from.remote(None)])
    running, queued = occupy(actor.hold), echo.options(num_gpus=3).remote()
    _behind, _unready = actor.echo.remote(1), hold.remote(queued, None)

    assert sorted((task.name, task.state) for task in my_tasks()) == [
        ("Holder.__init__", "FINISHED"),
        ("Holder.echo", "SUBMITTED_TO_WORKER"),
        ("Holder.get_from", "FAILED"),
        ("Holder.hold", "RUNNING"),
        ("Holder.pid", "FINISHED"),
        ("echo", "PENDING_NODE_ASSIGNMENT"),
        ("hold", "PENDING_ARGS_AVAIL"),
    ]
    task = state.get_task(running.hex())
    assert (task.worker_pid, task["actor_id"], task.type) == (pid, actor._actor_id.hex(), "ACTOR_TASK")


def test_calls_outlive_their_workers_and_a_crash_counts_as_a_failed_attempt():
    crash = aliquot.remote(lambda: os._exit(1)).options(name="crash", max_retries=1)
    aliquot.wait([echo.options(num_gpus=0.5).remote(), crash.remote()], num_returns=2)

    assert [(t.attempt_number, t.state) for t in my_tasks(("name", "=", "crash"))] == [
        (1, "FAILED"),
        (0, "FAILED"),
    ]
    assert [list(task.gpus.values()) for task in my_tasks(("name", "=", "echo"))] == [[0.5]]


def test_calls_without_task_events_are_left_out():
    quiet = echo.options(enable_task_events=False)
    aliquot.get(quiet.remote())
    _waiting = quiet.options(num_gpus=3).remote()

    assert my_tasks() == []


def test_a_stuck_caller_costs_a_warning_and_not_the_list(monkeypatch):
    monkeypatch.setattr("aliquot._observe.observer.PEER_SECONDS", 1)
    caller, pid = started()
    aliquot.get(caller.__ray_call__.remote(lambda self: aliquot.get(echo.remote())))
    os.kill(pid, signal.SIGSTOP)

    with pytest.warns(UserWarning, match="did not answer in time"):
        assert "echo" in {task.name for task in my_tasks()}


def test_actors_groups_nodes_and_objects_are_listed():
    group = placement_group([{"GPU": 1}], name="one")
    actor, pid = started(num_gpus=0.5, name="learner", scheduling_strategy=inside(group))
    dead = Holder.remote()
    aliquot.kill(dead)
    _array = aliquot.put(np.zeros(1 << 20))

    record = state.get_actor(actor._actor_id.hex())
    assert (record.name, record.pid, record.gpus, record.bundles) == ("learner", pid, {"0": 0.5}, [0])
    assert [each.actor_id for each in mine(state.list_actors(filters=[("state", "!=", "alive")]))] == [
        dead._actor_id.hex()
    ]
    assert state.get_placement_group(group.id.hex()).bundles[0]["gpu_ids"] == ["0"]
    assert [(node.node_id, node.labels["zone"]) for node in state.list_nodes()] == [(record.node_id, "a")]
    assert [each.object_size >> 20 for each in state.list_objects(filters=[("state", "=", "STORED")])] == [8]
    assert state.get_actor("0") is None


def test_a_limit_warns_of_what_it_leaves_out():
    aliquot.get([echo.remote() for _ in range(3)])

    with pytest.warns(UserWarning, match="limit=2 leaves the rest out"):
        assert len(state.list_tasks(limit=2)) == 2


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"filters": [("stat", "=", "ALIVE")]}, "cannot be filtered by 'stat'. Did you mean 'state'"),
        ({"filters": ("state", "=", "ALIVE")}, "A filter is"),
        ({"filters": [("pid", ">", 1)]}, "A filter is"),
        ({"limit": 0}, "limit is 0"),
    ],
)
def test_a_wrong_filter_or_limit_is_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        state.list_actors(**options)


def test_logs_are_kept_by_actor_and_can_be_followed():
    (actor, _), (other, _) = started(), started()
    aliquot.get([actor.say.remote("one\ntwo"), other.say.remote("another's")])
    id = actor._actor_id.hex()

    eventually(lambda: list(state.get_log(actor_id=id)) == ["one\n", "two\n"])
    assert list(state.get_log(actor_id=id, suffix="err")) == []
    followed = state.get_log(actor_id=id, tail=1, follow=True)
    assert next(followed) == "two\n"
    actor.say.remote("three")
    assert next(followed) == "three\n"


def test_the_timeline_has_a_track_for_each_gpu_and_no_overlap_on_a_row(occupy, tmp_path):
    refs = [occupy(hold.options(num_cpus=0, num_gpus=share, name=f"on {share}")) for share in (0.4, 0.6, 1)]
    occupy.release()
    aliquot.get([*refs, echo.remote()])
    ids = {ref.hex() for ref in refs}

    aliquot.timeline(tmp_path / "trace.json")

    events = json.loads((tmp_path / "trace.json").read_text())
    tracks = {e["pid"]: e["args"]["name"].partition(" (")[0] for e in events if e["name"] == "process_name"}
    slices = {e["name"]: e for e in events if e["ph"] == "X" and e["args"]["task_id"] in ids}
    assert list(tracks.values()) == ["GPU 0", "GPU 1", "CPU"]
    assert {name: tracks[e["pid"]] for name, e in slices.items()} == {
        "on 0.4": "GPU 0",
        "on 0.6": "GPU 0",
        "on 1": "GPU 1",
    }
    assert slices["on 0.4"]["tid"] != slices["on 0.6"]["tid"]
    assert len(aliquot.timeline()) == len(events)


def test_progress_counts_repeats_and_failures_and_returns_the_references(capfd):
    good, bad = echo.remote(1), hold.remote(None, None)

    assert progress(iter([good, bad, good]), "[bold]scoring") == [good, bad, good]

    drawn = capfd.readouterr().err
    assert "[bold]scoring" in drawn and "3/3 1 failed" in drawn
    assert progress([]) == []
    with pytest.raises(AttributeError):
        aliquot.get(bad)


def test_a_bar_that_stands_still_says_why(capfd, monkeypatch):
    from aliquot.util import _progress

    ref, notes = echo.options(num_gpus=3).remote(), []

    def look(bar):
        if bar.note:
            notes.append(bar.note)
            aliquot.cancel(ref)

    monkeypatch.setattr(_progress, "STALL_SECONDS", 0)
    monkeypatch.setattr(_progress._Bar, "refresh", look)
    progress([ref])

    assert notes[0].startswith("The task echo needs 1 CPU and 3 GPUs")


def test_jobs_and_workers_are_listed_and_found_by_id():
    actor, pid = started()
    job = state.get_job(aliquot.get_runtime_context().get_job_id())
    (worker,) = state.list_workers(filters=[("pid", "=", pid)])

    assert (job.status, job.type, job.driver_info.pid) == ("RUNNING", "DRIVER", str(os.getpid()))
    assert (worker.is_alive, worker.job_id, worker.actor_id) == (True, job.job_id, actor._actor_id.hex())
    aliquot.kill(actor)
    eventually(lambda: not state.get_worker(worker.worker_id).is_alive)


def test_summaries_count_by_name_and_state():
    @aliquot.remote
    class Counted:
        pass

    actor, stored = Counted.remote(), aliquot.put(bytes(3 << 20))
    refs = [echo.options(name="counted").remote() for _ in range(3)]
    aliquot.get([*refs, actor.__ray_ready__.remote()])

    assert state.get_task(refs[0]).name == "counted"
    assert state.summarize_tasks()["cluster"]["summary"]["counted"]["state_counts"] == {"FINISHED": 3}
    assert state.summarize_actors()["cluster"]["summary"]["Counted"]["state_counts"] == {"ALIVE": 1}
    assert state.summarize_objects()["cluster"]["summary"]["STORED"]["total_size_mb"] >= 3
    del stored


def test_logs_can_be_chosen_by_address_and_lose_their_colours():
    actor, pid = started()
    actor.say.remote("\x1b[31mred\x1b[0m")
    here = aliquot.util.get_node_ip_address()

    assert eventually(lambda: list(state.get_log(pid=pid, node_ip=here, filter_ansi_code=True))) == ["red\n"]
    assert list(state.get_log(pid=pid, node_ip="192.0.2.1")) == []


def test_each_stream_that_is_kept_has_a_name_to_read_it_by():
    actor, pid = started()
    aliquot.get([actor.say.remote("said"), actor.__ray_call__.remote(lambda _: os.write(2, b"warned\n"))])

    names = eventually(lambda: len(found := state.list_logs(glob_filter=f"*-{pid}.*")) == 2 and found)

    read = {kind: list(state.get_log(filename=name)) for kind, (name,) in names.items()}
    assert read == {"worker_out": ["said\n"], "worker_err": ["warned\n"]}
    assert state.list_logs(node_id="another") == {}


def test_nested_spans_of_workers_and_of_the_driver_are_in_the_timeline():
    @aliquot.remote
    def train():
        with span("step", {"number": 3}), span("backward"):
            pass

    with span("epoch"):
        aliquot.get(train.remote())

    def spans():
        found = {event["name"]: event for event in aliquot.timeline() if event.get("cat") == "span"}
        return len(found) == 3 and found

    found = eventually(spans)
    assert found["step"]["args"] == {"number": "3"}
    assert found["epoch"]["ts"] <= found["step"]["ts"] <= found["backward"]["ts"]
