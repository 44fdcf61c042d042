"""Run by .ci/engine-slurm."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import aliquot
from aliquot.autoscaler.sdk import request_resources
from tests.engines.harness import ALIQUOT, PAIR, eventually, grow_survive_and_shrink, output_of, running

pytestmark = pytest.mark.engine

SLURM = {"type": "slurm"}
RUN = [*ALIQUOT, "run", str(Path(__file__).with_name("allocation_program.py"))]


def jobs(*filters):
    return output_of("squeue", "--noheader", "--format=%i", *filters).split()


def agents():
    return [
        p for p in psutil.process_iter(["cmdline"]) if {"start", "--block"} <= set(p.info["cmdline"] or ())
    ]


@contextmanager
def another_job(*options):
    job = output_of("sbatch", "--parsable", "--output=/dev/null", *options, "--wrap=sleep 600").strip()
    eventually(lambda: job in jobs("--states=running"))
    yield job
    output_of("scancel", job)


@pytest.fixture(autouse=True)
def empty_queue():
    yield
    try:
        eventually(lambda: not jobs(), seconds=20)
    finally:
        output_of("scancel", "--me")  # Or the later tests would wait behind them.


def test_a_program_gets_gpu_nodes_survives_losing_one_and_gives_them_back(cluster):
    cluster.autoscale(SLURM, {"pair": PAIR})

    grow_survive_and_shrink([sys.executable], lambda: len(jobs()))


def test_a_queued_job_is_cancelled_with_its_demand_and_other_jobs_are_left_alone(cluster, tmp_path):
    squeue, calls = tmp_path / "squeue", tmp_path / "calls"
    squeue.write_text(f'#!/bin/sh\necho >>{calls}\nexec {shutil.which("squeue")} "$@"\n')
    squeue.chmod(0o755)
    with another_job("--nodes=3", "--gres=gpu:4") as other:
        began = time.monotonic()
        cluster.autoscale(SLURM, {"pair": PAIR}, {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
        request_resources(bundles=[{"GPU": 1}])
        cluster.wait_for_log("is PENDING, Resources")

        request_resources()

        eventually(lambda: jobs() == [other])
    assert 0 < len(calls.read_text()) <= 1 + (time.monotonic() - began) / 2


def test_a_refused_type_is_reported_and_another_stands_in(cluster):
    cluster.autoscale(SLURM, {"cheap": {**PAIR, "cost": 0.5, "sbatch": ["--partition=none"]}, "pair": PAIR})

    request_resources(bundles=[{"GPU": 1}])

    assert eventually(cluster.instances)[0].startswith("pair-")
    assert "invalid partition" in cluster.log.read_text()


def test_a_new_autoscaler_takes_over_the_jobs_of_the_old_one(cluster):
    first = cluster.autoscale(SLURM, {"pair": PAIR})
    request_resources(bundles=[{"GPU": 1}])
    eventually(cluster.instances)
    first.kill()
    (job,) = jobs()

    cluster.autoscale(SLURM, {"pair": PAIR})
    request_resources(bundles=[{"GPU": 2}] * 2)

    eventually(lambda: len(cluster.instances()) == 2)
    assert len(jobs()) == 2 and job in jobs()
    request_resources()
    eventually(lambda: not jobs())


@pytest.mark.parametrize(
    ("options", "cpus"),
    [
        ("--gres=gpu:2", 3),
        ("--ntasks-per-node=2 --cpus-per-task=1 --gpus-per-task=1", 6),
        ("--gres=gpu:a100:3 --ntasks-per-node=2", 6),
        ("--gpus=7 --mem=2G", 3),
    ],
)
def test_run_spans_a_batch_job_and_uses_only_its_cpus_and_gpus(tmp_path, options, cpus):
    script = f"scontrol -d show job $SLURM_JOB_ID >job; {shlex.join(RUN)} >result"
    with another_job("--nodes=3", "--gres=gpu:1"):
        job = output_of(
            "sbatch", "--parsable", "-N3", *options.split(), "--wrap", script, cwd=tmp_path
        ).strip()
        eventually(lambda: job not in jobs())
    assert (tmp_path / f"slurm-{job}.out").read_text() == ""

    result = json.loads((tmp_path / "result").read_text())

    assert result == {"cpus": cpus, "places": allocated_gpus((tmp_path / "job").read_text())}
    assert all(gpu != "0" for _, gpu in result["places"])


def test_a_batch_script_on_one_node_has_the_cpus_and_memory_of_all_its_tasks(tmp_path):
    program = (
        "import ray; ray.init(); print(*map(ray.cluster_resources().get, ('CPU', 'object_store_memory')))"
    )
    run = shlex.join([*ALIQUOT, "run", "-c", program])
    options = ["-N1", "--ntasks=2", "--cpus-per-task=1", "--mem-per-cpu=1000", "--output=result"]

    output_of("sbatch", *options, f"--wrap={run}; srun -n1 {run}", cwd=tmp_path)
    eventually(lambda: not jobs())

    script, task = ([*map(float, line.split())] for line in (tmp_path / "result").read_text().splitlines())
    assert (script[0], task[0]) == (2, 1)
    assert script[1] == pytest.approx(2 * task[1], rel=0.01)


def test_a_warning_signal_leaves_every_node_and_actor_to_save_the_state(tmp_path):
    result = tmp_path / "result"
    script = f"--wrap=exec {shlex.join(RUN)} after-a-warning"
    job = output_of("sbatch", "--parsable", "-N2", "--gres=gpu:1", f"--output={result}", script).strip()
    eventually(lambda: result.exists() and "ready" in result.read_text())

    output_of("scancel", "--signal=USR1", "--full", job)
    eventually(lambda: not jobs())

    assert json.loads(result.read_text().removeprefix("ready"))["places"] == [["node1", "0"], ["node2", "0"]]


def test_a_cancelled_jobs_node_hands_over_its_objects(cluster):
    cluster.autoscale(SLURM, {"pair": PAIR}, idle_timeout_s=60)
    result = aliquot.remote(max_retries=0)(lambda: bytes(1 << 20)).remote()
    aliquot.wait([result], fetch_local=False)

    output_of("scancel", *jobs())

    eventually(lambda: not cluster.instances())
    assert aliquot.get(result) == bytes(1 << 20)


def test_parts_of_gpus_are_refused_across_nodes_and_explained_on_one():
    several = subprocess.run(["salloc", "-N2", "--gres=shard:1", *RUN], capture_output=True, text=True)
    one = subprocess.run(["srun", "--gres=shard:1", *RUN], capture_output=True, text=True, check=True)

    assert several.returncode == 1 and "this job has parts of GPUs (--gres=shard)" in several.stderr
    assert "this job has part of a GPU" in one.stderr and len(json.loads(one.stdout)["places"]) == 1


def allocated_gpus(details):
    places = []
    for nodes, first, last in re.findall(r" Nodes=(\S+) .*\(IDX:(\d)-?(\d?)\)", details):
        for node in output_of("scontrol", "show", "hostnames", nodes).split():
            places += [[node, str(gpu)] for gpu in range(int(first), int(last or first) + 1)]
    return places


def test_run_from_a_login_node_uses_none_of_it_and_leaves_the_allocation_clean():
    script = f"{shlex.join(RUN)} && squeue --steps --noheader"

    output = output_of("salloc", "--nodes=2", "--gres=gpu:1", "sh", "-c", script)

    assert json.loads(output) == {"cpus": 2, "places": [["node1", "0"], ["node2", "0"]]}


def test_run_in_an_interactive_step_spans_the_job():
    srun = shlex.join(["srun", "--nodes=2", "--gres=gpu:1", "--pty", *RUN])

    output = output_of("script", "--quiet", "--return", "--command", srun, "/dev/null", input="")

    assert json.loads(output[output.index("{") :]) == {"cpus": 2, "places": [["node1", "0"], ["node2", "0"]]}


def test_each_task_of_srun_keeps_to_its_own_share():
    output = output_of("srun", "--nodes=2", "--gres=gpu:1", *RUN)

    assert sorted(json.loads(line)["places"] for line in output.splitlines()) == [
        [["node1", "0"]],
        [["node2", "0"]],
    ]


def test_killing_run_ends_the_agents_on_every_node():
    program = "import os, time; print(os.getppid(), flush=True); time.sleep(600)"
    script = f"{shlex.join([*ALIQUOT, 'run', '-c', program])}; read line"
    with running("salloc", "-N2", "sh", "-c", script, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        run = psutil.Process(int(job.stdout.readline()))
        assert agents()

        run.kill()

        eventually(lambda: not agents(), seconds=15)
        job.communicate("\n")  # salloc can hang if a signal reaches it just as its command ends.
        assert job.returncode == 0
