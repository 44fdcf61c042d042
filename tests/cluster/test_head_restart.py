import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import aliquot
from aliquot.cluster_utils import Cluster
from aliquot.exceptions import RayError
from aliquot.util import kv, placement_group, placement_group_table
from aliquot.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.cluster.machines import ALIQUOT
from tests.support import Gate, eventually, is_running

HEAD = "10.99.0.1:7379"

with_short_lease = pytest.mark.parametrize("cluster", [{"node_lease": 3}], indirect=True)


@aliquot.remote(num_gpus=0.6, num_cpus=0)
class Counter:
    count = 0

    def add(self):
        self.count += 1
        return os.getpid(), aliquot.get_gpu_ids(), self.count


@aliquot.remote(max_retries=0)
def held_open(started, release):
    started.open()
    release.wait()
    return "finished"


def restart_head(cluster, meanwhile=lambda: None, **options):
    cluster.remove_node(cluster.head_node, allow_graceful=False)
    meanwhile()
    cluster.add_node(**{"num_cpus": 0, **options})


def test_a_restarted_head_keeps_actors_groups_values_and_waiting_work(cluster, tmp_path):
    cluster.add_node(num_cpus=1, num_gpus=2)
    group = placement_group([{"GPU": 1}])
    placed = Counter.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0)).remote()
    named = Counter.options(name="named").remote()
    before = aliquot.get([placed.add.remote(), named.add.remote()])
    table, free = placement_group_table(group), aliquot.available_resources().get("GPU")
    waiting = Counter.remote()
    kv.put(b"step", b"7")
    boxed = aliquot.get(
        named.__ray_call__.remote(lambda _: [aliquot.put("small"), aliquot.put(bytes(1 << 20))])
    )
    started, release = Gate(tmp_path / "started"), Gate(tmp_path / "release")
    running, queued = held_open.remote(started, release), held_open.remote(started, release)
    started.wait()
    during = []

    restart_head(cluster, lambda: during.extend(aliquot.get([placed.add.remote(), named.add.remote()])))
    release.open()

    assert during == [(pid, gpus, 2) for pid, gpus, _ in before]
    assert aliquot.get(aliquot.get_actor("named").add.remote()) == (*before[1][:2], 3)
    assert aliquot.get([running, queued]) == ["finished"] * 2
    assert aliquot.get(boxed) == ["small", bytes(1 << 20)]
    assert kv.get(b"step") == b"7"
    assert placement_group_table(group) == table
    assert aliquot.available_resources().get("GPU") == free
    aliquot.kill(named)
    assert aliquot.get(waiting.add.remote())[1:] == (before[1][1], 1)
    cluster.wait_for_nodes()


@pytest.mark.slow
def test_what_dies_while_the_head_is_away_is_restarted_by_the_next(cluster):
    doomed = cluster.add_node(num_gpus=1)
    on_doomed = Counter.options(max_restarts=1, max_task_retries=1).remote()
    aliquot.get(on_doomed.add.remote())
    cluster.add_node(num_gpus=2)
    killed = Counter.options(max_restarts=1, max_task_retries=1).remote()
    pid = aliquot.get(killed.add.remote())[0]

    restart_head(cluster, lambda: (os.kill(pid, 9), cluster.remove_node(doomed, allow_graceful=False)))

    assert [each[2] for each in aliquot.get([killed.add.remote(), on_doomed.add.remote()])] == [1, 1]
    cluster.wait_for_nodes()


@pytest.mark.slow
def test_the_gpu_of_a_head_that_runs_work_is_free_again_only_after_its_worker_is_gone(tmp_path):
    aliquot.shutdown()
    with Cluster(initialize_head=True, connect=True, head_node_args={"num_gpus": 1}) as cluster:
        lasting = Counter.options(name="lasting", namespace="lab", lifetime="detached", max_restarts=1)
        pid = aliquot.get(lasting.remote().add.remote())[0]

        restart_head(cluster, aliquot.shutdown, num_cpus=1, num_gpus=1)
        cluster.connect(namespace="lab")

        rival = aliquot.get_actor("lasting").__ray_call__.remote(
            lambda _: psutil.pid_exists(pid) and is_running(pid)
        )
        assert not aliquot.get(rival)


