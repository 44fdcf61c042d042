"""A placement group, as a program holds it and passes it to options."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from operator import index as as_index
from typing import TYPE_CHECKING, Any, NamedTuple

from aliquot._api.options.bundles import Bundle, check_bundles, check_selectors
from aliquot._client import current
from aliquot._core import MAX_BUNDLES, ObjectRef
from aliquot._ids import PlacementGroupID
from aliquot._wire import queries
from aliquot._wording import as_floats
from aliquot.exceptions import GetTimeoutError

if TYPE_CHECKING:
    from aliquot._client.client import Client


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
        """The amounts that each bundle reserves, by index. A bundle that was removed has none."""
        return [as_floats(bundle) for bundle in self._amounts_on(current.client(), afresh=True)]

    @property
    def bundle_indices(self) -> list[int]:
        """The indices of the bundles that have not been removed."""
        return [
            index for index, bundle in enumerate(self._amounts_on(current.client(), afresh=True)) if bundle
        ]

    @property
    def bundle_count(self) -> int:
        """The number of bundles that have not been removed."""
        return len(self.bundle_indices)

    def add_bundles(
        self, bundles: Sequence[Bundle], bundle_label_selector: Sequence[Mapping[str, str]] | None = None
    ) -> list[int]:
        """Ask for more bundles, all or none, under the group's strategy, and return their indices.

        The other bundles keep their devices, and their work runs on. `ready()` and `wait()` say when the new
        ones are held. The arguments are as for `placement_group`.

        Raises:
            ValueError: An argument is malformed, or the group has been removed.
        """
        amounts = check_bundles(bundles)
        selectors = check_selectors(bundle_label_selector, len(amounts))
        client = self._bound(current.client())
        first = client.ask(queries.AddBundles(int(self.id), client.requests.ids.take(), amounts, selectors))
        if isinstance(first, str):
            raise ValueError(f"{self!r} cannot gain bundles: {first}.")
        self._amounts = None
        return list(range(first, first + len(amounts)))

    def remove_bundles(self, indices: Iterable[int]) -> None:
        """Give some bundles back, or stop waiting for them. The others keep their indices and devices.

        The actors in these bundles are killed, and calls that name one of them fail. A task that ran there
        without an index is retried in another bundle. Removing a bundle twice does nothing.

        Raises:
            TypeError: `indices` is not a list of whole numbers.
            ValueError: The group never had such a bundle, or would have none left.
        """
        listed = list(indices) if isinstance(indices, Iterable) else None
        if listed is None or any(isinstance(each, bool) or not hasattr(each, "__index__") for each in listed):
            raise TypeError(f"remove_bundles() takes a list of indices, such as [2, 3], not {indices!r}.")
        if strays := [each for each in listed if not 0 <= each < MAX_BUNDLES]:
            raise ValueError(
                f"{self!r} has no bundle {strays[0]}. Its bundle_indices lists those that it has."
            )
        client = self._bound(current.client())
        if refusal := client.ask(queries.RemoveBundles(int(self.id), tuple(map(as_index, listed)))):
            raise ValueError(f"{self!r} cannot lose these bundles: {refusal}.")
        self._amounts = None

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
        while True:  # A bundle can be lost between the two questions.
            placed = self._await_placed(client, timeout)
            if not placed._done:
                raise GetTimeoutError(f"{self!r} was not reserved within {timeout} seconds.")
            client.values.load(placed)
            places = {
                index: place
                for table in client.ask(queries.GroupTable(int(self.id)))
                for index, place in enumerate(table["places"])
                if table["bundles"][index]
            }
            if places and all(places.values()):
                return [_bundle_devices(index, place) for index, place in places.items()]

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

    def _amounts_on(self, client: Client, afresh: bool = False) -> list[dict[str, int]]:
        """What this process last heard, unless `afresh`: any other may have added or removed bundles."""
        self._bound(client)
        if self._amounts is None or afresh:
            bundles = client.ask(queries.GroupBundles(int(self.id)))
            self._amounts = [dict(bundle) for bundle in bundles] if bundles else self._amounts or []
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
