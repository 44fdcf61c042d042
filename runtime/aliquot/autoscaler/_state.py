"""What a plan is made from. Amounts are in the ledger's integer units."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aliquot._core import GPU_MEMORY, MODEL_PREFIX, WHOLE, to_gpu_units, to_units
from aliquot._gpu_memory import OPTION
from aliquot._wording import as_floats, quantity

Amounts = Mapping[str, int]

TYPE_LABEL = "aliquot/node-type"
INSTANCE_LABEL = "aliquot/instance"


@dataclass(frozen=True, order=True)
class Request:
    amounts: tuple[tuple[str, int], ...]
    selector: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, amounts: Amounts, selector: Mapping[str, str] | None = None) -> "Request":
        positive = sorted((name, units) for name, units in amounts.items() if units)
        return cls(tuple(positive), tuple(sorted((selector or {}).items())))

    def resources(self) -> dict[str, float]:
        return as_floats(dict(self.amounts))

    def __str__(self) -> str:
        on_nodes = f" on nodes with {dict(self.selector)}" if self.selector else ""
        size = dict(self.amounts).get(GPU_MEMORY)
        shown = {**self.resources(), OPTION: quantity(GPU_MEMORY, size)} if size else self.resources()
        return f"{shown}{on_nodes}"


@dataclass(frozen=True, order=True)
class Group:
    """Bundles that are placed all or none."""

    strategy: str
    bundles: tuple[Request, ...]

    def __str__(self) -> str:
        return f"a {self.strategy} group of {len(self.bundles)} bundles"


class Card(NamedTuple):
    size: int = 0  # In bytes, or 0 if that is not known.
    models: tuple[str, ...] = ()  # The resources that name its model.


@dataclass(frozen=True)
class Node:
    id: str
    labels: Mapping[str, str]
    total: Amounts
    free: Amounts
    device_free: tuple[int, ...]  # Of the GPUs that have not failed.
    idle: bool = False
    uses: int = 0  # Changes whenever work starts or ends on it.
    cards: tuple[Card, ...] = ()  # Like `device_free`, if anything is known of them.

    @classmethod
    def empty(
        cls, id: str, labels: Mapping[str, str], total: Amounts, cards: tuple[Card, ...] = ()
    ) -> "Node":
        return cls(
            id, labels, total, total, (WHOLE,) * (total.get("GPU", 0) // WHOLE), idle=True, cards=cards
        )


@dataclass(frozen=True)
class NodeType:
    name: str
    resources: Amounts
    cost: float = 1.0
    min_workers: int = 0
    max_workers: int | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)  # For the provider.
    gpu_memory: int = 0  # The bytes of each of its GPUs, or 0 if the config does not say.

    def whole(self, resource: str) -> int:
        return self.resources.get(resource, 0) // WHOLE

    @property
    def memory_bytes(self) -> int:
        """What to ask an engine for, or 0 to leave it to the engine."""
        return self.whole("memory") and self.whole("memory") + self.whole("object_store_memory")

    def node(self, id: str = "") -> Node:
        """A node of this type as it will be when it joins."""
        card = Card(self.gpu_memory, tuple(name for name in self.resources if name.startswith(MODEL_PREFIX)))
        return Node.empty(
            id, {**self.labels, TYPE_LABEL: self.name}, self.resources, (card,) * self.whole("GPU")
        )


@dataclass(frozen=True)
class Instance:
    """A job, pod, actor or process that runs an agent, as its engine reports it."""

    id: str  # The node type's name, a dash, and something unique.
    ended: bool = False
    detail: str = ""  # Why it waits, or why it ended.

    @property
    def type(self) -> str:
        return self.id.rpartition("-")[0]


@dataclass(frozen=True)
class Demand:
    """In a canonical order, so that the order in which work arrived leaves no trace."""

    waiting: tuple[tuple[Request, int], ...] = ()
    groups: tuple[Group, ...] = ()
    floor: tuple[tuple[Request, int], ...] = ()
    on_top: tuple[tuple[Request, int], ...] = ()


def read_nodes(reply: Mapping[str, Any]) -> list[Node]:
    """The nodes in the controller's answer to `demand`."""
    return [
        Node(
            node["id"],
            node["labels"],
            node["total"],
            node["free"],
            tuple(node["device_free"]),
            node["idle"],
            node["uses"],
            tuple(Card(size, tuple(models)) for size, models in node["cards"]),
        )
        for node in reply["nodes"]
    ]


def read_demand(reply: Mapping[str, Any]) -> Demand:
    waiting: Counter[Request] = Counter()
    for entry in reply["waiting"]:
        waiting[Request.of(entry["amounts"], entry["selector"])] += entry["count"]
    requested: dict[bool, Counter[Request]] = {False: Counter(), True: Counter()}
    for request in reply["requests"]:
        requested[request["additive"]].update(_read_bundles(request))
    groups = tuple(sorted(Group(group["strategy"], _read_bundles(group)) for group in reply["groups"]))
    return Demand(tally(waiting), groups, tally(requested[False]), tally(requested[True]))


def _read_bundles(entry: Mapping[str, Any]) -> tuple[Request, ...]:
    selectors = entry.get("selectors") or [None] * len(entry["bundles"])
    return tuple(sorted(map(Request.of, entry["bundles"], selectors)))


def tally(counts: Mapping[Request, int]) -> tuple[tuple[Request, int], ...]:
    return tuple(sorted((request, count) for request, count in counts.items() if count))


def units_of(resources: Mapping[str, object], what: str) -> dict[str, int]:
    """Convert what a node has, leaving out zeros."""
    units = {
        name: (to_gpu_units if name == "GPU" else to_units)(amount, f"{what}[{name!r}]")
        for name, amount in resources.items()
    }
    return {name: amount for name, amount in units.items() if amount}
