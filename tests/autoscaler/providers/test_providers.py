"""What each provider sends to its engine. tests/engines has the real ones."""

import contextlib
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml

from aliquot.autoscaler._config import load_config
from aliquot.autoscaler._providers import ProviderError, kubernetes, slurm
from aliquot.autoscaler._state import Instance

AWKWARD = 'a\'b "$(HOME)"; `c`'
GPUS = {"resources": {"CPU": 8, "GPU": 2, "memory": "1GiB", AWKWARD: 1}, "max_workers": 1}


def make(tmp_path, provider, **node_type):
    config = {"address": "head:7379", "provider": provider, "node_types": {"gpu": {**GPUS, **node_type}}}
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))
    loaded = load_config(tmp_path / "cluster.yaml")
    return loaded.provider(loaded.address, loaded.provider_options), loaded.node_types[0]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)

    def define(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    define("sbatch", 'echo "$@" >options; env >environment; cat >script; echo "7;cluster"')
    return define


def test_a_job_asks_for_its_node_and_passes_names_on_as_text(tmp_path, command, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    echo = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    provider, kind = make(tmp_path, {"type": "slurm", "command": echo}, sbatch=["--partition=gpu"])

    provider.launch("gpu-1", kind)

    assert (
        (tmp_path / "options")
        .read_text()
        .endswith("--cpus-per-task=8 --gres=gpu:2 --mem=1024M --partition=gpu\n")
    )
    inherited = {line.partition("=")[0] for line in (tmp_path / "environment").read_text().splitlines()}
    assert not inherited & {"SLURM_CPUS_PER_TASK", "CUDA_VISIBLE_DEVICES"}
    assert f"--resources={json.dumps({AWKWARD: 1.0})}" in json.loads(
        subprocess.check_output(["bash", "script"])
    )


def test_a_users_own_way_of_asking_for_gpus_replaces_ours(tmp_path, command):
    provider, kind = make(tmp_path, {"type": "slurm"}, sbatch=["--gpus=a100:2"])

    provider.launch("gpu-1", kind)

    assert "--gres" not in (tmp_path / "options").read_text()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(slurm, "time", clock)
    return clock


@pytest.mark.parametrize("answers", [True, False])
def test_squeue_is_asked_ever_more_rarely_until_something_happens(
    tmp_path, command, clock, monkeypatch, answers
):
    provider, kind = make(tmp_path, {"type": "slurm"})
    asked = []

    def run(name, *arguments, **options):
        if name == "squeue":
            asked.append(clock.now)
            if not answers:
                raise ProviderError("Socket timed out")
        return "7"

    monkeypatch.setattr(slurm, "slurm", run)

    for clock.now in range(200):
        if clock.now == 190:
            provider.launch("gpu-1", kind)
        with contextlib.nullcontext() if answers else pytest.raises(ProviderError):
            provider.instances()

    assert asked[:9] == [0, 2, 6, 14, 30, 62, 122, 182, 190]


def test_a_job_is_listed_as_soon_as_it_is_submitted(tmp_path, command, clock):
    provider, kind = make(tmp_path, {"type": "slurm"})
    command("squeue", "true")
    assert provider.instances() == []

    provider.launch("gpu-1", kind)

    assert provider.instances() == [Instance("gpu-1", detail="job 7 is submitted")]


def test_only_this_clusters_jobs_are_listed_and_an_ended_one_until_it_is_cleared(tmp_path, command, clock):
    provider, kind = make(tmp_path, {"type": "slurm"})
    provider.launch("gpu-1", kind)
    jobs = [
        f"7|TIMEOUT|TimeLimit|{provider.cluster}-gpu-1",
        "8|RUNNING|None|aliquot-0-gpu-2",
        "9|PENDING|None|a|b",
    ]
    command("squeue", "\n".join(f"echo '{job}'" for job in jobs))
    command("scancel", 'echo "$@" >cancelled')

    assert provider.instances() == [Instance("gpu-1", ended=True, detail="job 7 is TIMEOUT, TimeLimit")]
    provider.terminate("gpu-1")
    clock.now += 2
    assert provider.instances() == []
    assert (tmp_path / "cancelled").read_text() == "--quiet 7\n"


def test_a_slurm_that_does_not_answer_is_an_error_and_not_an_empty_list(tmp_path, command):
    provider, _ = make(tmp_path, {"type": "slurm"})
    command("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")

    with pytest.raises(ProviderError, match="Unable to contact"):
        provider.instances()


@pytest.fixture
def pod(tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes, "_connect", lambda context: (None, "default"))

    def pod(**node_type):
        provider, kind = make(tmp_path, {"type": "kubernetes", "image": "ours"}, **node_type)
        return provider.pod("gpu-1", kind)["spec"]

    return pod


def test_a_pod_asks_for_its_node_and_has_the_token_only_by_reference(pod):
    spec = pod()

    (agent,) = spec["containers"]
    assert agent["resources"] == {
        "requests": {"cpu": "8"},
        "limits": {"memory": str(2**30), "nvidia.com/gpu": "2"},
    }
    assert agent["env"][-1]["valueFrom"] == {"secretKeyRef": {"name": "aliquot-token", "key": "token"}}
    assert "$$(HOME)" in " ".join(agent["args"])
    assert spec["automountServiceAccountToken"] is False


def test_a_pod_gets_shared_memory_and_headroom_unless_its_template_has_its_own(pod):
    threshold = {"name": "ALIQUOT_MEMORY_THRESHOLD", "value": "0.8"}
    own = {"env": [threshold], "volumeMounts": [{"name": "mine", "mountPath": "/dev/shm/"}]}

    usual, given = pod(), pod(pod={"spec": {"containers": [own]}})

    assert usual["volumes"] == [{"name": "aliquot-shm", "emptyDir": {"medium": "Memory"}}]
    assert usual["containers"][0]["volumeMounts"] == [{"name": "aliquot-shm", "mountPath": "/dev/shm"}]
    assert {**threshold, "value": "0.9"} in usual["containers"][0]["env"]
    assert "volumes" not in given and given["containers"][0]["volumeMounts"] == own["volumeMounts"]
    assert [each for each in given["containers"][0]["env"] if each["name"] == threshold["name"]] == [
        threshold
    ]


def test_a_pod_keeps_what_its_template_says(pod):
    first = {"image": "mine", "env": None, "resources": {"limits": {"amd.com/gpu": 2}}}

    spec = pod(pod={"spec": {"nodeSelector": {"zone": "a"}, "containers": [first, {"name": "sidecar"}]}})

    agent, sidecar = spec["containers"]
    assert (agent["image"], spec["nodeSelector"], sidecar) == ("mine", {"zone": "a"}, {"name": "sidecar"})
    assert "nvidia.com/gpu" not in agent["resources"]["limits"]


@pytest.mark.parametrize(
    ("metadata", "status", "ended", "detail"),
    [
        ({}, {"phase": "Running"}, False, ""),
        ({"deletionTimestamp": "now"}, {"phase": "Running"}, True, "deleted"),
        (
            {},
            {"phase": "Failed", "reason": "Evicted", "message": "Low on\ndisk"},
            True,
            "Evicted: Low on disk",
        ),
        (
            {},
            {"containerStatuses": [{"name": "agent", "state": {"terminated": {"reason": "OOMKilled"}}}]},
            True,
            "OOMKilled",
        ),
        ({}, {"containerStatuses": [{"name": "sidecar", "state": {"terminated": {}}}]}, False, ""),
    ],
)
def test_a_pod_has_ended_when_its_agent_has(metadata, status, ended, detail):
    labelled = {"name": "pod", "labels": {"aliquot/instance": "gpu-1"}, **metadata}
    pod = {"metadata": labelled, "spec": {"containers": [{"name": "agent"}]}, "status": status}

    assert kubernetes._instance_of(pod) == Instance("gpu-1", ended, detail)
