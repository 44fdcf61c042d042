import os
import re
import signal
from types import SimpleNamespace

import pytest

import aliquot
from aliquot import explain
from aliquot._client.queries import ask
from aliquot.exceptions import GetTimeoutError
from aliquot.util import placement_group, remove_placement_group
from tests.observe.work import Holder, echo, hold, inside, started
from tests.support import Gate, eventually

pytestmark = pytest.mark.usefixtures("job")

TOO_LARGE = (
    "needs 1 CPU and 3 GPUs, but no node has more than 2 GPUs. Ask for less, or add a node that has it."
)


def plain(text):
    """Without the pids, hosts and times, which differ from run to run."""
    return re.sub(r"for [\d.]+ s", "for a while", re.sub(r" \(pid \d+ on [^)]+\)", "", text))


def test_fragments_are_named_with_their_gpus_and_holders():
    _first, first = started(num_gpus=0.6, name="first")
    _second, second = started(num_gpus=0.6, name="second")

    assert explain(echo.options(num_gpus=0.6).remote()) == (
        "The task echo needs 0.6 of one GPU; 0.8 is free, but as 0.4 on GPU 0 and 0.4 on GPU 1, held by "
        f"the actor first (pid {first}) and the actor second (pid {second}). "
        "Shares of different GPUs do not add up: ask for 0.4, or end one of the holders."
    )


def test_a_get_that_times_out_carries_the_same_sentence():
    ref = echo.options(num_gpus=3).remote()

    with pytest.raises(GetTimeoutError) as caught:
        aliquot.get([echo.options(num_gpus=3).remote(), ref], timeout=0.05)

    assert explain(ref) == f"The task echo {TOO_LARGE}"
    assert str(caught.value).endswith(explain(ref))


def test_a_get_that_only_polls_asks_nobody():
    with pytest.raises(GetTimeoutError, match=r"explain\(ref\) says why"):
        aliquot.get(echo.options(num_gpus=3).remote(), timeout=0)


def test_the_warning_gives_the_same_reason(capfd):
    _ref = echo.options(num_gpus=3).remote()

    assert (
        eventually(lambda: capfd.readouterr().err) == f"aliquot: The task echo cannot start: it {TOO_LARGE}\n"
    )


def test_a_full_bundle_is_named_though_another_has_room():
    group = placement_group([{"GPU": 1}] * 2, name="pair")
    _first, pid = started(num_gpus=1, scheduling_strategy=inside(group, 0))

    assert explain(Holder.options(num_gpus=0.5, scheduling_strategy=inside(group, 0)).remote()) == (
        "The actor Holder needs 0.5 of one GPU in bundle 0 of the placement group pair, which is full; "
        f"none is free, with all held by the actor Holder (pid {pid}). "
        "End a holder, use another bundle, or create the group with larger bundles."
    )


def test_a_bundle_with_too_little_cpu_is_not_mistaken_for_room():
    group = placement_group([{"CPU": 0.5, "GPU": 1}, {"GPU": 1}], name="pair")
    _holder = started(num_gpus=1, scheduling_strategy=inside(group, 1))

    waiting = echo.options(num_gpus=0.5, scheduling_strategy=inside(group, -1)).remote()

    assert "in bundle 1 of the placement group pair, which is full" in explain(waiting)


def test_a_reservation_is_named_as_the_holder_of_its_idle_gpus():
    group = placement_group([{"GPU": 1}] * 2, name="pair")
    assert group.wait()

    assert "none is free, with all held by the placement group pair. A group keeps" in explain(
        echo.options(num_gpus=1).remote()
    )
    assert explain(group) == "The placement group pair is reserved."
    remove_placement_group(group)
    assert explain(group) == "The placement group pair was removed."


