"""Cluster files that earlier releases read. They are never edited: a new version gets new samples."""

from pathlib import Path

import pytest

from aliquot._core import WHOLE
from aliquot.autoscaler._config import load_config

SAMPLES = Path(__file__).parent / "samples" / "version-1"


def test_version_1_gives_every_value_of_a_node_type():
    config = load_config(SAMPLES / "slurm.yaml")

    (kind,) = config.node_types
    amounts = {name: units / WHOLE for name, units in kind.resources.items()}
    assert amounts == {"CPU": 32, "GPU": 4, "memory": 200 * 2**30, "object_store_memory": 1e9, "licence": 0.5}
    assert (kind.cost, kind.min_workers, kind.max_workers, kind.labels) == (2.5, 1, 8, {"zone": "east"})
    assert (config.address, config.idle_timeout_s, config.start_timeout_s) == ("login1:7379", 90, 3600)


@pytest.mark.parametrize(
    ("engine", "provider", "node_type"),
    [
        ("local", {"gpus": ["1", "2"]}, {}),
        (
            "ray",
            {"address": "ray-head:6379", "command": ["aliquot"]},
            {"actor": {"accelerator_type": "A100"}},
        ),
        (
            "slurm",
            {"setup": ["module load cuda"], "sbatch": ["--account=vision", "--time=8:00:00"]},
            {"sbatch": ["--partition=gpu"]},
        ),
        (
            "kubernetes",
            {"image": "trainer:3", "namespace": "research", "context": "lab", "token_secret": "token"},
            {"pod": {"metadata": {"labels": {"team": "vision"}}, "spec": {"nodeSelector": {"pool": "gpu"}}}},
        ),
    ],
)
def test_version_1_gives_each_engines_options(engine, provider, node_type):
    config = load_config(SAMPLES / f"{engine}.yaml")

    assert {key: config.provider_options[key] for key in provider} == provider
    assert config.node_types[0].options == node_type
