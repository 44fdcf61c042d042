"""The nodes and their resources, with Ray's keys."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from aliquot._client.queries import ask
from aliquot._core import from_units


def nodes() -> list[dict[str, Any]]:
    """Every node, lost ones too: `NodeID`, `Alive`, `NodeManagerAddress`, `Resources`, `Labels`."""
    return [
        {
            "NodeID": node["id"],
            "Alive": node["alive"],
            "alive": node["alive"],
            "NodeManagerAddress": node["host"],
            "NodeManagerHostname": node["hostname"],
            "NodeName": node["host"],
            "DeathReasonMessage": node["death"],
            "Resources": _as_floats(node["total"]),
            "Labels": node["labels"],
        }
        for node in ask("nodes")
    ]


def cluster_resources() -> dict[str, float]:
    """The sum of every node's resources."""
    return _summed("total")


def available_resources() -> dict[str, float]:
    """What is neither granted nor reserved. A resource with nothing left is not listed."""
    return _summed("free")


def _summed(field: str) -> dict[str, float]:
    total: Counter[str] = Counter()
    for node in ask("nodes"):
        total.update(node[field])
    return _as_floats(total)


def _as_floats(amounts: Mapping[str, int]) -> dict[str, float]:
    return {name: from_units(units) for name, units in amounts.items()}
