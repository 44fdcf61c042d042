"""Placement groups, and tools built on tasks and actors."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from aliquot._client import current
from aliquot._client.queries import ask
from aliquot._core import ObjectRef
from aliquot._wire import queries
from aliquot.util import scheduling_strategies
from aliquot.util.placement_group import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

if TYPE_CHECKING:
    from aliquot._store.serialization import deregister_serializer, register_serializer
    from aliquot.util._in_store import empty_in_store
    from aliquot.util._progress import progress
    from aliquot.util._span import span
    from aliquot.util.actor_pool import ActorPool
    from aliquot.util.check_serialize import inspect_serializability
    from aliquot.util.executor import Executor
    from aliquot.util.helpers import as_completed, map_unordered
    from aliquot.util.worker_group import WorkerGroup, WorkerGroupError

__all__ = [
    "ActorPool",
    "Executor",
    "WorkerGroup",
    "WorkerGroupError",
    "actor_death",
    "actor_is_alive",
    "as_completed",
    "deregister_serializer",
    "empty_in_store",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "inspect_serializability",
    "list_named_actors",
    "map_unordered",
    "placement_group",
    "placement_group_table",
    "progress",
    "register_serializer",
    "remove_placement_group",
    "scheduling_strategies",
    "span",
]

# These load on first use: most programs need none of them.
_HOMES = {
    "ActorPool": "actor_pool",
    "Executor": "executor",
    "as_completed": "helpers",
    "empty_in_store": "_in_store",
    "inspect_serializability": "check_serialize",
    "map_unordered": "helpers",
    "progress": "_progress",
    "span": "_span",
    "WorkerGroup": "worker_group",
    "WorkerGroupError": "worker_group",
}
_SUBMODULES = (
    "accelerators",
    "collective",
    "kv",
    "metrics",
    "multiprocessing",
    "pdb",
    "prometheus",
    "queue",
    "state",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        if name in ("deregister_serializer", "register_serializer"):
            return getattr(import_module("aliquot._store.serialization"), name)
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def get_node_ip_address(address: str | None = None) -> str:
    """The address by which other nodes reach this one. Before `init`, and when embedded, it is loopback.

    `address` has no effect. Ray contacts it to find a route, and aliquot needs to contact nobody.
    """
    return current.context.client.identity.host if current.context else "127.0.0.1"


def list_named_actors(all_namespaces: bool = False) -> list[Any]:
    """The names in the current namespace; with `all_namespaces`, dicts of `name` and `namespace`."""
    names = ask(queries.ActorNames())
    if all_namespaces:
        return [{"name": name, "namespace": namespace} for namespace, name in names]
    return [name for namespace, name in names if namespace == current.client().identity.namespace]


def actor_is_alive(actor: Any) -> bool:
    """False once the actor is dead for good. One that is waiting to start, or restarting, is alive."""
    from aliquot._api.calls.handles import reference_of

    ref = reference_of(actor, "actor_is_alive")
    client = ref._client
    if client.failure is not None:
        return False
    found = client.ask(queries.DescribeActor(ref._id))
    return found is not None and found["state"] != "DEAD"


def actor_death(actor: Any) -> ObjectRef[str]:
    """A reference that resolves, to the cause, when the actor dies for good. It is not a handle."""
    from aliquot._api.calls.handles import reference_of

    ref = reference_of(actor, "actor_death")
    return ref._client.ask_later(queries.ActorDeath(ref._id))
