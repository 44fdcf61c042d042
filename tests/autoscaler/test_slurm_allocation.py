"""Jobs that have part of a GPU. tests/engines spans real allocations."""

import os

import pytest

from aliquot.autoscaler import slurm_allocation


@pytest.mark.parametrize("gres", ["shard:2(2/4,0/4)", "nic:1,mps:a100:50(IDX:0)"])
def test_a_job_with_parts_of_gpus_on_several_nodes_is_refused(monkeypatch, gres):
    answers = {"sinfo": "a a\nb b\n", "scontrol": f"JobId=1\n     Nodes=a,b CPU_IDs=0 Mem=0 GRES={gres}\n"}
    monkeypatch.setattr(slurm_allocation, "slurm", lambda name, *arguments: answers[name])
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a,b"})

    with (
        pytest.raises(SystemExit, match=r"parts of GPUs \(--gres=(shard|mps)\)"),
        slurm_allocation.span_allocation(),
    ):
        pass


@pytest.mark.parametrize(
    ("variable", "warnings"),
    [("SLURM_SHARDS_ON_NODE", 1), ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 1), ("OTHER", 0)],
)
def test_on_one_node_it_runs_and_is_told_what_a_gpu_means(monkeypatch, capsys, variable, warnings):
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "1", variable: "50"})

    with slurm_allocation.span_allocation() as variables:
        assert variables == {}

    assert capsys.readouterr().err.count("this job has part of a GPU") == warnings
