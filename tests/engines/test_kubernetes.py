"""Run by .ci/engine-kubernetes. The autoscaler has only the rights that examples/kubernetes gives it."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

import aliquot
from aliquot.autoscaler.sdk import request_resources
from tests.engines.harness import PAIR, agent_of, eventually, grow_survive_and_shrink, output_of
from tests.support import is_running

pytestmark = pytest.mark.engine

MANIFESTS = Path(__file__).parents[2] / "examples/kubernetes"
COUNTING = Path(__file__).with_name("counting_program.py")
PROVIDER = {"type": "kubernetes", "image": "aliquot"}


class Namespace:
    def __init__(self, token):
        self.name = f"test-{secrets.token_hex(4)}"
        self.kubectl("create", "namespace", self.name)
        self.kubectl("label", "namespace", self.name, "pod-security.kubernetes.io/enforce=baseline")
        self.kubectl(
            "create", "secret", "generic", "aliquot-token", "--from-file=token=/dev/stdin", input=token
        )
        self.kubectl("apply", "-f", MANIFESTS / "rbac.yaml")
        eventually(lambda: "default" in self.kubectl("get", "serviceaccounts"))

    def kubectl(self, *arguments, **options):
        return output_of("kubectl", f"--namespace={self.name}", *arguments, **options)

    def pods(self):
        return self.kubectl("get", "pods", "--selector=aliquot/instance", "--output=name").split()

    def pod_of(self, instance):
        (pod,) = [name.removeprefix("pod/") for name in self.pods() if name.endswith(instance)]
        return pod

    def evict(self, instance):
        pod = self.pod_of(instance)
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
        url = f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction"
        self.kubectl("create", f"--raw={url}", "--filename=-", input=eviction)

    def login(self, path):
        config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
        config["users"][0]["user"]["token"] = self.kubectl("create", "token", "aliquot-autoscaler").strip()
        config["contexts"][0]["context"]["namespace"] = self.name
        path.write_text(yaml.safe_dump(config))
        return {"KUBECONFIG": str(path)}


@pytest.fixture
def namespace(token_file):
    token_file.touch(0o600)
    token_file.write_text(secrets.token_hex(32))
    namespace = Namespace(token_file.read_text())
    yield namespace
    namespace.kubectl("delete", "deployments,pods", "--all", "--force")


@pytest.fixture
def autoscale(namespace, cluster, tmp_path):
    login = namespace.login(tmp_path / "kubeconfig")
    return lambda node_types, **settings: cluster.autoscale(PROVIDER, node_types, login, **settings)


def test_a_program_gets_gpu_nodes_survives_losing_one_and_gives_them_back(namespace, autoscale):
    autoscale({"pair": PAIR})

    grow_survive_and_shrink([sys.executable], lambda: len(namespace.pods()))


@aliquot.remote(num_gpus=1, max_restarts=-1, max_task_retries=-1)
class Resident:
    def facts(self):
        return {
            "instance": aliquot.get_runtime_context().get_node_labels()["aliquot/instance"],
            "shm": shutil.disk_usage("/dev/shm").total,
            "threshold": os.environ["ALIQUOT_MEMORY_THRESHOLD"],
        }

    def large(self):
        return bytes(1 << 20)


def test_a_pod_has_room_in_dev_shm_and_when_evicted_hands_over_its_actor_and_objects(namespace, autoscale):
    autoscale({"pair": PAIR})
    actor = Resident.remote()
    result, before = actor.large.remote(), aliquot.get(actor.facts.remote())
    assert before["shm"] > 64 << 20 and before["threshold"] == "0.9"

    namespace.evict(before["instance"])

    eventually(lambda: aliquot.get(actor.facts.remote())["instance"] != before["instance"])
    eventually(lambda: not any(pod.endswith(before["instance"]) for pod in namespace.pods()))
    assert aliquot.get(result) == bytes(1 << 20)


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setenv("ALIQUOT_NODE_LEASE", "4")


def test_a_hung_agents_actor_is_gone_before_it_starts_in_another_pod(short_lease, autoscale, cluster):
    autoscale({"pair": PAIR})
    actor = Resident.remote()
    instance = aliquot.get(actor.facts.remote())["instance"]
    processes = agent_of(instance).children(recursive=True)
    (worker,) = [process for process in processes if "Resident" in " ".join(process.cmdline())]

    for process in processes:
        if "--block" in process.cmdline():  # Process 1, and the agent.
            process.suspend()

    eventually(lambda: instance not in cluster.instances())
    assert not is_running(worker.pid)  # Its frozen agent cannot reap it.
    assert aliquot.get(actor.facts.remote())["instance"] != instance


def test_a_quota_holds_nodes_back_only_until_it_is_raised(namespace, cluster, autoscale):
    namespace.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=2")
    eventually(lambda: "0/2" in namespace.kubectl("get", "quota"))
    autoscale({"pair": PAIR})
    request_resources(bundles=[{"GPU": 2}] * 2)
    cluster.wait_for_log("exceeded quota: gpus")
    assert len(namespace.pods()) == 1

    namespace.kubectl("delete", "quota", "gpus")

    eventually(lambda: len(cluster.instances()) == 2)


def cheap_types(**specs):
    return {
        name: {**PAIR, "max_workers": 1, "cost": 0.5, "pod": {"spec": spec}} for name, spec in specs.items()
    }


def test_types_whose_pods_are_refused_or_crash_are_reported_and_another_stands_in(
    namespace, cluster, autoscale
):
    crash = {"containers": [{"env": [{"name": "ALIQUOT_TLS_CA", "value": "x"}]}]}
    autoscale({**cheap_types(crash=crash, misspelt={"nodeSelecter": {"zone": "a"}}), "pair": PAIR})

    request_resources(bundles=[{"GPU": 2}] * 2)

    eventually(lambda: [instance.partition("-")[0] for instance in cluster.instances()] == ["pair"] * 2)
    assert re.search(r"crash are paused: .* ended before it joined \(Error", cluster.log.read_text())
    assert re.search("misspelt are paused: .*nodeSelecter", cluster.log.read_text())
    eventually(lambda: len(namespace.pods()) == 2)


def test_pods_that_never_start_are_reported_and_deleted_and_another_type_is_tried(
    namespace, cluster, autoscale
):
    stuck = cheap_types(
        nowhere={"nodeSelector": {"zone": "x"}}, absent={"containers": [{"image": "missing"}]}
    )
    autoscale({**stuck, "pair": PAIR}, start_timeout_s=3)

    request_resources(bundles=[{"GPU": 2}] * 2)

    cluster.wait_for_log("did not join in 3 s (Unschedulable: 0/2 nodes are available")
    cluster.wait_for_log("did not join in 3 s (ImagePullBackOff)")
    eventually(lambda: {pod.split("-")[-2] for pod in namespace.pods()} == {"pair"})


def test_the_autoscalers_account_has_no_other_rights(namespace):
    account = f"--as=system:serviceaccount:{namespace.name}:aliquot-autoscaler"

    for action in ("get secrets", "create pods --subresource=exec", "patch pods", "list pods -n default"):
        with pytest.raises(subprocess.CalledProcessError) as refused:
            namespace.kubectl("auth", "can-i", account, *action.split())

        assert refused.value.stdout.strip() == "no", action


def test_the_manifests_bring_up_a_cluster_that_scales_and_outlives_its_heads_pod(namespace):
    volume = {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": namespace.name},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "2Gi"},
            "hostPath": {"path": "/x"},
        },
    }
    files = [
        yaml.safe_dump(volume),
        *((MANIFESTS / name).read_text() for name in ("head.yaml", "autoscaler.yaml")),
    ]
    manifest = "\n---\n".join(files).replace("idle_timeout_s: 120", "idle_timeout_s: 0.5")
    namespace.kubectl(
        "label", "--overwrite", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted"
    )
    namespace.kubectl("apply", "--validate=strict", "--filename=-", input=manifest)

    assert run_beside_the_head("keep") == "1"
    pods = namespace.pods()
    namespace.kubectl("delete", "pods", "--selector=app=aliquot-head")

    assert run_beside_the_head("end") == "2"
    assert len(pods) == 1 and set(namespace.pods()) <= set(pods)
    eventually(lambda: not namespace.pods())


def run_beside_the_head(*arguments):
    """As `kubectl exec` would, once the head takes drivers."""

    def listening_head():
        heads = (p for p in psutil.process_iter(["cmdline"]) if "--head" in (p.info["cmdline"] or ()))
        inside = (head for head in heads if Path(head.exe()).name.startswith("python"))
        return next((p for p in inside if "is running" in Path(f"/proc/{p.pid}/fd/1").read_text()), None)

    head = eventually(listening_head)
    enter = ["nsenter", f"--target={head.pid}", "--net", "--uts", "--mount", "--pid", "env", "-i"]
    enter += [f"{name}={value}" for name, value in head.environ().items()]
    return output_of(*enter, sys.executable, COUNTING, *arguments).strip()
