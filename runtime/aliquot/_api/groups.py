"""Creating, finding, describing and removing placement groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from aliquot._api.options.bundles import Bundle, check_bundles, check_selectors
from aliquot._api.options.checks import precedence_of
from aliquot._api.options.group import PlacementGroup
from aliquot._client import current
from aliquot._ids import PlacementGroupID
from aliquot._spelling import hint
from aliquot._wire import messages, queries
from aliquot._wire.specs import GroupSpec
from aliquot._wording import as_floats

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
_NODE_LABEL = "ray.io/node-id"


def placement_group(
    bundles: Sequence[Bundle],
    strategy: str | None = None,
    name: str = "",
    lifetime: str | None = None,
    bundle_label_selector: Sequence[Mapping[str, str]] | None = None,
    topology_strategy: Mapping[str, str] | None = None,
    _soft_target_node_id: str | None = None,
    *,
    priority: int | None = None,
    preemptible: bool | None = None,
    grace_period: float | None = None,
) -> PlacementGroup:
    """Reserve bundles, all or none. Returns at once; `ready()` says when they are held.

    Args:
        bundles: Such as `[{"CPU": 1, "GPU": 0.5}] * 4`. In place of "GPU", a bundle can ask for bytes of
            one device, as in `{"gpu_memory": "20GiB"}`.
        strategy: "PACK" (few nodes, the default), "SPREAD" (many), "STRICT_PACK" (one) or "STRICT_SPREAD"
            (one for each bundle).
        name: For `get_placement_group`.
        lifetime: "detached" to outlive this driver.
        bundle_label_selector: For each bundle, the labels that its node must have.
        topology_strategy: Another way to give the strategy, as in `{"ray.io/node-id": "SPREAD"}`.
            No other label is supported.
        priority: Higher is reserved first. The default is 0.
        preemptible: Whether it gives all its bundles to higher priority, and then waits for them again.
        grace_period: The seconds that its work then has left. The default is 10.

    Raises:
        ValueError: An argument is malformed or unsupported, or a living group has this `name`.
    """
    amounts = check_bundles(bundles)
    if _soft_target_node_id:
        raise ValueError(
            f"aliquot does not support _soft_target_node_id. Name the node in bundle_label_selector, "
            f"by the label {_NODE_LABEL!r}."
        )
    if topology_strategy is not None:
        strategy = _strategy_in(topology_strategy, strategy)
    strategy = "PACK" if strategy is None else strategy
    if strategy not in _STRATEGIES:
        raise ValueError(
            f"{strategy!r} is not a placement strategy. {hint(str(strategy).upper(), _STRATEGIES)}"
        )
    if lifetime not in (None, "detached", "non_detached"):
        raise ValueError(f"lifetime must be 'detached' or None, not {lifetime!r}.")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string, not {name!r}.")
    selectors = check_selectors(bundle_label_selector, len(amounts))
    terms = precedence_of({"priority": priority, "preemptible": preemptible, "grace_period": grace_period})
    client = current.client()
    spec = GroupSpec(
        client.requests.ids.take(), amounts, strategy, selectors, name or "", lifetime == "detached", **terms
    )
    if not name:
        with client.lock:
            client.send(messages.CreateGroup(0, spec))
            client.requests.promises += 1
    elif not client.waiting.answer(client.requests.request(lambda reply: messages.CreateGroup(reply, spec))):
        raise ValueError(
            f"A placement group is already named {name!r}. Use get_placement_group(), or another name."
        )
    group = PlacementGroup(PlacementGroupID(spec.id))
    group._client, group._amounts = client, [dict(bundle) for bundle in amounts]
    return group


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Give a group back. Its actors are killed, and its running, queued and later calls fail.

    Removing a group twice does nothing.

    Raises:
        TypeError: The argument is not a placement group.
    """
    if not isinstance(placement_group, PlacementGroup):
        raise TypeError(f"remove_placement_group() takes a placement group, not {placement_group!r}.")
    client = placement_group._client or current.client()
    if client.failure is None:
        client.remove_group(int(placement_group.id))


def get_placement_group(placement_group_name: str) -> PlacementGroup:
    """The group with this name in the current namespace. Raises ValueError if there is none."""
    client = current.client()
    id = client.ask(queries.NamedGroup(placement_group_name))
    if id is None:
        raise ValueError(
            f"No placement group is named {placement_group_name!r} in the namespace "
            f"{client.identity.namespace!r}. Programs that share one need the same init(namespace=)."
        )
    return PlacementGroup(PlacementGroupID(id))


def get_current_placement_group() -> PlacementGroup | None:
    """The group of the task or actor that calls this, if it is in one."""
    worker = current.worker
    return PlacementGroup(PlacementGroupID(worker.grant.group)) if worker and worker.grant.group else None


def placement_group_table(placement_group: PlacementGroup | None = None) -> dict[str, Any]:
    """A group's `state`, `bundles` and `bundles_to_node_id`; with no group, a table for each, by id.

    While it waits, `["stats"]["scheduling_state"]` is "NO_RESOURCES", or "INFEASIBLE" if the present nodes
    could not hold it even when empty.
    """
    if not isinstance(placement_group, PlacementGroup | None):
        raise TypeError(
            f"placement_group_table() takes a placement group or nothing, not {placement_group!r}."
        )
    found = current.client().ask(
        queries.GroupTable(0 if placement_group is None else int(placement_group.id))
    )
    tables = {f"{group['id']:016x}": _table(group) for group in found}
    return tables if placement_group is None else tables.get(placement_group.id.hex(), {})


def _table(group: Mapping[str, Any]) -> dict[str, Any]:
    places = {index: place for index, place in enumerate(group["places"]) if group["bundles"][index]}
    return {
        "placement_group_id": f"{group['id']:016x}",
        "name": group["name"],
        "strategy": group["strategy"],
        "state": group["state"],
        "stats": {"scheduling_state": group["scheduling_state"]},
        "bundles": {index: as_floats(dict(group["bundles"][index])) for index in places},
        "bundles_to_node_id": {index: place["node"] if place else "" for index, place in places.items()},
    }


def _strategy_in(topology: Mapping[str, str], strategy: str | None) -> str | None:
    if strategy is not None:
        raise ValueError("Both strategy and topology_strategy say how bundles are laid out. Keep one.")
    if not isinstance(topology, Mapping) or topology.keys() - {_NODE_LABEL}:
        raise ValueError(
            f"aliquot does not support topology_strategy={topology!r}: its only key can be {_NODE_LABEL!r}. "
            f"To keep a group in one rack or zone, name it in bundle_label_selector."
        )
    return topology.get(_NODE_LABEL)
