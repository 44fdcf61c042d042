"""Recognise Ray's own cluster files, and say what their keys are called here."""

from collections.abc import Iterator, Mapping
from typing import Any

_HEAD = "not needed: start the head with `aliquot start --head`, and give its HOST:PORT as `address`"
_RESOURCES = "node_types.NAME.resources, such as {CPU: 16, GPU: 1, memory: 64GiB}"

_LAUNCHER = {
    "available_node_types": "node_types, with names in lower-case letters, digits and '-'",
    "available_node_types.*.resources": f"{_RESOURCES}; nothing is detected, so name them all",
    "available_node_types.*.min_workers": "node_types.NAME.min_workers",
    "available_node_types.*.max_workers": "node_types.NAME.max_workers, which is required",
    "available_node_types.*.labels": "node_types.NAME.labels",
    "available_node_types.*.node_config": "node_types.NAME.sbatch, .pod or .actor, by engine",
    "max_workers": "node_types.NAME.max_workers: each type has its own limit, and there is no total",
    "idle_timeout_minutes": "idle_timeout_s, in seconds",
    "provider": "provider.type: slurm, kubernetes, local, or ray to use the cluster that this file launches",
    "head_node_type": _HEAD,
    "head_start_ray_commands": _HEAD,
    "worker_start_ray_commands": "not needed: the autoscaler starts each agent",
    "docker": "provider.image, on Kubernetes",
    "setup_commands": "provider.setup, on Slurm",
    "worker_setup_commands": "provider.setup, on Slurm",
    "file_mounts": "working_dir or py_modules in the program's runtime_env",
    "auth": "not needed: aliquot starts no cloud machines, and logs in to none",
    "upscaling_speed": "not needed: the whole plan is launched at once",
}
_KUBERAY = {
    "metadata.namespace": "provider.namespace, with provider.type: kubernetes",
    "headGroupSpec": _HEAD,
    "workerGroupSpecs": "node_types",
    "workerGroupSpecs.*.groupName": "the NAME in node_types.NAME",
    "workerGroupSpecs.*.replicas": "node_types.NAME.min_workers, for nodes that must always be there",
    "workerGroupSpecs.*.minReplicas": "node_types.NAME.min_workers",
    "workerGroupSpecs.*.maxReplicas": "node_types.NAME.max_workers, which is required",
    "workerGroupSpecs.*.rayStartParams": _RESOURCES,
    "workerGroupSpecs.*.template": "node_types.NAME.pod, without command, args and restartPolicy",
    "workerGroupSpecs.*.template.spec.containers.*.image": "provider.image, an image that has aliquot",
    "workerGroupSpecs.*.template.spec.containers.*.resources": _RESOURCES,
    "enableInTreeAutoscaling": "not needed: `aliquot autoscale` is the autoscaler",
    "autoscalerOptions.idleTimeoutSeconds": "idle_timeout_s",
}
_CHART = {
    "image": "provider.image, an image that has aliquot, with provider.type: kubernetes",
    "head": _HEAD,
    "head.autoscalerOptions.idleTimeoutSeconds": "idle_timeout_s",
    "worker": "one of node_types; its tolerations, volumes and the like go in node_types.NAME.pod",
    "worker.minReplicas": "node_types.NAME.min_workers",
    "worker.maxReplicas": "node_types.NAME.max_workers, which is required",
    "worker.resources": _RESOURCES,
    "additionalWorkerGroups": "the other node_types",
}
_CLUSTER_SPECS = {"RayCluster": None, "RayJob": "rayClusterSpec", "RayService": "rayClusterConfig"}


def explain(document: Any) -> str | None:
    """What to tell a user who gave one of Ray's files, as the rest of a sentence; None for any other."""
    if not isinstance(document, Mapping) or "node_types" in document:
        return None
    if str(document.get("apiVersion")).startswith("ray.io/"):
        spec = document.get("spec")
        if inner := _CLUSTER_SPECS.get(str(document.get("kind"))):
            spec = next(_find(spec, [inner]), None)
        contents = {**(spec if isinstance(spec, Mapping) else {}), "metadata": document.get("metadata")}
        return _explained(f"a KubeRay {document.get('kind')} manifest", contents, _KUBERAY)
    if document.keys() & {"available_node_types", "cluster_name", "head_node_type"}:
        return _explained("a file for Ray's cluster launcher (`ray up`)", document, _LAUNCHER)
    if "head" in document and document.keys() & {"worker", "additionalWorkerGroups"}:
        return _explained("the values of KubeRay's Helm chart", document, _CHART)
    return None


def _explained(kind: str, contents: Mapping[Any, Any], keys: Mapping[str, str]) -> str:
    present = [path for path in keys if list(_find(contents, path.split(".")))] or list(keys)
    return "\n".join(
        [
            f"is {kind}, which aliquot does not run. Write a cluster config with `address`, `provider` "
            "and `node_types` instead. The keys of this file map as follows:",
            *(f"  {path} -> {keys[path]}" for path in present),
        ]
    )


def _find(value: Any, path: list[str]) -> Iterator[Any]:
    """The values at a path, in which "*" is any key or position."""
    if not path:
        yield value
    elif isinstance(value, Mapping | list):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            if path[0] in ("*", key):
                yield from _find(child, path[1:])