def test_an_unplaced_group_speaks_for_its_ready_and_for_the_work_inside():
    _actor, pid = started(num_gpus=1)
    group = placement_group([{"GPU": 1}] * 2, name="pair")
    holder = f"the actor Holder (pid {pid})"
    cause = f"needs 2 GPUs for its 2 bundles; only 1 of 2 is free, with the rest held by {holder}."

    assert explain(group).startswith(f"The placement group pair {cause} A group is reserved whole")
    assert explain(group.ready()) == explain(group)
    assert explain(
        echo.options(num_cpus=0, num_gpus=1, scheduling_strategy=inside(group)).remote()
    ).startswith(f"The task echo waits for its placement group pair, which {cause}")


@pytest.mark.parametrize(
    ("bundles", "strategy", "cause"),
    [
        (
            [{"GPU": 0.6}] * 3,
            "PACK",
            "needs 1.8 GPUs for its 3 bundles by PACK, which 1 node with 2 GPUs in all",
        ),
        ([{"CPU": 1}] * 2, "STRICT_SPREAD", "needs 2 nodes for STRICT_SPREAD, but can reach only 1"),
        (
            [{"CPU": 1}, {"disk": 1}],
            "PACK",
            "1 of the resource 'disk' for its bundle 1, but no node has any 'disk'",
        ),
    ],
)
def test_a_group_that_can_never_fit_says_what_is_missing(bundles, strategy, cause):
    assert cause in explain(placement_group(bundles, strategy))


def test_bundles_that_fit_only_one_at_a_time_are_told_apart_from_a_lack_of_room():
    _actor = started(num_gpus=0.6)

    assert "2 bundles, which fit one by one but not together by PACK; only 1.4 of 2 is free" in explain(
        placement_group([{"GPU": 0.6}] * 2)
    )


def test_a_label_that_no_node_has_is_shown_beside_those_that_exist():
    assert explain(echo.options(label_selector={"zone": "b"}).remote()) == (
        "The task echo needs a node with the labels {'zone': 'b'}, and no node has them (there is zone=a). "
        "Change the label selector, or add a node with such labels."
    )


def test_an_unfinished_argument_is_followed_to_the_far_end_of_its_chain():
    source = ref = echo.options(num_gpus=3, name="source").remote()
    for _ in range(3000):
        ref = echo.remote(ref)

    assert explain(echo.remote(value=source)) == (
        f"The task echo waits for its argument 'value', which comes from the task source, which {TOO_LARGE}"
    )
    assert "argument 0, which comes through 2,999 more calls from the task source" in explain(ref)
    assert explain(Holder.remote(source)) == (
        "The actor Holder waits for its constructor's argument 0, which comes from the task source, "
        f"which {TOO_LARGE}"
    )


def test_an_actors_call_keeps_its_place_behind_one_with_an_unfinished_argument():
    actor, _ = started()
    _earlier = actor.echo.remote(echo.options(num_gpus=3).remote())

    assert explain(actor.pid.remote()) == (
        "The call to Holder.pid keeps its place in order behind the call to Holder.echo, which waits for "
        f"its argument 0, which comes from the task echo, which {TOO_LARGE}"
    )


def test_a_busy_actor_is_named_with_the_call_that_it_is_in(occupy):
    actor, _ = started()
    assert plain(explain(actor)) == "The actor Holder is alive and idle."
    running = occupy(actor.hold)

    assert plain(explain(running)) == "The call to Holder.hold has been running for a while."
    assert plain(explain(actor.pid.remote())) == (
        "The call to Holder.pid waits for the actor Holder, which is busy with Holder.hold for a while. "
        "To run more calls at once, raise its max_concurrency, or add actors."
    )


def test_a_call_to_an_unplaced_actor_gives_the_actors_reason():
    actor = Holder.options(num_cpus=1, num_gpus=3).remote()

    assert (
        explain(actor.pid.remote()) == f"The call to Holder.pid waits for the actor Holder, which {TOO_LARGE}"
    )
    aliquot.kill(actor)
    assert explain(actor) == "The actor Holder is dead: kill() was called on it."


