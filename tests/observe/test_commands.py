import json
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

import aliquot
from aliquot._client.queries import ask
from aliquot._wire import queries
from aliquot.cli import main
from aliquot.util import placement_group
from tests.observe.work import Holder, echo, inside, runtime_elsewhere, started
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("job")


@pytest.fixture
def run(address):
    def run(*arguments, code=0):
        if aliquot.is_initialized():
            ask(queries.Barrier())
        result = CliRunner(env={"COLUMNS": "200"}).invoke(
            main, [*arguments, "--address", address], catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return result.output

    return run


def words(text):
    return " ".join(text.split())


def test_status_draws_the_map_what_waits_and_the_plan(run):
    group = placement_group([{"GPU": 0.75}], name="pair")
    _actor, pid = started(num_gpus=0.5, name="learner", scheduling_strategy=inside(group))
    _refs = [echo.options(num_gpus=2).remote() for _ in range(3)]
    ask(
        queries.ReportPlan(
            {"launch": {}, "starting": [], "draining": [], "reasons": ["No type can hold it."]}
        )
    )

    text = words(run("status"))

    assert (
        f"GPU 0 {'█' * 10}{'▒' * 5}{'·' * 5} 0.25 free 0.5 actor learner pid {pid} group pair, bundle 0 "
        f"0.25 reserved, idle group pair, bundle 0 GPU 1 {'·' * 20} free Waiting task echo x 3"
    ) in text
    assert "needs 2 GPUs; only 1.25 of 2 is free, with the rest held by the placement group pair" in text
    assert "Autoscaler No type can hold it." in text
    assert json.loads(run("status", "--json"))["version"] == 1


def test_names_stay_text_in_a_terminal(run):
    _actor = started(num_gpus=1, name="[red]{0}\x1b[2J\n")

    for command in (["status"], ["list", "actors"], ["explain", "Holder"]):
        assert "[red]{0}\\x1b[2J\\n" in run(*command)


def test_a_terminal_without_unicode_gets_the_map_in_ascii(address):
    _actor = started(num_gpus=0.5, name="名")

    result = CliRunner(charset="ascii").invoke(main, ["status", "--address", address])

    assert f"{'#' * 10}{'.' * 10} 0.5 free 0.5 actor \\u540d" in words(result.output)


def test_explain_takes_an_id_a_repr_a_name_or_nothing(run):
    assert run("explain") == "Nothing is waiting or running.\n"
    ref, actor = echo.options(num_gpus=3).remote(), Holder.options(num_gpus=3).remote()

    for subject in (ref.hex(), repr(ref), "echo"):
        assert run("explain", subject) == f"{aliquot.explain(ref)}\n"
    assert run("explain", repr(actor)) == f"{aliquot.explain(actor)}\n"
    assert run("explain") == f"{aliquot.explain(actor)}\n{aliquot.explain(ref)}\n"
    assert "Did you mean 'echo'?" in run("explain", "ecko", code=1)
    assert "names nothing that waits" in run("explain", "0123456789abcdef")


def test_list_prints_a_line_for_each_row(run):
    group = placement_group([{"GPU": 1}] * 2, name="listed")
    actor, pid = started(num_gpus=0.5, scheduling_strategy=inside(group))
    _shared = aliquot.put([aliquot.put(1)])

    assert words(run("list", "actors", "-f", "state=alive")).endswith(f"{pid} 0:0.5 0")
    assert words(run("list", "groups", "-f", "name = listed")).endswith("listed CREATED PACK 2 x GPU=1")
    assert "Holder.pid FINISHED" in words(run("list", "tasks", "-f", f"worker_pid={pid}"))
    assert "CPU=2 GPU=2" in run("list", "nodes")
    assert "INLINE" in run("list", "objects")
    assert json.loads(run("list", "actors", "--json"))[0]["actor_id"] == actor._actor_id.hex()
    assert "is not FIELD=VALUE" in run("list", "tasks", "-f", "running", code=2)


def test_an_actor_without_a_process_is_listed_without_a_pid(run):
    _unplaced = Holder.options(num_gpus=3).remote()

    (row,) = [line for line in run("list", "actors").splitlines() if "PENDING_CREATION" in line]
    assert words(row).endswith("PENDING_CREATION - - - 0")


def test_logs_and_timeline_show_an_actor_that_has_ended(run, tmp_path):
    actor, pid = started(name="talker")
    aliquot.get(actor.say.remote("last words"))
    aliquot.shutdown()

    assert run("logs", "talker") == run("logs", str(pid)) == f"(Holder pid={pid}) last words\n"
    assert "No recent output is from 'nobody'" in run("logs", "nobody")
    run("timeline", str(tmp_path / "trace.json"))
    assert "Holder.say" in {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())}
    assert "No such file" in run("timeline", str(tmp_path / "absent" / "trace.json"), code=1)


def test_a_watcher_starts_no_process_and_ends_plainly_with_the_runtime():
    with runtime_elsewhere(num_cpus=1) as address:
        agent = psutil.Process(int(address.split("-")[2]))
        command = [sys.executable, "-m", "aliquot", "status", "--watch", "--json", "--address", address]
        watcher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        readings = [json.loads(watcher.stdout.readline()) for _ in range(2)]

        assert [reading["nodes"][0]["total"]["CPU"] for reading in readings] == [1, 1]
        eventually(lambda: len(agent.children()) == 1)  # The owner's fork server.

    assert watcher.communicate()[1] == "Error: The runtime has ended.\n"
