"""What the libraries ask Ray's head, in the shapes in which it answers."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

from aliquot._api.cluster import cluster_resources
from aliquot._client.queries import ask
from aliquot._ids import NodeID
from aliquot._observe.observer import observing
from aliquot._wire import queries
from aliquot._wording import as_floats
from aliquot.util import kv


class GcsClient:
    """Each call waits for the head for as long as this process stays joined to it, whatever its `timeout`."""

    def __init__(self, address: str | None = None) -> None:
        self.address = address

    def internal_kv_put(
        self,
        key: bytes,
        value: bytes,
        overwrite: bool,
        namespace: bytes | None = None,
        timeout: object = None,
    ) -> int:
        """The number of keys that were added."""
        return int(not kv.put(key, value, overwrite, namespace=namespace))

    def internal_kv_get(self, key: bytes, namespace: bytes | None = None, timeout: object = None) -> Any:
        return kv.get(key, namespace=namespace)

    def internal_kv_del(
        self, key: bytes, del_by_prefix: bool, namespace: bytes | None = None, timeout: object = None
    ) -> int:
        return kv.delete(key, del_by_prefix=del_by_prefix, namespace=namespace)

    def get_all_node_info(self, timeout: object = None) -> dict[NodeID, SimpleNamespace]:
        states = import_module("ray.core.generated.gcs_pb2").GcsNodeInfo
        return {
            NodeID.from_hex(node["id"]): SimpleNamespace(
                state=states.ALIVE if node["alive"] else states.DEAD,
                node_name=node["host"],  # Serve takes it for the node's address.
                instance_id="",
                labels=node["labels"],
                resources_total=as_floats(node["total"]),
            )
            for node in ask(queries.Nodes())
        }

    def get_all_resource_usage(self, timeout: object = None) -> SimpleNamespace:
        batch = [
            SimpleNamespace(node_id=bytes.fromhex(node["id"]), resources_available=as_floats(node["free"]))
            for node in ask(queries.Nodes())
            if node["alive"]
        ]
        return SimpleNamespace(resource_usage_data=SimpleNamespace(batch=batch))

    def get_draining_nodes(self, timeout: object = None) -> dict[str, int]:
        return get_draining_nodes()


def get_draining_nodes() -> dict[str, int]:
    """Each one's deadline in milliseconds since the epoch, or 0 if it has none."""
    return {
        node["id"]: int(node["drain_deadline"] * 1000) for node in ask(queries.Nodes()) if node["draining"]
    }


def get_cluster_config() -> SimpleNamespace | None:
    """The kinds of node that the autoscaler can start, or None if none is running."""
    plan = ask(queries.Status({}))["autoscaler"]
    if not plan:
        return None
    kinds = [
        SimpleNamespace(
            name=kind["name"], resources=kind["resources"], min_count=kind["min"], max_count=kind["max"]
        )
        for kind in plan["node_types"]
    ]
    return SimpleNamespace(node_group_configs=kinds)


def get_max_resources_from_cluster_config() -> dict[str, float] | None:
    """What the cluster could grow to. Nodes that are here now count too, since some were started by hand."""
    config = get_cluster_config()
    if config is None:
        return None
    most = cluster_resources()
    for kind in config.node_group_configs:
        for name, amount in kind.resources.items():
            most[name] = most.get(name, 0) + amount * kind.max_count
    return most


def get_state_from_address(address: str | None = None) -> list[str]:
    """Only `get_memory_info_reply` is given the result, and it needs the nodes."""
    return [node["id"] for node in ask(queries.Nodes()) if node["alive"]]


def get_memory_info_reply(nodes: list[str]) -> SimpleNamespace:
    with observing() as observer:
        loads = observer.inquire(dict.fromkeys(nodes, queries.NodeLoad()))
    stores = [load["store"] for load in loads.values() if load]
    spilled, restored = (sum(store[f"{way}_total"] for store in stores) for way in ("spilled", "restored"))
    return SimpleNamespace(
        store_stats=SimpleNamespace(
            spilled_bytes_total=spilled,
            restored_bytes_total=restored,
            # The store does not time its disk. Data only asks whether these two are above 0.
            spill_time_total_s=spilled > 0,
            restore_time_total_s=restored > 0,
        )
    )
