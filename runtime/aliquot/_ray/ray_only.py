"""Names that programs take from Ray and that are no part of aliquot's own API, most of them private."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import aliquot
from aliquot import util
from aliquot._client.current import client
from aliquot._client.queries import ask
from aliquot._core import from_units
from aliquot._ray.absent import placeholder
from aliquot._runtime_env import NSIGHT_DEFAULT
from aliquot._wire import queries


def names_of(module: str) -> Mapping[str, Any] | None:
    """What a module holds, or None if it is neither one of these nor a package above one."""
    if module in _MODULES:
        return _MODULES[module]
    return {} if any(name.startswith(f"{module}.") for name in _MODULES) else None


def total_resources_per_node() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in aliquot.nodes() if node["Alive"]}


def available_resources_per_node() -> dict[str, dict[str, float]]:
    return {
        node["id"]: {name: from_units(units) for name, units in node["free"].items() if units}
        for node in ask(queries.Nodes())
        if node["alive"]
    }


def placement_group_table(placement_group_id: Any = None) -> dict[str, Any]:
    tables = util.placement_group_table()
    return tables if placement_group_id is None else tables.get(placement_group_id.hex(), {})


def get_actor(id: str, timeout: float | None = None) -> dict[str, Any] | None:
    return ask(queries.DescribeActor(int(id, 16)))


def memory_summary(*args: Any, **layout: Any) -> str:
    total, free = aliquot.cluster_resources(), aliquot.available_resources()
    size = total.get("object_store_memory", 0)
    used = size - free.get("object_store_memory", 0)
    return f"Object store: {used / 2**20:,.0f} MiB used of {size / 2**20:,.0f} MiB"


def unchanged(*args: Any, **about: Any) -> Any:
    """Ray's decorators that only mark an API's stability, with or without arguments."""
    return args[0] if args else unchanged


class _GlobalWorker:
    @property
    def connected(self) -> bool:
        return aliquot.is_initialized()

    @property
    def gcs_client(self) -> SimpleNamespace:
        return SimpleNamespace(address=client().address)


def _absent(module: str, *names: str) -> dict[str, type]:
    return {name: placeholder(f"{module}.{name}") for name in names}


TOP_LEVEL = {"ObjectID": aliquot.ObjectRef}

_PER_NODE = {
    "available_resources_per_node": available_resources_per_node,
    "total_resources_per_node": total_resources_per_node,
}
_CONSTANTS = {"REDIS_DEFAULT_PASSWORD": "", "REDIS_DEFAULT_USERNAME": "", "DEFAULT_PORT": 6379}
_MODULES: dict[str, Mapping[str, Any]] = {
    "ray.types": {"ObjectRef": aliquot.ObjectRef},
    "ray._raylet": {"ObjectRef": aliquot.ObjectRef, "ObjectRefGenerator": aliquot.ObjectRefGenerator},
    "ray.ray_constants": _CONSTANTS,
    "ray._private.ray_constants": _CONSTANTS,
    "ray._private.services": {"get_node_ip_address": util.get_node_ip_address},
    "ray._private.state": {
        **_PER_NODE,
        "state": SimpleNamespace(**_PER_NODE, placement_group_table=placement_group_table),
    },
    "ray._private.worker": {"global_worker": _GlobalWorker()},
    "ray._private.runtime_env.constants": {"RAY_JOB_CONFIG_JSON_ENV_VAR": "RAY_JOB_CONFIG_JSON_ENV_VAR"},
    "ray._private.runtime_env.nsight": {"NSIGHT_DEFAULT_CONFIG": NSIGHT_DEFAULT},
    "ray._private.runtime_env.packaging": {},
    "ray.experimental": _absent(
        "ray.experimental", "register_nixl_memory", "deregister_nixl_memory", "set_target_for_ref"
    ),
    "ray.experimental.state.api": {"get_actor": get_actor},
    "ray.scripts.scripts": {"memory_summary": memory_summary},
    "ray.util.state": {"get_actor": get_actor},
    "ray.util.annotations": dict.fromkeys(["PublicAPI", "DeveloperAPI", "Deprecated"], unchanged),
}
