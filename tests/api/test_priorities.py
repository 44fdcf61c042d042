import asyncio
import os
import sys
import time

import pytest

import aliquot
from aliquot.util.placement_group import placement_group

pytestmark = pytest.mark.usefixtures("runtime")
EVERY_GPU = {"num_gpus": 4, "num_cpus": 0}


def wait_for(path):
    while not path.exists():
        time.sleep(0.005)


def until_preempted():
    while aliquot.get_runtime_context().preemption_deadline is None:
        time.sleep(0.005)


@aliquot.remote(priority=1, **EVERY_GPU)
def urgent():
    return "urgent"


def test_waiting_tasks_start_in_order_of_priority(tmp_path):
    @aliquot.remote(num_cpus=4)
    def note(name):
        (tmp_path / "began").touch()
        wait_for(tmp_path / "go")
        return time.monotonic(), name

    refs = [note.remote("first")]
    wait_for(tmp_path / "began")
    refs += [note.options(priority=priority).remote(priority) for priority in (-3, 1, 7)]
    assert "behind the task note, which has priority 7" in aliquot.explain(refs[1])
    (tmp_path / "go").touch()

    assert [name for _, name in sorted(aliquot.get(refs))] == ["first", 7, 1, -3]


@pytest.mark.parametrize(
    ("reaction", "grace_period", "result"),
    [("finishes", 60, "first run"), ("exits", 60, "second run"), ("ignores it", 0.05, "second run")],
)
def test_a_preempted_task_needs_no_retry(tmp_path, reaction, grace_period, result):
    @aliquot.remote(preemptible=True, grace_period=grace_period, max_retries=0, **EVERY_GPU)
    def background():
        if (tmp_path / "began").exists():
            return "second run"
        (tmp_path / "began").touch()
        until_preempted()
        if reaction == "exits":
            sys.exit()
        time.sleep(600 * (reaction == "ignores it"))
        return "first run"

    low = background.remote()
    wait_for(tmp_path / "began")

    assert aliquot.get([urgent.remote(), low], timeout=30) == ["urgent", result]


@pytest.mark.parametrize("kind", ["plain", "threaded", "async"])
def test_a_preempted_actor_finishes_its_calls_saves_its_state_and_serves_the_rest_later(tmp_path, kind):
    class Counter:
        def __init__(self, saved):
            self.saved = saved
            self.count = int(self.saved.read_text()) if self.saved.exists() else 0

        def add(self):
            (tmp_path / "began").touch()
            if not aliquot.get_runtime_context().was_current_actor_reconstructed:
                until_preempted()
            return self._count()

        def _count(self):
            self.count += 1
            return os.getpid()

        def total(self):
            return self.count

        def __ray_shutdown__(self):
            self.saved.write_text(str(self.count))

    class AsyncCounter(Counter):
        async def add(self):
            await asyncio.to_thread(super().add)
            return os.getpid()

    options = {"max_concurrency": 2 if kind == "threaded" else 1, "preemptible": True, "grace_period": 60}
    cls = aliquot.remote(AsyncCounter if kind == "async" else Counter).options(**options, **EVERY_GPU)
    counter = cls.remote(aliquot.put(tmp_path / "count"))
    calls = [counter.add.remote() for _ in range(4)]
    wait_for(tmp_path / "began")

    assert aliquot.get(urgent.remote(), timeout=30) == "urgent"
    assert len(set(aliquot.get(calls, timeout=30))) == 2
    assert aliquot.get(counter.total.remote()) == 4
    aliquot.kill(counter)


def test_a_preempted_group_comes_back_with_an_actor_that_is_not_preemptible_itself():
    @aliquot.remote(num_gpus=1, num_cpus=0)
    class Member:
        def __init__(self, words):
            self.words = words

        def describe(self):
            return self.words, aliquot.get_runtime_context().was_current_actor_reconstructed

    group = placement_group([{"GPU": 1}] * 2, preemptible=True)
    member = Member.options(placement_group=group).remote(aliquot.put("kept"))
    assert aliquot.get(member.describe.remote()) == ("kept", False)

    assert aliquot.get(urgent.remote(), timeout=30) == "urgent"

    assert aliquot.get(member.describe.remote(), timeout=30) == ("kept", True)
    aliquot.util.remove_placement_group(group)


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"priority": 1.5}, TypeError, "whole number"),
        ({"priority": True}, TypeError, "whole number"),
        ({"priority": 2**70}, ValueError, "higher goes first"),
        ({"preemptible": "yes"}, TypeError, "True or False"),
        ({"preemptible": True, "grace_period": float("nan")}, ValueError, "seconds"),
        ({"preemptible": True, "grace_period": "5s"}, TypeError, "number of seconds"),
        ({"grace_period": 5}, ValueError, "preemptible=True"),
    ],
)
def test_wrong_options_are_refused_for_tasks_and_groups_alike(options, error, complaint):
    with pytest.raises(error, match=complaint):
        urgent.options(**options).remote()
    with pytest.raises(error, match=complaint):
        placement_group([{"CPU": 1}], **options)
