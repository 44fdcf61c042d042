"""The runtime's state, and what programs record with `util.metrics`, as Prometheus metrics.

`aliquot dashboard` serves them, and so can a program:

    prometheus_client.REGISTRY.register(Collector())
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any

from aliquot._observe import recording
from aliquot._observe.observer import Observer, observing
from aliquot._observe.status import read_status
from aliquot._wire import queries
from aliquot.exceptions import RayError

try:
    from prometheus_client import registry
    from prometheus_client.core import GaugeMetricFamily, Metric
    from prometheus_client.utils import floatToGoString
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Metrics need an extra: pip install 'aliquot[metrics]'") from error

__all__ = ["Collector"]

_PATIENCE_SECONDS = 4.0  # Prometheus gives up on a scrape after 10, unless it is told otherwise.
_NODE = ("node", "node_id")
_GPU = (*_NODE, "gpu")
_GAUGES = {
    "up": ("1 if the runtime answered.", ()),
    "nodes": ("Nodes in the runtime.", ()),
    "head_restarts": ("How often the cluster's head has been started again.", ()),
    "node_draining": ("1 while a node is being drained, and gets no new work.", _NODE),
    "resource_capacity": ("What a node offers.", (*_NODE, "resource")),
    "resource_available": ("What is neither granted nor reserved.", (*_NODE, "resource")),
    "gpu_share": ("The part of a GPU that is held, reserved but idle, or free.", (*_GPU, "state")),
    "gpu_memory_used_bytes": ("GPU memory in use, by NVML.", _GPU),
    "gpu_memory_capacity_bytes": ("GPU memory, by NVML.", _GPU),
    "gpu_utilization_ratio": ("How busy a GPU is, by NVML.", _GPU),
    "gpu_holders_over_share": ("Holders that use more of a GPU's memory than their share.", _GPU),
    "gpu_processes_without_share": ("Processes on a GPU that hold no share of it.", _GPU),
    "gpu_healthy": ("0 once a GPU has failed, and gets no work.", _GPU),
    "gpu_holder_memory_bytes": (
        "What the holders of one name use of a GPU's memory, and their budget.",
        (*_GPU, "holder", "kind"),
    ),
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

_Reading = tuple[str, tuple[str, ...], float | None]


class Collector(registry.Collector):
    """Reads the runtime at each scrape, and costs nothing in between.

    Args:
        address: Which runtime, as in `util.state`.
        node_id: Give only this node's series, and if it is the head, those about the whole cluster. The
            pages of all the nodes then hold each series once.
    """

    def __init__(self, address: str | None = None, node_id: str | None = None) -> None:
        self._address, self._node_id = address, node_id

    def describe(self) -> list[GaugeMetricFamily]:
        """aliquot's own gauges, without values, so that registering needs no runtime."""
        return list(_families().values())

    def collect(self) -> list[Metric]:
        """Every series as it is now. If the runtime does not answer, there is only `aliquot_up`, at 0."""
        recording.flush()
        try:
            with self._observing() as observer:
                samples = list(_samples(read_status(observer), self._node_id))
                recorded = observer.ask(queries.Metrics())
        except (ConnectionError, TimeoutError, RayError):
            samples, recorded = [("up", (), 0)], []
        families = _families()
        for name, labels, value in samples:
            if value is not None:
                families[name].add_metric(labels, value)
        wanted = [(node, queries.Sample(*each)) for node, each in recorded if self._node_id in (None, node)]
        return [*(family for family in families.values() if family.samples), *_recorded_families(wanted)]

    def _observing(self) -> AbstractContextManager[Observer]:
        return observing(self._address, _PATIENCE_SECONDS)


