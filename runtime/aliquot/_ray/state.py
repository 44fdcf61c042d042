"""Ray's private views of the cluster, on the controller's queries."""

from types import SimpleNamespace
from typing import Any

import aliquot
from aliquot import util
from aliquot._client.queries import ask
from aliquot._ray.hooks import cluster
from aliquot._wire import queries
from aliquot._wording import as_floats


def total_resources_per_node() -> dict[str, dict[str, float]]:
    return {node["id"]: as_floats(node["total"]) for node in ask(queries.Nodes()) if node["alive"]}


def available_resources_per_node() -> dict[str, dict[str, float]]:
    return {
        node["id"]: as_floats({name: units for name, units in node["free"].items() if units})
        for node in ask(queries.Nodes())
        if node["alive"]
    }


def current_node_id() -> str:
    """Despite its name, this is the resource that only this node has."""
    return f"node:{util.get_node_ip_address()}"


def node_ids() -> list[str]:
    return [f"node:{node['host']}" for node in ask(queries.Nodes()) if node["alive"]]


def placement_group_table(placement_group_id: Any = None) -> dict[str, Any]:
    tables = util.placement_group_table()
    return tables if placement_group_id is None else tables.get(placement_group_id.hex(), {})


def get_actor(id: str, timeout: float | None = None) -> dict[str, Any] | None:
    """One look-up, where `util.state.get_actor` lists them all: frameworks poll this for every worker."""
    return ask(queries.DescribeActor(int(id, 16)))


def actors(
    actor_id: str | None = None, job_id: Any = None, actor_state_name: str | None = None
) -> dict[str, Any]:
    """One actor's entry, or without `actor_id` every actor's, by id."""
    hosts = {node["node_id"]: node["node_ip"] for node in ask(queries.NodeRows())}
    if actor_id is not None:
        found = get_actor(actor_id)
        return _actor_entry(found, hosts) if found else {}
    return {
        actor["actor_id"]: _actor_entry(actor, hosts)
        for actor in ask(queries.ActorRows(dead_too=True))
        if (job_id is None or job_id.hex() == actor["job_id"]) and actor_state_name in (None, actor["state"])
    }


def _actor_entry(actor: dict[str, Any], hosts: dict[str, str]) -> dict[str, Any]:
    return {
        "ActorID": actor["actor_id"],
        "ActorClassName": actor["class_name"],
        "Address": {"IPAddress": hosts.get(actor["node_id"], ""), "NodeID": actor["node_id"] or ""},
        "DeathCause": actor["death_cause"],
        "IsDetached": actor["is_detached"],
        "JobID": actor["job_id"],
        "Name": actor["name"],
        "NumRestarts": actor["num_restarts"],
        "Pid": actor["pid"],
        "State": actor["state"],
    }


def memory_summary(*args: Any, **layout: Any) -> str:
    total, free = aliquot.cluster_resources(), aliquot.available_resources()
    size = total.get("object_store_memory", 0)
    used = size - free.get("object_store_memory", 0)
    return f"Object store: {used / 2**20:,.0f} MiB used of {size / 2**20:,.0f} MiB"


state = SimpleNamespace(
    actor_table=actors,
    available_resources_per_node=available_resources_per_node,
    get_cluster_config=cluster.get_cluster_config,
    get_draining_nodes=cluster.get_draining_nodes,
    get_max_resources_from_cluster_config=cluster.get_max_resources_from_cluster_config,
    placement_group_table=placement_group_table,
    total_resources_per_node=total_resources_per_node,
)