@pytest.mark.slow
@with_short_lease
def test_without_a_head_workers_end_with_their_lease_and_the_node_joins_the_next(cluster):
    node = cluster.add_node(num_gpus=1)
    counter = Counter.remote()
    pid = aliquot.get(counter.add.remote())[0]

    cluster.remove_node(cluster.head_node, allow_graceful=False)

    eventually(lambda: not is_running(pid))
    with pytest.raises(RayError, match="agent is lost"):
        aliquot.get(aliquot.remote(lambda: 1).remote())
    aliquot.shutdown()
    cluster.add_node(num_cpus=0)
    cluster.connect()
    assert aliquot.get(Counter.remote().add.remote())[2] == 1
    assert node.remaining_processes_alive()
    assert aliquot.cluster_resources()["GPU"] == 1


@pytest.mark.slow
@with_short_lease
def test_a_frozen_agent_loses_its_workers_and_joins_again_when_it_wakes(cluster):
    node = cluster.add_node(num_gpus=1)
    counter = Counter.options(max_restarts=1, max_task_retries=1).remote()
    pid = aliquot.get(counter.add.remote())[0]

    os.kill(node.pid, signal.SIGSTOP)
    try:
        eventually(lambda: "GPU" not in aliquot.cluster_resources())
        assert not is_running(pid)
    finally:
        os.kill(node.pid, signal.SIGCONT)

    assert aliquot.get(counter.add.remote())[2] == 1
    assert aliquot.cluster_resources()["GPU"] == 1
    assert node.node_id not in [each["NodeID"] for each in aliquot.nodes() if each["Alive"]]


@pytest.mark.slow
def test_a_submitted_job_goes_on_with_its_code_and_its_log_across_a_head_that_an_engine_replaces(here, there):
    head_flags = "--head", "--host=10.99.0.1", "--num-cpus=0", f"--journal={here.folder}/journal"
    head = here.start_agent(*head_flags)
    (here.folder / "job").mkdir()
    (here.folder / "job/word").write_text("shipped")
    (here.folder / "job/main.py").write_text(
        "import aliquot\n"
        "aliquot.init()\n"
        "print('before', flush=True)\n"
        "print(aliquot.get(aliquot.remote(lambda: open('word').read()).remote()))\n"
    )
    submit = "job", "submit", "--no-wait", "--submission-id=long", f"--working-dir={here.folder}/job"
    here.check(*ALIQUOT, *submit, "--", sys.executable, "main.py")
    eventually(lambda: "before" in here.check(*ALIQUOT, "job", "logs", "long"))

    head.terminate()
    assert head.wait() == 0
    here.start_agent(*head_flags)
    there.start_agent("--address", HEAD)

    eventually(lambda: "SUCCEEDED" in here.check(*ALIQUOT, "job", "status", "long").upper())
    log = here.check(*ALIQUOT, "job", "logs", "long")
    assert "before\n" in log and "shipped\n" in log
    here.check(*ALIQUOT, "stop")
    eventually(lambda: not here.processes() and not there.processes())
    assert not (here.folder / "journal").exists()


@pytest.mark.slow
def test_a_head_that_was_given_a_journal_leaves_the_work_on_its_own_machine_running(here):
    head_flags = "--head", "--num-gpus=1", f"--journal={here.folder}/journal"
    head = here.start_agent(*head_flags)
    source = """
        import os, aliquot
        aliquot.init(address="auto")
        actor = aliquot.remote(num_gpus=1)(type("Resident", (), {"pid": lambda self: os.getpid()})).remote()
        pid = aliquot.get(actor.pid.remote())
        print(flush=True)
        input()
        print(aliquot.get([actor.pid.remote(), aliquot.remote(lambda: 1).remote()]) == [pid, 1])
        print(len(aliquot.nodes()), "GPU" in aliquot.available_resources())
    """
    driver = here.spawn(*here.script(source))
    driver.stdout.readline()

    head.kill()
    head.wait()
    here.start_agent(*head_flags)

    assert driver.communicate("\n", timeout=60)[0] == "True\n1 False\n"
    here.check(*ALIQUOT, "stop")
    eventually(lambda: not here.processes())


