import codecs
import re

import pytest

from aliquot._core import WHOLE
from aliquot.autoscaler._config import load_config
from aliquot.autoscaler._document import ConfigError

CONFIG = """\
address: head:7100
provider:
  type: slurm
node_types:
  gpu:
    resources:
      CPU: 16
      GPU: 4
      memory: 64GiB
    cost: 2.5
    max_workers: 8
    labels: {zone: east}
    sbatch:
      - --partition=gpu
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "cluster.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


def test_a_config_gives_its_node_types_in_ledger_units(load):
    config = load(CONFIG)

    (kind,) = config.node_types
    assert kind.resources == {"CPU": 16 * WHOLE, "GPU": 4 * WHOLE, "memory": 64 * 2**30 * WHOLE}
    assert (kind.cost, kind.min_workers, kind.max_workers, kind.labels) == (2.5, 0, 8, {"zone": "east"})
    assert (config.address, config.idle_timeout_s) == ("head:7100", 60)


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + CONFIG.encode(),
        CONFIG.encode("utf-16"),
        "---\n# Ours.\nversion: 1\n" + CONFIG,
        CONFIG.replace("64GiB", "6.8719476736e10"),
        CONFIG.replace("64GiB", "64Gi"),
        CONFIG.replace("CPU: 16", "CPU: 016"),
        CONFIG.replace("    cost: 2.5\n", "    <<: {cost: 2.5, max_workers: 1}\n"),
        re.sub(r": ([\d.]+)\n", r': "\1"\n', "version: 1\n" + CONFIG.replace("64GiB", str(64 * 2**30))),
        CONFIG + "---\n",
    ],
    ids=["crlf", "bom", "utf-16", "header", "exponent", "suffix", "leading-zero", "merge", "quoted", "end"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, content):
    assert load(content) == load(CONFIG)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (
            "    cost: 2.5",
            "    gpu_memory: 80",
            "line 10: node_types.gpu.gpu_memory: gpu_memory is 80, which is only",
        ),
        ("memory: 64GiB", "gpu_memory: 80GiB", "line 9: node_types.gpu.resources.gpu_memory: the size of"),
        (
            "      GPU: 4\n      memory:",
            "    gpu_memory:",
            "line 8: node_types.gpu.gpu_memory: this is the size of",
        ),
        ("head:7100", "head", "line 1: address: give the head's HOST:PORT"),
        ("address", "adress", "line 1: adress: unknown key. Did you mean 'address'?"),
        ("address", "version: 2\naddress", "line 1: version: this aliquot reads version 1, not 2"),
        ("slurm", "slrum", "line 3: provider.type: there is no provider 'slrum'. Did you mean 'slurm'?"),
        ("slurm", "slurm\n  image: x", "line 4: provider.image: unknown key"),
        ("slurm", "kubernetes", "line 2: provider.image: some text is required"),
        ("slurm", "local", "line 13: node_types.gpu.sbatch: unknown key"),
        ("  gpu:", "  A_100:", "line 5: node_types.A_100: it names pods and jobs"),
        ("      CPU: 16\n", "", "line 6: node_types.gpu.resources.CPU: a number above 0 is required"),
        ("GPU: 4", "gpus: 4", "line 8: node_types.gpu.resources.gpus: this would be a custom resource"),
        ("GPU: 4", "GPU: 0.5", "line 8: node_types.gpu.resources.GPU: expected a whole number"),
        ("GPU: 4", "TPU: -1", "line 8: node_types.gpu.resources.TPU: "),
        ("64GiB", "lots", "line 9: node_types.gpu.resources.memory: expected bytes or a size"),
        ("2.5", "2,5", "line 10: node_types.gpu.cost: expected a number above 0, not '2,5'"),
        ("2.5", "'nan'", "line 10: node_types.gpu.cost: expected a number above 0, not 'nan'"),
        ("GPU: 4", "GPU: '0.5'", "line 8: node_types.gpu.resources.GPU: expected a whole number"),
        ("node_types", "---\nnode_types", "line 5: a second YAML document begins here"),
        ("cost: 2.5", "min_workers: 9", "line 10: node_types.gpu.min_workers: 9 is more than max_workers"),
        ("cost: 2.5", "max_workers: 1", "line 11: node_types.gpu.max_workers: this key is also on line 10"),
        ("    max_workers: 8\n", "", "line 5: node_types.gpu.max_workers: a whole number"),
        ("max_workers: 8", "max_workers: yes", "line 11: node_types.gpu.max_workers: expected a whole"),
        ("east", "no", "line 12: node_types.gpu.labels.zone: expected text"),
        ("east", "far east", "line 12: node_types.gpu.labels.zone: The label 'zone'"),
        ("--partition=gpu", "-p gpu", "line 14: node_types.gpu.sbatch[0]: write a long option"),
        ("--partition=gpu", "--nodes=2", "line 14: node_types.gpu.sbatch[0]: the autoscaler could not"),
        ("    cost", "\tcost", "line 10: not valid YAML"),
        ("2.5", "!!python/name:os.system", "line 10: not valid YAML"),
        ("{zone: east}", "&loop {zone: *loop}", "line 12: an alias repeats"),
    ],
)
def test_a_mistake_is_reported_with_its_key_and_line(load, right, wrong, message):
    with pytest.raises(ConfigError) as raised:
        load(CONFIG.replace(right, wrong))

    assert f"cluster.yaml, {message}" in str(raised.value)


@pytest.mark.parametrize(
    ("content", "message"), [("# Later.\n", "is empty"), (b"\x89PNG\0", "is not text"), ("- a", "a mapping")]
)
def test_a_file_that_is_no_config_is_refused(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


WORKERS = "workerGroupSpecs: [{maxReplicas: 4, template: {spec: {containers: [{image: ray}]}}}]"


@pytest.mark.parametrize(
    ("content", "kind", "keys"),
    [
        (
            "cluster_name: a\nidle_timeout_minutes: 5\navailable_node_types: {ray.gpu: {max_workers: 2}}",
            "a file for Ray's cluster launcher",
            ["available_node_types", "available_node_types.*.max_workers", "idle_timeout_minutes"],
        ),
        (
            "kind: ConfigMap\n---\napiVersion: ray.io/v1\nkind: RayCluster\nspec: {headGroupSpec: {}}",
            "a KubeRay RayCluster manifest",
            ["headGroupSpec"],
        ),
        (
            f"apiVersion: ray.io/v1\nkind: RayJob\nspec:\n  rayClusterSpec:\n    {WORKERS}",
            "a KubeRay RayJob manifest",
            [
                f"workerGroupSpecs{rest}"
                for rest in ("", ".*.maxReplicas", ".*.template", ".*.template.spec.containers.*.image")
            ],
        ),
        (
            "head: {}\nworker: {minReplicas: 1}",
            "the values of KubeRay's",
            ["head", "worker", "worker.minReplicas"],
        ),
    ],
    ids=["launcher", "cluster", "job", "chart"],
)
def test_one_of_rays_files_is_named_with_what_its_keys_are_called_here(load, content, kind, keys):
    with pytest.raises(ConfigError, match=f"cluster.yaml is {kind}") as raised:
        load(content)

    assert re.findall(r"(\S+) -> \S", str(raised.value)) == keys
