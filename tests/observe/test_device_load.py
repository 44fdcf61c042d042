"""The agent's NVML is a stand-in here, which reads its cards from a file at each look."""

import os
import subprocess

from click.testing import CliRunner

import aliquot
from aliquot.cli import main
from aliquot.util import state
from tests.fake_nvml import GIB, FakeNvml, gpu, gpus
from tests.observe.work import runtime_elsewhere, started


def test_memory_is_set_beside_each_share_and_excess_and_strangers_are_marked(tmp_path):
    nvml = FakeNvml(tmp_path, gpus(2))

    with (
        runtime_elsewhere(nvml.environment | {"CUDA_VISIBLE_DEVICES": "0,1"}, num_cpus=2) as address,
        aliquot.init(address),
    ):
        (_modest, modest), (greedy_actor, greedy) = (
            started(num_gpus=0.5),
            started(num_gpus=0.25, name="greedy"),
        )
        child = aliquot.get(
            greedy_actor.__ray_call__.remote(lambda _: subprocess.Popen(["sleep", "600"]).pid)
        )
        first = [[modest, 40 * GIB], [greedy, 15 * GIB], [child, 15 * GIB]]
        second = [[os.getpid(), 3 * GIB], [modest, GIB]]
        nvml.show([gpu(0, used=70 * GIB, utilization=87, processes=first), gpu(1, processes=second)])

        shared, other = state.status()["nodes"][0]["gpus"]
        text = " ".join(CliRunner(env={"COLUMNS": "200"}).invoke(main, ["status"]).output.split())

    assert [(s["memory_used"], s["over_share"]) for s in shared["shares"]] == [
        (40 * GIB, False),
        (30 * GIB, True),
    ]
    assert [(process["pid"], process["ours"]) for process in other["others"]] == [
        (os.getpid(), False),
        (modest, True),
    ]
    assert "70 GiB/80 GiB 87% busy" in text
    assert f"actor greedy pid {greedy} 30 GiB of 20 GiB ! over its share" in text
    assert f"pid {os.getpid()} 3 GiB ! not started by aliquot" in text
    assert f"pid {modest} 1 GiB ! holds no share of it" in text
