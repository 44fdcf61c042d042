"""Placement groups: bundles of resources, reserved together, each bound to its devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from aliquot._api.options.ids import PlacementGroupID
from aliquot._client import current
from aliquot._client.client import Client
from aliquot._core import MAX_BUNDLES, ObjectRef, to_gpu_units, to_units
from aliquot._labels import validate_selector
from aliquot._spelling import hint
from aliquot._wire import messages, queries
from aliquot._wire.specs import Amounts, GroupSpec, Selector
from aliquot._wording import as_floats
from aliquot.exceptions import GetTimeoutError
from aliquot.util.scheduling_strategies import PlacementGroupSchedulingStrategy

__all__ = [
    "BundleDevices",
    "PlacementGroup",
    "PlacementGroupSchedulingStrategy",
    "get_current_placement_group",
    "get_placement_group",
    "placement_group",
    "placement_group_table",
    "remove_placement_group",
]

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


class BundleDevices(NamedTuple):
    """Where a bundle is. A logical GPU's UUID is None."""

    bundle: int
    node_id: str
    address: str
    gpu_ids: list[str]
    gpu_uuids: list[str | None]


class PlacementGroup:
    """What `placement_group` returns. It can be passed and pickled."""

    def __init__(self, id: PlacementGroupID) -> None:
        self.id = id
        self._client: Client | None = None  # The runtime that it belongs to, once it has been used.
        self._amounts: list[dict[str, int]] | None = None
        self._placed: ObjectRef[Any] | None = None

    @staticmethod
    def empty() -> PlacementGroup:
        """Stands for no group."""
        return PlacementGroup(PlacementGroupID(0))

    @property
    def is_empty(self) -> bool:
        return self.id.is_nil()

    @property
    def bundle_specs(self) -> list[dict[str, float]]:
        return [as_floats(bundle) for bundle in self._amounts_on(current.client())]

    @property
    def bundle_count(self) -> int:
        return len(self._amounts_on(current.client()))

    def ready(self) -> ObjectRef[PlacementGroup]:
        """A reference that resolves, to this group, once it is reserved. It fails if the group is removed."""
        client = self._bound(current.client())
        ready: ObjectRef[PlacementGroup] = ObjectRef(client.objects, client.ids.take())
        payload, _ = client.objects.pack(PlacementGroup(self.id))
        with client.guard:
            placed = self._ask_placed(client)
            if placed._done:
                ready._resolve(placed._payload)
            else:
                client.awaited_groups[ready._id] = int(self.id)
                ready._listen(lambda done: client.awaited_groups.pop(done._id))
                placed._listen(lambda answer: ready._resolve(answer._payload if answer._failed else payload))
        return ready

    def wait(self, timeout_seconds: float | None = 30) -> bool:
        """Whether the group is reserved within the time."""
        placed = self._await_placed(self._bound(current.client()), timeout_seconds)
        return placed._done and not placed._failed

    def devices(self, timeout: float | None = None) -> list[BundleDevices]:
        """Each bundle's node and GPUs, once the group is reserved. From then on, bundle indices are final."""
        client = self._bound(current.client())
        while True:  # A node can be lost between the two questions.
            placed = self._await_placed(client, timeout)
            if not placed._done:
                raise GetTimeoutError(f"{self!r} was not reserved within {timeout} seconds.")
            client.objects.load(placed)
            places = [
                place for table in client.ask(queries.GroupTable(int(self.id))) for place in table["places"]
            ]
            if places and all(places):
                return [_bundle_devices(index, place) for index, place in enumerate(places)]

    def __reduce__(self) -> tuple[Any, ...]:
        if self._client is not None and self._client.failure is None:
            self._client.fence()  # The receiver may use it before our own message about it has arrived.
        return PlacementGroup, (self.id,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroup) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"PlacementGroup({self.id.hex()})"

    def _bound(self, client: Client) -> Client:
        if self._client not in (None, client):
            raise ValueError(f"{self!r} belongs to a runtime that was shut down. Create the group again.")
        self._client = client
        return client

    def _amounts_on(self, client: Client) -> list[dict[str, int]]:
        self._bound(client)
        if self._amounts is None:
            self._amounts = [dict(bundle) for bundle in client.ask(queries.GroupBundles(int(self.id))) or ()]
        return self._amounts

    def _await_placed(self, client: Client, timeout: float | None) -> ObjectRef[Any]:
        placed = self._ask_placed(client)
        if not client.block([placed], 1, -1 if timeout is None else max(timeout, 0), False):
            client.ask(queries.Barrier())  # However short the time, a group that is reserved already says so.
        return placed

    def _ask_placed(self, client: Client) -> ObjectRef[Any]:
        """Programs poll, so a question that is still open is not asked again."""
        if self._placed is None or self._placed._done:
            self._placed = client.ask_later(queries.GroupReady(int(self.id)))
        return self._placed


