"""The nodes and their resources, with Ray's keys."""

from collections import Counter
from typing import Any

from aliquot._client.queries import ask
from aliquot._wire import queries
from aliquot._wording import as_floats


def nodes() -> list[dict[str, Any]]:
    """Every node, lost ones too: `NodeID`, `Alive`, `NodeManagerAddress`, `Resources`, `Labels`."""
    return [
        {
            "NodeID": node["id"],
            "Alive": node["alive"],
            "alive": node["alive"],
            "NodeManagerAddress": node["host"],
            "NodeManagerHostname": node["hostname"],
            "NodeName": node["name"] or node["host"],
            "MetricsExportPort": node["metrics_port"] or None,
            "ObjectStoreSocketName": "",  # Frameworks read it. The store has no socket of its own.
            "DeathReasonMessage": node["death"],
            "Resources": as_floats(node["total"]),
            "Labels": node["labels"],
        }
        for node in ask(queries.Nodes())
    ]


def cluster_resources() -> dict[str, float]:
    """The sum of every node's resources."""
    return _summed("total")


def available_resources() -> dict[str, float]:
    """What is neither granted nor reserved. A resource with nothing left is not listed."""
    return _summed("free")


def _summed(field: str) -> dict[str, float]:
    total: Counter[str] = Counter()
    for node in ask(queries.Nodes()):
        total.update(node[field])
    return as_floats(total)
