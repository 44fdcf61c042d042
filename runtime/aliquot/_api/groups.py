"""Creating, finding, describing and removing placement groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from aliquot._api.options.checks import precedence_of
from aliquot._api.options.group import PlacementGroup
from aliquot._client import current
from aliquot._core import MAX_BUNDLES, to_gpu_units, to_units
from aliquot._ids import PlacementGroupID
from aliquot._labels import validate_selector
from aliquot._spelling import hint
from aliquot._wire import messages, queries
from aliquot._wire.specs import Amounts, GroupSpec, Selector
from aliquot._wording import as_floats

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
_NODE_LABEL = "ray.io/node-id"


def placement_group(
    bundles: Sequence[Mapping[str, float]],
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
        bundles: Such as `[{"CPU": 1, "GPU": 0.5}] * 4`.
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
    amounts = _check_bundles(bundles)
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
    selectors = _check_selectors(bundle_label_selector, len(amounts))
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
    return {
        "placement_group_id": f"{group['id']:016x}",
        "name": group["name"],
        "strategy": group["strategy"],
        "state": group["state"],
        "stats": {"scheduling_state": group["scheduling_state"]},
        "bundles": {index: as_floats(dict(bundle)) for index, bundle in enumerate(group["bundles"])},
        "bundles_to_node_id": {
            index: place["node"] if place else "" for index, place in enumerate(group["places"])
        },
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


def _check_bundles(bundles: Sequence[Mapping[str, float]]) -> tuple[Amounts, ...]:
    if not isinstance(bundles, list | tuple) or not bundles:
        raise ValueError(
            f"bundles must be a list with at least one, such as [{{'GPU': 1}}], not {bundles!r}."
        )
    if len(bundles) > MAX_BUNDLES:
        raise ValueError(
            f"A group holds at most {MAX_BUNDLES:,} bundles, not {len(bundles):,}. Make several."
        )
    amounts: list[Amounts] = []
    for index, bundle in enumerate(bundles):
        is_repeat = index and bundle is bundles[index - 1]  # As in `[bundle] * count`.
        amounts.append(amounts[-1] if is_repeat else _check_bundle(index, bundle))
    return tuple(amounts)


def _check_bundle(index: int, bundle: Mapping[str, float]) -> Amounts:
    if not isinstance(bundle, Mapping) or not all(isinstance(name, str) and name for name in bundle):
        raise ValueError(f"Bundle {index} must be a dict such as {{'CPU': 1, 'GPU': 0.5}}, not {bundle!r}.")
    if "bundle" in bundle:
        raise ValueError(
            f"Bundle {index} asks for 'bundle', the name under which groups are listed. Rename it."
        )
    amounts = [
        (name, (to_gpu_units if name == "GPU" else to_units)(amount, f"bundles[{index}][{name!r}]"))
        for name, amount in bundle.items()
    ]
    if not any(units for _, units in amounts):
        raise ValueError(
            f"Bundle {index} is {dict(bundle)}, which reserves nothing. Give it an amount above 0."
        )
    return tuple(sorted(pair for pair in amounts if pair[1]))


def _check_selectors(selectors: Sequence[Mapping[str, str]] | None, count: int) -> tuple[Selector, ...]:
    if not selectors:
        return ()
    if not isinstance(selectors, list | tuple) or len(selectors) != count:
        raise ValueError(
            f"bundle_label_selector must be a list with a selector for each of the {count} bundles."
        )
    return tuple(tuple(sorted(validate_selector(selector).items())) for selector in selectors)