def placement_group(
    bundles: Sequence[Mapping[str, float]],
    strategy: str = "PACK",
    name: str = "",
    lifetime: str | None = None,
    bundle_label_selector: Sequence[Mapping[str, str]] | None = None,
) -> PlacementGroup:
    """Reserve bundles, all or none. Returns at once; `ready()` says when they are held.

    Args:
        bundles: Such as `[{"CPU": 1, "GPU": 0.5}] * 4`.
        strategy: "PACK" (few nodes), "SPREAD" (many), "STRICT_PACK" (one) or "STRICT_SPREAD" (one each).
        name: For `get_placement_group`.
        lifetime: "detached" to outlive this driver.
        bundle_label_selector: For each bundle, the labels that its node must have.
    """
    amounts = _check_bundles(bundles)
    if strategy not in _STRATEGIES:
        raise ValueError(
            f"{strategy!r} is not a placement strategy. {hint(str(strategy).upper(), _STRATEGIES)}"
        )
    if lifetime not in (None, "detached", "non_detached"):
        raise ValueError(f"lifetime must be 'detached' or None, not {lifetime!r}.")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string, not {name!r}.")
    selectors = _check_selectors(bundle_label_selector, len(amounts))
    client = current.client()
    spec = GroupSpec(client.ids.take(), amounts, strategy, selectors, name or "", lifetime == "detached")
    if not name:
        with client.guard:
            client.send(messages.CreateGroup(0, spec))
            client.promises += 1
    elif not client.await_answer(client.request(lambda reply: messages.CreateGroup(reply, spec))):
        raise ValueError(
            f"A placement group is already named {name!r}. Use get_placement_group(), or another name."
        )
    group = PlacementGroup(PlacementGroupID(spec.id))
    group._client, group._amounts = client, [dict(bundle) for bundle in amounts]
    return group


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Give a group back. Its actors are killed, and its running, queued and later calls fail."""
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


def _bundle_devices(index: int, place: Mapping[str, Any]) -> BundleDevices:
    devices = place["devices"]
    return BundleDevices(
        index, place["node"], place["host"], [d[0] for d in devices], [d[1] for d in devices]
    )


def _check_bundles(bundles: Sequence[Mapping[str, float]]) -> tuple[Amounts, ...]:
    if not isinstance(bundles, list | tuple) or not bundles:
        raise ValueError(
            f"bundles must be a list with at least one, such as [{{'GPU': 1}}], not {bundles!r}."
        )
    if len(bundles) > MAX_BUNDLES:
        raise ValueError(
            f"A group holds at most {MAX_BUNDLES:,} bundles, not {len(bundles):,}. Make several."
        )
    return tuple(_check_bundle(index, bundle) for index, bundle in enumerate(bundles))


def _check_bundle(index: int, bundle: Mapping[str, float]) -> Amounts:
    if not isinstance(bundle, Mapping) or not all(isinstance(name, str) and name for name in bundle):
        raise ValueError(f"Bundle {index} must be a dict such as {{'CPU': 1, 'GPU': 0.5}}, not {bundle!r}.")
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
