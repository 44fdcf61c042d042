"""A stand-in for the kubelet: two nodes of four pretend GPUs, whose pods are plain processes.

Each pod gets one of the network namespaces that .ci/engine-kubernetes made, and its own /run, /var/lib and
/dev/shm. Its command is process 1. Every image is this machine's file system, except one named "missing",
which cannot be pulled.
"""

import base64
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from kubernetes import client, config

NODES = {node: [f"GPU-{node}-{index}" for index in range(4)] for node in ("node1", "node2")}
ADDRESSES = {f"pod{number}": f"192.0.2.1{number}" for number in range(1, 9)}
ENGINE_DIR = Path(os.environ["ENGINE_DIR"])
ENTER = """
hostname "$1"
mount --bind "$0/run" /run
mount --bind "$0/lib" /var/lib
mount -t tmpfs -o "size=$2" shm /dev/shm
shift 2
exec "$@"
"""


@dataclass
class Running:
    process: subprocess.Popen
    network: str
    gpus: list[str]
    log: Path


class Kubelet:
    def __init__(self):
        config.load_kube_config()
        self.api = client.CoreV1Api()
        self.running = {}
        self.networks = list(ADDRESSES)  # The least recently used first, so that a new pod has a new address.
        for name, gpus in NODES.items():
            amounts = {"cpu": "16", "memory": "64Gi", "pods": "16", "nvidia.com/gpu": str(len(gpus))}
            self.api.create_node(
                {"metadata": {"name": name}, "status": {"capacity": amounts, "allocatable": amounts}}
            )

    def sync(self):
        pods = {pod.metadata.uid: pod for pod in self.api.list_pod_for_all_namespaces().items}
        for uid in self.running.keys() - pods.keys():
            self.running.pop(uid).process.kill()
        for uid, pod in pods.items():
            with suppress(client.ApiException):  # It changed or went meanwhile; the next round sees that.
                if pod.spec.node_name:
                    self.sync_pod(pod, self.running.get(uid))

    def sync_pod(self, pod, running):
        status = running and running.process.poll()
        alive = running and status is None
        if pod.metadata.deletion_timestamp and alive:
            with suppress(psutil.NoSuchProcess):
                for first in psutil.Process(running.process.pid).children():
                    first.send_signal(signal.SIGTERM)
        elif pod.metadata.deletion_timestamp:
            self.api.delete_namespaced_pod(pod.metadata.name, pod.metadata.namespace, grace_period_seconds=0)
        elif running and not alive and pod.spec.restart_policy == "Always":
            self.running[pod.metadata.uid] = self.start(pod, running.network)
        elif running and not alive and pod.status.phase == "Running":
            message = running.log.read_text()[-500:] if status else ""
            ended = {
                "exitCode": abs(status),
                "reason": "Error" if status else "Completed",
                "message": message,
            }
            self.report(pod, "Failed" if status else "Succeeded", {"terminated": ended})
        elif pod.status.phase == "Pending" and pod.spec.containers[0].image == "missing":
            self.report(pod, "Pending", {"waiting": {"reason": "ImagePullBackOff"}})
        elif pod.status.phase == "Pending":
            running = self.running[pod.metadata.uid] = running or self.start(pod)
            self.report(pod, "Running", {"running": {}}, podIP=ADDRESSES[running.network])

    def report(self, pod, phase, state, **more):
        container = pod.spec.containers[0]
        state = {"running": None, "waiting": None, **state}
        entry = {"name": container.name, "state": state, "image": container.image, "imageID": ""}
        status = {"phase": phase, "containerStatuses": [{**entry, "ready": False, "restartCount": 0}], **more}
        self.api.patch_namespaced_pod_status(pod.metadata.name, pod.metadata.namespace, {"status": status})

    def start(self, pod, network=None):
        container = pod.spec.containers[0]
        others = [each for each in self.running.values() if each.process.poll() is None]
        network = network or next(
            name for name in self.networks if all(name != each.network for each in others)
        )
        self.networks.sort(key=network.__eq__)
        free = [gpu for gpu in NODES[pod.spec.node_name] if all(gpu not in each.gpus for each in others)]
        gpus = free[: int((container.resources.limits or {}).get("nvidia.com/gpu", 0))]
        variables = {entry.name: self.value_of(entry, pod, network) for entry in container.env or ()}
        words = [expand(word, variables) for word in [*container.command, *(container.args or ())]]
        root = Path(tempfile.mkdtemp(dir=ENGINE_DIR))
        shm_size = self.write_volumes(pod, root)
        self.publish_services(pod, ADDRESSES[network])
        log = ENGINE_DIR / f"{pod.metadata.name}.log"
        namespaces = ["nsenter", f"--net=/run/netns/{network}", "unshare", "--uts", "--mount"]
        namespaces += ["--pid", "--kill-child", "--mount-proc"]
        with log.open("w") as output:
            process = subprocess.Popen(
                [*namespaces, "sh", "-ec", ENTER, root, pod.metadata.name, shm_size, *words],
                env={**base_environment(root), **variables, "CUDA_VISIBLE_DEVICES": ",".join(gpus)},
                stdout=output,
                stderr=output,
            )
        return Running(process, network, gpus, log)

    def value_of(self, entry, pod, network):
        if entry.value_from is None:
            return entry.value
        if reference := entry.value_from.secret_key_ref:
            secret = self.api.read_namespaced_secret(reference.name, pod.metadata.namespace)
            return base64.b64decode(secret.data[reference.key]).decode()
        assert entry.value_from.field_ref.field_path == "status.podIP"
        return ADDRESSES[network]

    def write_volumes(self, pod, root):
        """Return the size of /dev/shm."""
        shm_size = "64m"
        (root / "run").mkdir()
        (root / "lib").mkdir()
        volumes, namespace = (
            {volume.name: volume for volume in pod.spec.volumes or ()},
            pod.metadata.namespace,
        )
        for mount in pod.spec.containers[0].volume_mounts or ():
            if source := volumes[mount.name].empty_dir:
                assert (mount.mount_path, source.medium) == ("/dev/shm", "Memory")
                shm_size = "50%"
                continue
            if source := volumes[mount.name].persistent_volume_claim:
                lasting = ENGINE_DIR / f"{namespace}-{source.claim_name}"
                lasting.mkdir(exist_ok=True)
                (root / mount.mount_path.removeprefix("/var/")).symlink_to(lasting)
                continue
            if source := volumes[mount.name].config_map:
                files = self.api.read_namespaced_config_map(source.name, namespace).data
            else:
                files = self.account_files(pod.spec.service_account_name, namespace)
            folder = root / mount.mount_path.removeprefix("/var").lstrip("/")
            folder.mkdir(parents=True)
            for name, text in files.items():
                (folder / name).write_text(text)
        return shm_size

    def account_files(self, account, namespace):
        issued = self.api.create_namespaced_service_account_token(
            account, namespace, {"spec": {"audiences": []}}
        )
        authority = (ENGINE_DIR / "certs/apiserver.crt").read_text()
        return {"token": issued.status.token, "namespace": namespace, "ca.crt": authority}

    def publish_services(self, pod, address):
        for service in self.api.list_namespaced_service(pod.metadata.namespace).items:
            if service.spec.selector and service.spec.selector.items() <= pod.metadata.labels.items():
                with open(ENGINE_DIR / "hosts", "r+") as hosts:  # In place, as it is mounted.
                    others = [line for line in hosts if line.split()[1:] != [service.metadata.name]]
                    hosts.seek(0)
                    hosts.write("".join([*others, f"{address} {service.metadata.name}\n"]))


def base_environment(home):
    """What the image and Kubernetes itself would set."""
    program = home / "aliquot"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m aliquot "$@"\n')
    program.chmod(0o755)
    return {
        "HOME": str(home),
        "PATH": f"{home}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "KUBERNETES_SERVICE_HOST": os.environ["ENGINE_HEAD_HOST"],
        "KUBERNETES_SERVICE_PORT": "6443",
    }


def expand(word, variables):
    return re.sub(
        r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", word
    )


if __name__ == "__main__":
    kubelet = Kubelet()
    while True:
        kubelet.sync()
        time.sleep(0.15)
