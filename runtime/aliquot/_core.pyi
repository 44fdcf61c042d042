from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Final

# The accounting. Amounts are integers in units of 1/WHOLE; a device is its position on its node.

WHOLE: Final[int]
CLUSTER: Final[int]  # The group number, 0, that stands for the nodes themselves.
MAX_BUNDLES: Final[int]
MAX_AMOUNT: Final[int]  # These three are in the user's terms, not in units.
MAX_NODE_CPUS: Final[int]
MAX_NODE_GPUS: Final[int]

def to_units(amount: object, what: str) -> int:
    """Convert a user's amount, rounding down. `what` names it in the error."""

def to_gpu_units(amount: object, what: str) -> int:
    """As `to_units`, and refuse an amount above 1 that is not whole."""

def from_units(units: int) -> float: ...

class LedgerError(RuntimeError):
    """A double or stale release, or an unknown node or group. The ledger is unchanged."""

class Shape:
    """A request, compiled by `Ledger.shape`."""

    @property
    def amounts(self) -> dict[str, int]: ...

class NodeSet:
    """The nodes that a request may use."""

    def __init__(self, nodes: Iterable[int]) -> None: ...
    def __contains__(self, node: int) -> bool: ...

class Ledger:
    """Nodes, groups and grants, each known by a number that is never reused. Grants are never 0."""

    def __init__(self, policy: str = "least_stranding") -> None:
        """`policy` chooses among nodes that have GPUs: "least_stranding" or "best_fit"."""

    def shape(self, amounts: Mapping[str, int], default_cpu: bool = False) -> Shape:
        """With `default_cpu`, the CPU amount is not demanded of a bundle that has no CPU."""

    def add_node(self, amounts: Mapping[str, int]) -> int: ...
    def remove_node(self, node: int) -> list[int]:
        """Forget a node whose grants were all released. Return the groups that lost bundles."""

    def set_draining(self, node: int, draining: bool) -> None:
        """A draining node takes no new grant or bundle."""

    def grant(
        self, shape: Shape, group: int = 0, bundle: int = -1, nodes: NodeSet | None = None, prefer: int = -1
    ) -> int:
        """Charge one node, or one bundle of `group` (-1: any). Return the grant, or 0 if none has room.

        Work without GPUs takes the node `prefer` when it has room. An indexed grant may swap two
        identical unpinned bundles, and pins the one that it charges.
        """

    def release(self, grant: int) -> None: ...
    def lend(self, grant: int) -> None:
        """Make the grant's CPUs available to others. Lending twice is lending once."""

    def reclaim(self, grant: int) -> None:
        """Take lent CPUs back at once. What is not free becomes a debt."""

    def grant_node(self, grant: int) -> int: ...
    def grant_bundle(self, grant: int) -> int:
        """The bundle's index as it is now, or -1 outside a group."""

    def grant_devices(self, grant: int) -> list[tuple[int, int]]:
        """(device, share) pairs, ascending."""

    def grant_amounts(self, grant: int) -> dict[str, int]: ...
    def could_ever_fit(
        self, shape: Shape, group: int = 0, bundle: int = -1, nodes: NodeSet | None = None
    ) -> bool:
        """Whether it would fit if nothing were granted or reserved in `group`."""

    def fit_after(
        self, shape: Shape, group: int, bundle: int, nodes: NodeSet | None, ending: Sequence[int]
    ) -> list[int] | None:
        """Those of `ending` that must be released for it to fit, earlier ones preferred, or None."""

    def hold_back(
        self, shape: Shape, group: int, bundle: int, nodes: NodeSet | None, ending: Sequence[int]
    ) -> int:
        """Grant the part that is free now of the place where it will fit after `ending`, or return 0."""

    def reserve(
        self,
        shapes: Sequence[Shape],
        strategy: str,
        within: int = 0,
        nodes: Sequence[NodeSet | None] | None = None,
    ) -> int:
        """Reserve every bundle or none, on nodes or inside another group. Return the group, or 0."""

    def could_reserve(
        self,
        shapes: Sequence[Shape],
        strategy: str,
        within: int = 0,
        nodes: Sequence[NodeSet | None] | None = None,
        ending: Sequence[int] | None = (),
    ) -> bool:
        """Whether `reserve` would succeed after `ending`; with None, if all of `within` were free."""

    def repair(self, group: int, nodes: Sequence[NodeSet | None] | None = None) -> bool:
        """Place again, all or none, the bundles that were lost with a node."""

    def unreserve(self, group: int) -> None:
        """Give back a group that has no grants and no inner groups."""

    def pin(self, group: int) -> None:
        """Fix every bundle's index, because the program has seen where they are."""

    def bundle_node(self, group: int, bundle: int) -> int:
        """-1 while the bundle is lost."""

    def total(self, group: int, member: int) -> dict[str, int]:
        """What a node (group 0) or a bundle has."""

    def free(self, group: int, member: int) -> dict[str, int]:
        """What it has left. Never negative; names with nothing left are 0."""

    def devices(self, group: int, member: int) -> list[tuple[int, int, int]]:
        """(device, share owned, share free) for each of its devices, ascending."""

# The per-call paths.

# Shared memory.

class Region:
    """Writable memory with the buffer protocol. It lasts as long as any view of it."""

    size: int

    @staticmethod
    def map(
        fd: int, offset: int, size: int, *, shared: bool, on_release: Callable[[], object] | None = None
    ) -> Region:
        """Map part of a file from a page boundary. `on_release` is called once it is unmapped."""

    @staticmethod
    def borrow(address: int, size: int, owner: object) -> Region:
        """Expose memory that stays valid while `owner` lives."""

    def populate(self, offset: int, size: int) -> None:
        """Fault in a range that starts on a page boundary, in one call."""

    def write(self, offset: int, data: bytes | bytearray | memoryview) -> None:
        """Copy `data` in, without the GIL if it is large."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

def punch_hole(fd: int, offset: int, size: int) -> bool:
    """Give a range of a file back to the system. False where the file system cannot."""
