"""The runtime's state as Prometheus metrics. `aliquot dashboard` serves them, and so can a program:

prometheus_client.REGISTRY.register(Collector())
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from aliquot.exceptions import RayError
from aliquot.util import state

try:
    from prometheus_client import registry
    from prometheus_client.core import GaugeMetricFamily
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Metrics need an extra: pip install 'aliquot[metrics]'") from error

__all__ = ["Collector"]

_NODE = ("node", "node_id")
_GPU = (*_NODE, "gpu")
_GAUGES = {
    "up": ("1 if the runtime answered.", ()),
    "nodes": ("Nodes in the runtime.", ()),
    "resource_capacity": ("What a node offers.", (*_NODE, "resource")),
    "resource_available": ("What is neither granted nor reserved.", (*_NODE, "resource")),
    "gpu_share": ("The part of a GPU that is held, reserved but idle, or free.", (*_GPU, "state")),
    "gpu_memory_used_bytes": ("GPU memory in use, by NVML.", _GPU),
    "gpu_memory_capacity_bytes": ("GPU memory, by NVML.", _GPU),
    "gpu_utilization_ratio": ("How busy a GPU is, by NVML.", _GPU),
    "gpu_holders_over_share": ("Holders that use more of a GPU's memory than their share.", _GPU),
    "gpu_processes_without_share": ("Processes on a GPU that hold no share of it.", _GPU),
    "object_store_bytes": ("The object store's capacity, and what is used or spilled.", (*_NODE, "kind")),
    "waiting": ("Tasks, actors and placement groups that wait for resources.", ("kind",)),
    "actors": ("Actors that are not dead.", ("state",)),
    "placement_groups": ("Placement groups that are not removed.", ("state",)),
    "autoscaler_nodes_starting": ("Nodes that were launched and have yet to join.", ()),
}
_STATES = {
    "actors": ("DEPENDENCIES_UNREADY", "PENDING_CREATION", "ALIVE", "RESTARTING"),
    "groups": ("PENDING", "CREATED", "RESCHEDULING"),
}

Sample = tuple[str, tuple[str, ...], float | None]


class Collector(registry.Collector):
    """Reads the runtime at each scrape, and costs nothing in between. `address` is as in `util.state`."""

    def __init__(self, address: str | None = None) -> None:
        self._address = address

    def describe(self) -> list[GaugeMetricFamily]:
        return list(_families().values())

    def collect(self) -> list[GaugeMetricFamily]:
        try:
            samples = list(_samples(self._read_status()))
        except (ConnectionError, TimeoutError, RayError):
            samples = [("up", (), 0)]
        families = _families()
        for name, labels, value in samples:
            if value is not None:
                families[name].add_metric(labels, value)
        return [family for family in families.values() if family.samples]

    def _read_status(self) -> Mapping[str, Any]:
        return state.status(self._address)


def _families() -> dict[str, GaugeMetricFamily]:
    return {
        name: GaugeMetricFamily(f"aliquot_{name}", meaning, labels=labels)
        for name, (meaning, labels) in _GAUGES.items()
    }


def _samples(status: Mapping[str, Any]) -> Iterator[Sample]:
    counts = status["counts"]
    yield "up", (), 1
    yield "nodes", (), len(status["nodes"])
    yield "autoscaler_nodes_starting", (), status["autoscaler"] and len(status["autoscaler"]["starting"])
    yield from (("waiting", (kind,), count) for kind, count in counts["waiting"].items())
    for name, key in (("actors", "actors"), ("placement_groups", "groups")):
        yield from ((name, (each,), counts[key].get(each, 0)) for each in _STATES[key])
    for node in status["nodes"]:
        where = node["name"], node["node_id"]
        for resource, total in node["total"].items():
            if not resource.startswith("node:"):
                yield "resource_capacity", (*where, resource), total
                yield "resource_available", (*where, resource), node["available"].get(resource, 0)
        for kind, size in (node["object_store"] or {}).items():
            yield "object_store_bytes", (*where, kind), size
        for gpu in node["gpus"]:
            yield from _gpu_samples(gpu, (*where, gpu["id"]))


def _gpu_samples(gpu: Mapping[str, Any], where: tuple[str, ...]) -> Iterator[Sample]:
    reserved = sum(share["share"] for share in gpu["shares"] if share["kind"] == "reserved")
    for name, part in {"held": 1 - gpu["free"] - reserved, "reserved": reserved, "free": gpu["free"]}.items():
        yield "gpu_share", (*where, name), abs(round(part, 4))
    if gpu["memory_total"] is not None:
        yield "gpu_memory_used_bytes", where, gpu["memory_used"]
        yield "gpu_memory_capacity_bytes", where, gpu["memory_total"]
        yield "gpu_utilization_ratio", where, gpu["utilization"] and gpu["utilization"] / 100
        yield "gpu_holders_over_share", where, len({s["worker_id"] for s in gpu["shares"] if s["over_share"]})
        yield "gpu_processes_without_share", where, len(gpu["others"])