@pytest.mark.slow
def test_a_head_whose_journal_another_has_taken_stops_leading(here):
    journal = here.folder / "journal"
    head = here.start_agent("--head", f"--journal={journal}")
    refused = here.run(*ALIQUOT, "start", "--head", "--port=7400", f"--journal={journal}")
    assert "Another head is using the journal" in refused.stderr

    (journal / "epoch").write_text("a later head's, whose lock the file system let through")

    assert head.wait(30) == 1
    assert "another head has taken over" in head.stderr.read()


@pytest.mark.slow
def test_a_break_in_the_network_that_is_shorter_than_the_lease_loses_nothing(here, there):
    here.start_agent("--head", "--host=10.99.0.1", "--num-cpus=0", "--node-lease=15")
    there.start_agent("--address", HEAD)
    source = """
        import os, aliquot
        aliquot.init(address="auto")
        actor = aliquot.remote(num_cpus=1)(type("Resident", (), {"pid": lambda self: os.getpid()})).remote()
        pid = aliquot.get(actor.pid.remote())
        print(flush=True)
        input()
        print(aliquot.get([actor.pid.remote(), aliquot.remote(lambda: 1).remote()]) == [pid, 1])
    """
    driver = here.spawn(*here.script(source))
    driver.stdout.readline()

    there.check("ip", "link", "set", "wire", "down")
    time.sleep(5)  # Long enough for the node to give up its connection for beats.
    there.check("ip", "link", "set", "wire", "up")

    assert driver.communicate("\n", timeout=60)[0] == "True\n"


@pytest.mark.slow
def test_a_colocated_rl_job_gives_the_same_result_with_its_head_killed_five_times():
    benchmark = Path(__file__).parents[2] / "benchmarks/head_restart.py"
    done = subprocess.run(
        [sys.executable, benchmark, "training", "--steps=40"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_front_that_outlives_its_head_is_neither_doubled_nor_silently_changed(here):
    head_flags = "--head", "--num-gpus=1", f"--journal={here.folder}/journal"
    head = here.start_agent(*head_flags)
    head.kill()
    head.wait()

    refused = here.run(*ALIQUOT, "start", *head_flags, "--port=7400")
    assert refused.returncode == 1 and "was at 127.0.0.1:7379, and its node still runs" in refused.stderr
    assert "keeps its resources" in here.run(*ALIQUOT, "start", *head_flags, "--num-gpus=2").stderr


@pytest.mark.slow
def test_a_report_that_is_long_on_its_way_is_sent_only_once(here, there):
    head_flags = "--head", "--host=10.99.0.1", "--num-cpus=0", "--node-lease=30"
    head = here.start_agent(*head_flags)
    there.start_agent("--address", HEAD)
    source = """
        import threading, aliquot
        from aliquot.util import kv
        aliquot.init(address="auto")
        print(flush=True)
        input()
        threading.Timer(1, print, kwargs={"flush": True}).start()
        kv.put(b"weights", bytes(4 << 20))
        print("stored")
    """
    driver = there.spawn(*there.script(source))
    driver.stdout.readline()
    slow_link = "tc qdisc add dev wire root tbf rate 20mbit burst 64k latency 20ms"
    if there.run(*slow_link.split()).returncode:
        pytest.skip("a link cannot be slowed here")

    head.kill()
    head.wait()
    print(file=driver.stdin, flush=True)
    driver.stdout.readline()
    here.start_agent(*head_flags)

    assert driver.communicate(timeout=60)[0] == "stored\n"