def test_running_tasks_are_named_by_what_they_run_now(occupy):
    aliquot.get([echo.remote() for _ in range(20)])
    _running = [occupy(hold.options(name=name)) for name in ("left", "right")]

    # With the same options, it could be sent ahead to a busy worker, and would then wait for that one.
    text = explain(echo.options(max_retries=0).remote())

    assert text.startswith("The task echo needs 1 CPU; none is free, with all held by the task ")
    assert sorted(re.findall(r"the task (\w+) \(pid", text)) == ["left", "right"]
    assert text.endswith("Its turn comes as running tasks end.")


def test_no_turn_is_promised_that_the_end_of_tasks_would_not_bring(occupy):
    _actors = [started(num_gpus=0.6) for _ in range(2)]
    _running = occupy(hold.options(num_gpus=0.4))

    assert explain(echo.options(num_gpus=0.5).remote()).endswith("end one, ask for less, or add a node.")


def test_a_node_that_is_still_starting_is_named_if_it_would_help():
    pytest.importorskip("highspy")
    from aliquot.autoscaler._config import Config, node_types_from
    from aliquot.autoscaler._loop import Autoscaler
    from aliquot.autoscaler._state import Instance

    queued = []  # An engine whose machines never get their turn.
    engine = SimpleNamespace(instances=queued.copy, launch=lambda id, kind: queued.append(Instance(id)))
    types = node_types_from({"large": {"resources": {"CPU": 8, "GPU": 4}, "max_workers": 1}})
    autoscaler = Autoscaler(Config("", None, {}, types, 60, 600), engine, ask)
    ref = echo.options(num_gpus=3).remote()

    eventually(lambda: autoscaler.tick() or "starting" in explain(ref))

    assert len(queued) == 1
    assert explain(ref).startswith(
        "The task echo waits for a node of type large, which is still starting: it needs 1 CPU and 3 GPUs"
    )
    assert "starting" not in explain(echo.options(num_gpus=5).remote())


def test_a_blocked_task_is_followed_to_the_child_that_it_starves():
    @aliquot.remote(num_gpus=2)
    def parent():
        return aliquot.get(echo.options(num_gpus=1).remote())

    ref = parent.options(name="parent").remote()

    text = eventually(lambda: "ancestor" in (text := plain(explain(ref))) and text)
    assert text.startswith(
        "The task parent has been running for a while, blocked on the task echo, which needs"
    )


def test_an_actor_that_waits_for_itself_is_called_a_deadlock():
    actor, _ = started()
    ref = actor.get_from.remote(actor)

    assert eventually(lambda: "blocked" in (text := plain(explain(ref))) and text).startswith(
        "The call to Holder.get_from has been running for a while, blocked on the call to Holder.pid, which "
        "waits for the actor Holder, which is busy with Holder.get_from for a while: a deadlock."
    )


def test_a_borrowed_reference_is_explained_by_its_caller_unless_that_is_stuck():
    @aliquot.remote(num_cpus=0)
    class Caller:
        def submit(self):
            return os.getpid(), echo.options(num_gpus=3).remote()

    caller = Caller.remote()
    pid, ref = aliquot.get(caller.submit.remote())
    assert explain(ref) == f"The task echo {TOO_LARGE}"

    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(GetTimeoutError, match="is with a caller that does not answer"):
        aliquot.get(ref, timeout=0.05)


def test_finished_references_streams_and_other_things(tmp_path):
    @aliquot.remote
    def items(entered):
        entered.open()
        yield Gate(tmp_path / "never").wait()

    ready, failed = aliquot.put(1), echo.options(num_gpus=3).remote()
    aliquot.cancel(failed)
    stream = items.options(name="items").remote(entered := Gate(tmp_path / "entered"))
    entered.wait()

    assert explain(ready) == f"{ready} is ready."
    assert explain(failed) == f"{failed} has failed: get() raises its error."
    assert plain(explain(stream)) == "The task items has been running for a while."
    with pytest.raises(TypeError, match="one reference, actor handle or placement group, not list"):
        explain([ready])