def _recorded_families(series: Iterable[tuple[str, queries.Sample]]) -> Iterable[Metric]:
    families: dict[tuple[str, str], Metric] = {}
    for node, sample in series:
        name = _legal(f"ray_{sample.name}")
        family = families.setdefault((name, sample.kind), Metric(name, sample.description, sample.kind))
        labels = {"NodeId": node} | {_legal(key): value for key, value in sample.labels}
        if sample.kind == "histogram":
            *counts, total = sample.values
            for boundary, count in zip((*sample.boundaries, float("inf")), accumulate(counts), strict=True):
                family.add_sample(f"{name}_bucket", labels | {"le": floatToGoString(boundary)}, count)
            family.add_sample(f"{name}_count", labels, sum(counts))
            family.add_sample(f"{name}_sum", labels, total)
        else:
            family.add_sample(f"{name}_total" if sample.kind == "counter" else name, labels, sample.values[0])
    return families.values()


def _legal(name: str) -> str:
    return re.sub(r"^[0-9]|[^a-zA-Z0-9_]|^$", "_", name)


def _families() -> dict[str, GaugeMetricFamily]:
    return {
        name: GaugeMetricFamily(f"aliquot_{name}", meaning, labels=labels)
        for name, (meaning, labels) in _GAUGES.items()
    }


def _samples(status: Mapping[str, Any], node_id: str | None) -> Iterator[_Reading]:
    yield "up", (), 1
    nodes = [node for node in status["nodes"] if node_id in (None, node["node_id"])]
    if node_id is None or any(node["head"] for node in nodes):
        yield from _cluster_samples(status)
    for node in nodes:
        yield from _node_samples(node)


def _cluster_samples(status: Mapping[str, Any]) -> Iterator[_Reading]:
    counts = status["counts"]
    yield "nodes", (), len(status["nodes"])
    yield "head_restarts", (), status["head"]["restarts"]
    yield "autoscaler_nodes_starting", (), status["autoscaler"] and len(status["autoscaler"]["starting"])
    yield from (("waiting", (kind,), count) for kind, count in counts["waiting"].items())
    for name, key in (("actors", "actors"), ("placement_groups", "groups")):
        yield from ((name, (each,), counts[key].get(each, 0)) for each in _STATES[key])


def _node_samples(node: Mapping[str, Any]) -> Iterator[_Reading]:
    where = node["name"], node["node_id"]
    yield "node_draining", where, int(node["draining"] is not None)
    for resource, total in node["total"].items():
        if not resource.startswith("node:"):
            yield "resource_capacity", (*where, resource), total
            yield "resource_available", (*where, resource), node["available"].get(resource, 0)
    for kind, size in (node["object_store"] or {}).items():
        yield "object_store_bytes", (*where, kind), size
    for gpu in node["gpus"]:
        yield from _gpu_samples(gpu, (*where, gpu["id"]))


def _gpu_samples(gpu: Mapping[str, Any], where: tuple[str, ...]) -> Iterator[_Reading]:
    parts = {"held": 0.0, "reserved": 0.0, "free": gpu["free"]}
    for share in gpu["shares"]:
        parts["reserved" if share["kind"] == "reserved" else "held"] += share["share"]
    for name, part in parts.items():
        yield "gpu_share", (*where, name), round(part, 4)
    yield "gpu_healthy", where, int(gpu["failure"] is None)
    holders = {share["worker_id"]: share for share in gpu["shares"] if share["worker_id"]}.values()
    for holder in dict.fromkeys(share["name"] for share in holders):  # A series for each pid would never end.
        for kind, key in (("used", "memory_used"), ("budget", "budget")):
            if sizes := [
                share[key] for share in holders if share["name"] == holder and share[key] is not None
            ]:
                yield "gpu_holder_memory_bytes", (*where, holder, kind), sum(sizes)
    if gpu["memory_total"] is not None:
        yield "gpu_memory_used_bytes", where, gpu["memory_used"]
        yield "gpu_memory_capacity_bytes", where, gpu["memory_total"]
        yield "gpu_utilization_ratio", where, gpu["utilization"] and gpu["utilization"] / 100
        yield "gpu_holders_over_share", where, len({s["worker_id"] for s in gpu["shares"] if s["over_share"]})
        yield "gpu_processes_without_share", where, len(gpu["others"])
