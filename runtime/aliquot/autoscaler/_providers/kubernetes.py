"""Agents as Kubernetes pods. This needs only the rights to create, list and delete pods in one namespace."""

import copy
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from aliquot.autoscaler._document import Entry
from aliquot.autoscaler._providers import Provider, ProviderError
from aliquot.autoscaler._state import INSTANCE_LABEL, Instance, NodeType

CLUSTER_LABEL = "aliquot/cluster"

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_REQUEST_TIMEOUT_S = 20
# When a container runs out of memory, Kubernetes kills all of it. So the agent must act well before.
_MEMORY_THRESHOLD = {"name": "ALIQUOT_MEMORY_THRESHOLD", "value": "0.9"}

Json = dict[str, Any]


class KubernetesProvider(Provider):
    node_type_keys = ("pod",)

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        super().__init__(address, options)
        self._api, namespace = _connect(options["context"])
        self._namespace = options["namespace"] or namespace

    @classmethod
    def read_options(cls, section: Entry) -> Json:
        section.allow_only(("type", "image", "command", "namespace", "context", "token_secret"))
        optional = {key: section.get(key) for key in ("namespace", "context")}
        return {
            "image": section.get("image").text(),
            "command": section.get("command", ["aliquot"]).command(),
            "token_secret": section.get("token_secret", "aliquot-token").text(),
            **{key: None if entry.value is None else entry.text() for key, entry in optional.items()},
        }

    @classmethod
    def read_node_type(cls, section: Entry) -> Json:
        """Check the parts of the template that we add to. The API server checks the rest."""
        pod = section.get("pod", {})
        pod.allow_only(("metadata", "spec"))
        pod.get("metadata", {}).allow_only(("labels", "annotations"))
        pod.get("metadata", {}).get("labels", {}).mapping()
        spec = pod.get("spec", {})
        agent = next(iter(spec.get("containers", []).elements()), Entry({}))
        for ours in (spec.get("restartPolicy"), agent.get("command"), agent.get("args")):
            if ours.value is not None:
                ours.fail("the autoscaler sets this itself. Remove it; provider.command names the program.")
        for listed in (agent.get("env", []), agent.get("volumeMounts", []), spec.get("volumes", [])):
            for element in listed.elements():
                element.mapping()
        for kind in ("requests", "limits"):
            agent.get("resources", {}).get(kind, {}).entries()
        return {"pod": _without_nulls(pod.value)}

    def launch(self, instance_id: str, node_type: NodeType) -> None:
        body = self.pod(instance_id, node_type)
        self._call(self._api.create_namespaced_pod, body=body, field_validation="Strict")

    def instances(self) -> list[Instance]:
        pods = self._call(self._api.list_namespaced_pod, label_selector=f"{CLUSTER_LABEL}={self.cluster}")
        return [_instance_of(pod) for pod in pods["items"]]

    def terminate(self, instance_id: str) -> None:
        self._call(self._api.delete_namespaced_pod, name=f"{self.cluster}-{instance_id}", may_be_gone=True)

    def pod(self, instance_id: str, node_type: NodeType) -> Json:
        pod = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(node_type.options["pod"])}
        metadata, spec = pod.setdefault("metadata", {}), pod.setdefault("spec", {})
        metadata["name"] = f"{self.cluster}-{instance_id}"
        metadata.setdefault("labels", {}).update({CLUSTER_LABEL: self.cluster, INSTANCE_LABEL: instance_id})
        spec["restartPolicy"] = "Never"  # An agent that starts again is a new node.
        spec.setdefault("automountServiceAccountToken", False)
        spec["containers"] = spec.get("containers") or [{}]
        self._make_agent(spec["containers"][0], instance_id, node_type)
        _add_shared_memory(spec)
        return pod

    def _make_agent(self, container: Json, instance_id: str, node_type: NodeType) -> None:
        container.setdefault("name", "agent")
        container.setdefault("image", self.options["image"])
        container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
        container["command"] = self.options["command"]
        arguments = self.agent_arguments(instance_id, node_type)
        container["args"] = [*(text.replace("$", "$$") for text in arguments), "--host=$(POD_IP)"]
        token = {"secretKeyRef": {"name": self.options["token_secret"], "key": "token"}}
        variables = container.setdefault("env", [])
        if all(variable.get("name") != _MEMORY_THRESHOLD["name"] for variable in variables):
            variables.append(dict(_MEMORY_THRESHOLD))
        variables.extend(
            [
                {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
                {"name": "ALIQUOT_TOKEN", "valueFrom": token},
            ]
        )
        _add_resources(container.setdefault("resources", {}), node_type)

    def _call(self, method: Callable[..., Any], may_be_gone: bool = False, **arguments: Any) -> Json:
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        try:
            answer = method(namespace=self._namespace, _request_timeout=_REQUEST_TIMEOUT_S, **arguments)
        except ApiException as error:
            if may_be_gone and error.status == 404:
                return {}
            raise ProviderError(_refusal(error)) from None
        except HTTPError as error:
            raise ProviderError(f"the Kubernetes API server does not answer: {error}") from None
        except ValueError as error:  # Newer clients check a pod before they send it.
            raise ProviderError(" ".join(str(error).split())) from None
        return self._api.api_client.sanitize_for_serialization(answer)


def _connect(context: str | None) -> tuple[Any, str]:
    """The API, through the pod's service account or else the kubeconfig, and its default namespace."""
    try:
        from kubernetes import client, config
    except ImportError:
        raise ProviderError(
            "The kubernetes package is missing. Install aliquot's kubernetes extra."
        ) from None
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and not context and "KUBECONFIG" not in os.environ:
            config.load_incluster_config()
            return client.CoreV1Api(), _OWN_NAMESPACE.read_text().strip()
        file = os.environ.get("KUBECONFIG")
        api = client.CoreV1Api(config.new_client_from_config(file, context))
        contexts, current = config.list_kube_config_contexts(file)
    except config.ConfigException as error:
        raise ProviderError(f"No Kubernetes cluster is set up here: {error} Set KUBECONFIG.") from None
    chosen = next((entry for entry in contexts if entry["name"] == context), current)
    return api, chosen["context"].get("namespace", "default")


def _add_shared_memory(spec: Json) -> None:
    """A pod's own /dev/shm is 64 MB, which is too little for NCCL and for PyTorch's DataLoader."""
    agent = spec["containers"][0]
    mounted = {str(mount.get("mountPath")).rstrip("/") for mount in agent.get("volumeMounts", ())}
    if "/dev/shm" not in mounted and not spec.get("hostIPC"):
        agent.setdefault("volumeMounts", []).append({"name": "aliquot-shm", "mountPath": "/dev/shm"})
        spec.setdefault("volumes", []).append({"name": "aliquot-shm", "emptyDir": {"medium": "Memory"}})


def _add_resources(resources: Json, node_type: NodeType) -> None:
    requests, limits = resources.setdefault("requests", {}), resources.setdefault("limits", {})
    requests.setdefault("cpu", str(node_type.whole("CPU")))
    if node_type.memory_bytes:
        limits.setdefault("memory", str(node_type.memory_bytes))
    if node_type.whole("GPU") and not any("/gpu" in name or "/mig-" in name for name in limits):
        limits["nvidia.com/gpu"] = str(node_type.whole("GPU"))


def _instance_of(pod: Json) -> Instance:
    metadata, status = pod["metadata"], pod.get("status", {})
    deleted = "deletionTimestamp" in metadata
    agent = pod["spec"]["containers"][0]["name"]
    state: Json = next(
        (entry["state"] for entry in status.get("containerStatuses", ()) if entry["name"] == agent), {}
    )
    unscheduled = (entry for entry in status.get("conditions", ()) if entry["type"] == "PodScheduled")
    notes = (status, state.get("terminated", {}), state.get("waiting", {}), *unscheduled)
    note = next((note for note in notes if note.get("reason")), {"reason": "deleted" if deleted else ""})
    detail = ": ".join(filter(None, (note["reason"], " ".join(note.get("message", "").split())[-300:])))
    ended = deleted or "terminated" in state or status.get("phase") in ("Succeeded", "Failed")
    return Instance(metadata["labels"].get(INSTANCE_LABEL, metadata["name"]), ended, detail)


def _refusal(error: Any) -> str:
    try:
        return json.loads(error.body)["message"]
    except (TypeError, ValueError, KeyError):
        return f"the Kubernetes API server answered {error.status} {error.reason}."


def _without_nulls(value: Any) -> Any:
    """In a manifest, a key with no value is as good as absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
