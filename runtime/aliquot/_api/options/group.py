"""A placement group, as a program holds it and passes it to options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from aliquot._client import current
from aliquot._client.client import Client
from aliquot._core import ObjectRef
from aliquot._ids import PlacementGroupID
from aliquot._wire import queries
from aliquot._wording import as_floats
from aliquot.exceptions import GetTimeoutError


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
        """Whether this stands for no group."""
        return self.id.is_nil()

    @property
    def bundle_specs(self) -> list[dict[str, float]]:
        """The amounts that each bundle reserves."""
        return [as_floats(bundle) for bundle in self._amounts_on(current.client())]

    @property
    def bundle_count(self) -> int:
        """The number of bundles."""
        return len(self._amounts_on(current.client()))

    def ready(self) -> ObjectRef[PlacementGroup]:
        """A reference that resolves, to this group, once it is reserved. It fails if the group is removed."""
        client = self._bound(current.client())
        if self.is_empty:
            return client.values.put(PlacementGroup.empty())
        ready: ObjectRef[PlacementGroup] = client.references.new()
        payload, _ = client.values.pack(PlacementGroup(self.id))
        with client.lock:
            placed = self._ask_placed(client)
            if placed._done:
                ready._resolve(placed._payload)
            else:
                client.status.awaited_groups[ready._id] = int(self.id)
                ready._listen(lambda done: client.status.awaited_groups.pop(done._id))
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
            client.values.load(placed)
            places = [
                place for table in client.ask(queries.GroupTable(int(self.id))) for place in table["places"]
            ]
            if places and all(places):
                return [_bundle_devices(index, place) for index, place in enumerate(places)]

    def __reduce__(self) -> tuple[Any, ...]:
        if self._client is not None and self._client.failure is None:
            self._client.waiting.barrier()  # Or the receiver could use it before the controller has it.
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
        if not client.waiting.block([placed], 1, -1 if timeout is None else max(timeout, 0), False):
            client.ask(queries.Barrier())  # However short the time, a group that is reserved already says so.
        return placed

    def _ask_placed(self, client: Client) -> ObjectRef[Any]:
        """Programs poll, so a question that is still open is not asked again."""
        if self._placed is None or self._placed._done:
            self._placed = client.ask_later(queries.GroupReady(int(self.id)))
        return self._placed


def check_group(group: object) -> PlacementGroup:
    if not isinstance(group, PlacementGroup):
        raise TypeError(f"placement_group must be what util.placement_group() returned, not {group!r}.")
    return group


def _bundle_devices(index: int, place: Mapping[str, Any]) -> BundleDevices:
    devices = place["devices"]
    return BundleDevices(
        index, place["node"], place["host"], [d[0] for d in devices], [d[1] for d in devices]
    )
