import asyncio
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextvars import Context
from typing import Any, Final, Generic, Protocol, TypeVar

from aliquot._client.client import Client
from aliquot._client.state.lanes import CallLane
from aliquot._client.state.links import WorkerLink
from aliquot._client.state.references import Hold
from aliquot._client.state.streams import Stream
from aliquot._ids import JobID, TaskID
from aliquot._store.claims import Claim, Descriptor
from aliquot._wire.calls import CallSpec
from aliquot._wire.payloads import Payload

# The accounting. Amounts are integers in units of 1/WHOLE; a device is its position on its node.

WHOLE: Final[int]
CLUSTER: Final[int]  # The group number, 0, that stands for the nodes themselves.
MAX_BUNDLES: Final[int]
MAX_AMOUNT: Final[int]  # These three are in the user's terms, not in units.
MAX_NODE_CPUS: Final[int]
MAX_NODE_GPUS: Final[int]
GPU_MEMORY: Final[str]  # Bytes of one device. A request for it also has one unit of "GPU", its least share.
MODEL_PREFIX: Final[str]  # Of the resources that name a model of GPU.
IMPLICIT_PREFIX: Final[str]  # Every node has 1 of any resource whose name begins so.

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

    def add_node(
        self, amounts: Mapping[str, int], cards: Sequence[tuple[int, Sequence[str], int, int]] = ()
    ) -> int:
        """A card is (bytes or 0, the resources that name its model, NVLink island or -1, NUMA node or -1)."""

    def set_open(self, node: int, is_open: bool) -> None:
        """A closed node and its bundles take no work, but `could_ever_fit` counts them. Closings add up."""

    def cordon(self, node: int) -> None:
        """Close a node for good: for `could_ever_fit` it is gone, and its bundles are lost."""

    def vacate(self, node: int) -> list[int]:
        """Give back, as lost, the node's bundles that hold no grant at any depth. Return their groups."""

    def remove_device(self, node: int, device: int) -> None:
        """Grant it no more. Grants on it stay until they are released, and bundles on it become short."""

    def remove_node(self, node: int) -> list[int]:
        """Forget a node whose grants were all released. Return the groups that lost bundles."""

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

    def expect_end(self, grant: int, expected: bool) -> None:
        """Say whether the grant will end by itself. "Later", below, is when all such grants have ended."""

    def fits_later(
        self, shape: Shape, group: int = 0, bundle: int = -1, nodes: NodeSet | None = None
    ) -> bool: ...
    def could_reserve_later(
        self,
        shapes: Sequence[Shape],
        strategy: str,
        within: int = 0,
        nodes: Sequence[NodeSet | None] | None = None,
    ) -> bool: ...
    def supply(self, group: int, name: str, later: bool) -> tuple[int, int]:
        """The most of a resource that one node or bundle could grant at once, and what is free in all."""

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
        """Whether `reserve` would succeed after `ending`; with None, if all of `within` were free.

        In any `ending`, -N stands for what the bundles of group N take.
        """

    def reserve_after(
        self,
        shapes: Sequence[Shape],
        strategy: str,
        within: int,
        nodes: Sequence[NodeSet | None] | None,
        ending: Sequence[int],
    ) -> list[int] | None:
        """Those of `ending` that the placement found after them needs, earlier ones preferred, or None."""

    def repair(self, group: int, nodes: Sequence[NodeSet | None] | None = None, end: int = ...) -> bool:
        """Place, all or none, the bundles before `end` that have no place: lost ones, and new ones."""

    def resize(
        self, group: int, shapes: Sequence[Shape], nodes: Sequence[NodeSet | None] | None = None
    ) -> list[int]:
        """Add bundles at the end, for `repair` to place, and retire those whose shapes are now empty.

        A bundle that asks for nothing is never placed. Return the inner groups that lost bundles.
        """

    def displace(self, group: int, bundle: int) -> list[int]:
        """Retire a bundle, whose index is then a lost one's. Return the groups that lost bundles."""

    def is_retired(self, grant: int) -> bool:
        """Whether its bundle is retired: closed, and kept only until its grants are released."""

    def return_retired(self) -> list[tuple[int, int]]:
        """Give back the retired bundles that are empty. Return (group around it, node) for each."""

    def short_bundles(self) -> list[tuple[int, int]]:
        """(group, index) of each bundle that lacks a failed device, outer groups first."""

    def mend(self, group: int, bundle: int) -> bool:
        """Give a short bundle other devices where it is. Return whether it is whole."""

    @property
    def is_mending(self) -> bool:
        """Whether any bundle is retired, or may be short."""

    def layout(self, group: int) -> tuple[tuple[int, tuple[Any, ...]], ...]:
        """For each bundle, its node or -1, and plain values that say the rest to `restore_group`."""

    def take_changed_groups(self) -> list[int]:
        """Those whose layout has changed since the last call."""

    def restore_group(
        self,
        shapes: Sequence[Shape],
        strategy: str,
        within: int,
        nodes: Sequence[NodeSet | None] | None,
        layout: Sequence[tuple[int, Sequence[Any]]],
    ) -> int:
        """Reserve exactly these places, closed or not. Return the group, or 0 if any is not free."""

    def grant_place(self, grant: int) -> tuple[Any, ...]:
        """Plain values that say, but for the node, exactly what is charged where."""

    def restore_grant(self, group: int, node: int, place: Sequence[Any]) -> int:
        """Charge a `grant_place` again, closed or not, or return 0. Only CPUs may go into debt."""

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

MAX_FRAME: Final[int]
FIRST_FAILURE: Final[int]  # Payload kinds from this one up are errors.
BOARD_SIZE: Final[int]
CALL: Final[int]
RESULT: Final[int]
DEFINE: Final[int]
FORGET: Final[int]

class FrameError(ValueError): ...

def encode_message(message: object) -> bytes: ...
def decode_message(body: bytes) -> Any:
    """Arrays come back as tuples."""

class FrameDecoder:
    def feed(self, data: bytes) -> list[Any]: ...

class Channel:
    """One end of a connection. It never blocks, and owns its descriptor."""

    ended: Final[bool]
    fault: Final[str]  # Why it ended, if the peer did not simply go.
    fd: Final[int]
    unsent: Final[int]

    def __init__(self, fd: int = -1) -> None: ...
    def send(self, message: object) -> None: ...
    def post(self, message: object, descriptor: int = -1) -> None:
        """Leave the write to the next flush; in a poller, that is a millisecond away at most.

        The channel closes `descriptor` once the peer has its copy.
        """

    def flush(self) -> bool:
        """Write what the socket takes, and say whether that was everything."""

    def cork(self) -> None:
        """Hold back later messages until this cork is taken out."""

    def uncork(self) -> None:
        """Take out the oldest cork."""

    def take_unsent(self) -> bytes:
        """For a channel with no socket, whose owner carries the bytes."""

    def receive(self) -> list[Any]: ...
    def take_descriptor(self) -> int:
        """The next descriptor that the peer sent, or -1 if this process had no room for it."""

    def break_off(self, fault: str) -> None: ...
    def close(self) -> None: ...

class Lock:
    """Re-entrant. While it is held, neither signal handlers nor the garbage collector run."""

    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...
    def is_held(self) -> bool:
        """By this thread."""

    def keep(self, value: object) -> None:
        """Keep `value` alive until the lock is released, since freeing it may run the program's code."""

_Chore = TypeVar("_Chore", bound=Callable[[], object])

class Finalizer(Generic[_Chore]):
    """Hands `chore`, unless that is None by then, to `defer` when it is freed. It runs no bytecode."""

    chore: _Chore | None

    def __init__(self, defer: Callable[[Callable[[], object]], None], chore: _Chore) -> None: ...

class Waiter:
    missing: int
    def wake(self) -> None: ...

class Poller:
    """All of a process's channels. Their handlers run under `lock`, and must not block."""

    lock: Final[Lock]
    fd: Final[int]  # Readable when `poll` has work.
    closed: Final[bool]
    has_chores: Final[bool]
    run_timers: Callable[[], None] | None  # For a wait on the background thread to call.

    def add(
        self, channel: Channel, fd: int, on_messages: Callable[[list[Any]], None], on_end: Callable[[], None]
    ) -> None: ...
    def remove(self, channel: Channel) -> None: ...
    def flush(self) -> bool: ...
    def close(self) -> None: ...
    def abandon(self) -> None: ...
    def wait(self, waiter: Waiter, timeout: float = -1, longest_sleep: float = ...) -> bool:
        """Handle messages until the waiter is satisfied. False on a timeout, or once closed."""

    def spin(self, seconds: float) -> bool:
        """Look for something to read, once and then for this long, without sleeping."""

    def poll(self) -> None: ...
    def wait_in_background(self, timeout: float) -> None: ...
    def wake_background(self) -> None: ...
    def defer(self, chore: Callable[[], object]) -> None:
        """Have the background thread run a chore soon, under the lock. This takes no lock."""

    def run_chores(self) -> None:
        """Call under the lock."""

_T_co = TypeVar("_T_co", covariant=True)

class ObjectRef(Generic[_T_co]):
    """A value that exists, or will: pass it to `get`, await it, or give it to another call."""

    _id: Final[int]
    _client: Final[Client]
    _payload: Final[Payload]
    _done: Final[bool]
    _failed: Final[bool]
    _unfetched: bool
    _call: Call | None
    _task: int
    _copying: ObjectRef[None] | None
    _contained: object  # Keeps alive what the payload refers to.
    _hold: Finalizer[Hold] | None
    _unseen: Finalizer[Callable[[], object]] | None

    def __init__(self, id: bytes) -> None: ...
    def _resolve(self, payload: object) -> None: ...
    def _listen(self, listener: Callable[[ObjectRef[Any]], object]) -> None: ...
    def _unlisten(self, listener: Callable[[ObjectRef[Any]], object]) -> None: ...
    def hex(self) -> str: ...
    def binary(self) -> bytes: ...
    def is_nil(self) -> bool: ...
    def task_id(self) -> TaskID: ...
    def job_id(self) -> JobID: ...
    @classmethod
    def size(cls) -> int: ...
    @classmethod
    def nil(cls) -> ObjectRef[Any]: ...
    @classmethod
    def from_random(cls) -> ObjectRef[Any]: ...
    @classmethod
    def from_hex(cls, hex_id: str) -> ObjectRef[Any]: ...
    def future(self) -> Future[_T_co]: ...
    def as_future(self) -> asyncio.Future[_T_co]: ...
    def _on_completed(self, callback: Callable[[_T_co | BaseException], object]) -> None: ...
    def _on_ready(self, callback: Callable[[None], object]) -> Callable[[], None]: ...
    async def _ready(self) -> ObjectRef[_T_co]: ...
    def add_done_callback(
        self, callback: Callable[[ObjectRef[_T_co]], object], *, context: Context | None = None
    ) -> None: ...
    def remove_done_callback(self, callback: Callable[[ObjectRef[_T_co]], object]) -> int: ...
    def done(self) -> bool: ...
    def cancel(self, msg: object = None) -> bool: ...
    def cancelled(self) -> bool: ...
    def result(self) -> _T_co: ...
    def exception(self) -> BaseException | None: ...
    def __await__(self) -> Generator[Any, None, _T_co]: ...

def new_reference(client: object, id: int) -> ObjectRef[Any]: ...
def is_scalar(value: object) -> bool:
    """Whether the value is small, and msgpack gives it back exactly."""

def count_ready(refs: list[Any], client: object, distinct: bool) -> int:
    """How many are done, or -1 unless all are references of `client` (and, if asked, distinct)."""

def block_on(
    poller: Poller, refs: list[ObjectRef[Any]], needed: int, timeout: float, ends_on_failure: bool
) -> bool: ...
def listen_if_expected(poller: Poller, ref: ObjectRef[Any], listener: Callable[[Any], object]) -> bool:
    """Add the listener, if the value is already on its way."""

def split_ready(refs: list[Any], most: int) -> tuple[list[Any], list[Any]]: ...
def load_all(refs: list[ObjectRef[Any]], load: Callable[[ObjectRef[Any]], Any]) -> list[Any]: ...

ID_BLOCK_BITS: Final[int]

class Ids:
    """`ask_for_block` is called when half a block is left, and leads to a `supply`."""

    wait_for_block: Callable[[], object] | None  # Called for each id of a block's last quarter.

    def __init__(self, block: int, ask_for_block: Callable[[], object]) -> None: ...
    def supply(self, block: int) -> None: ...
    def take(self, count: int = 1) -> int: ...

class Template:
    number: Final[int]
    spec: Final[CallSpec]
    retries: Final[int]

    def __init__(self, number: int, spec: CallSpec, retries: int) -> None: ...

class Call:
    id: Final[int]
    template: Final[Template]
    lane: CallLane
    link: WorkerLink | None
    arguments: tuple[object, ...] | None  # Scalars, unless `packed` has them.
    packed: Payload
    inputs: Sequence[tuple[int | str, Payload]] | None  # References stand in until all have values.
    returns: ObjectRef[Any] | list[ObjectRef[Any]] | Stream | None
    pins: object
    parent: Received | None
    retries: int
    unresolved: int
    cancelled: bool
    forced: bool
    lease: Final[int]
    turn: Final[int]  # Its position among the calls of its lease.

    def __init__(self, id: int, template: Template, lane: Lane) -> None: ...

class Link:
    """A subclass adds `on_other_frame(frame)`."""

    channel: Final[Channel]
    in_flight: Final[dict[int, Call]]
    lane: CallLane | None
    lease: int
    turns: int

    def lead_to(self, node: str, local_blobs: object) -> None:
        """Name the worker's node, and what announces and takes over the blobs in calls and replies."""

    def forget(self, function: int) -> None:
        """Have the worker drop this caller's templates, and the function with this id."""

    def on_frames(self, frames: list[Any]) -> None: ...

class Lane:
    """A subclass adds `on_backlog()` and `on_progress(link)`."""

    lock: Final[Lock]
    queue: Final[deque[Call]]
    open_links: Final[deque[WorkerLink]]
    window: int
    widest_window: int  # 0 keeps the window as it is.
    turn_limit: int
    patience: int
    cancelled_in_queue: int
    microseconds_per_call: Final[float]  # A moving average.
    results: Final[int]
    has_backlog: bool
    direct: bool  # Whether compiled code may submit without the subclass's checks.

    def __init__(self, lock: Lock, window: int, widest_window: int) -> None: ...
    def submit(self, call: Call) -> None: ...
    def refill(self, link: Link) -> None:
        """Send what is queued and fits, and offer the link to later calls."""

    def withdraw(self, link: Link) -> None: ...
    def narrow(self) -> None:
        """Stop pipelining until calls prove short again."""

class _Signature(Protocol):
    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

class Invoker:
    template: Final[Template]
    lane: Final[CallLane]
    pins: Final[object]
    signature: Final[_Signature]
    proven: Final[set[object]]  # Shapes of arguments that need no more checks.

    def __init__(
        self,
        template: Template,
        lane: Lane,
        pins: object,
        signature: _Signature,
        ids: Ids,
        client: Client,
        pack: Callable[[object], tuple[Payload, Sequence[object]]],
        submit_any: Callable[[Invoker, tuple[Any, ...], dict[str, Any]], Any],
        running: Callable[[], Received | None] | None,
    ) -> None: ...
    def invoke(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

ITEM: Final[int]
RESULTS: Final[int]
STORED: Final[int]
PICKLED: Final[int]
HANDED_OVER: Final[int]

def put_if_tiny(client: object, ids: Ids, most_bytes: int, value: object) -> ObjectRef[Any] | None:
    """A reference that has `value` as its payload, if that is a scalar of at most `most_bytes`."""

def argument_shape(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object: ...
def are_scalars(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the arguments can travel as they are, unpickled."""

class Board:
    """Memory that a worker shares with its agent: the lease's claims, recent calls, unsent replies."""

    def __init__(self, fd: int) -> None: ...
    def show_titles(self, address: int, size: int, idle: bytes) -> None:
        """From now on, keep the running call's name, or else `idle`, in the `size` bytes at `address`."""

    def open_lease(self, lease: int) -> None: ...
    def claim(self, lease: int) -> bool:
        """Take the lease's next call, unless the lease was closed."""

    def close_lease(self, lease: int) -> int:
        """Let no more calls start. Return how many did, or -1 if a later lease has replaced it."""

    def begin(self, call: int, caller: int, name: bytes) -> int: ...
    def end(self, slot: int, failed: bool) -> int:
        """Return the call's duration in microseconds."""

    def latest_name(self) -> str: ...
    def history(self) -> list[tuple[int, int, str, float, float | None, bool]]:
        """(call, caller, name, start, end, failed) for the most recent calls, oldest first."""

    def reply(self, channel: Channel, frame: object, more_follow: bool) -> None:
        """Send a reply. One held back for coalescing is journalled, so that a crash cannot lose it."""

    def last_replies(self) -> bytes: ...

class Target:
    """A function or a method, with the options that one caller gave it."""

    spec: Final[CallSpec]
    streams: Final[bool]
    is_special: Final[bool]  # It has max_calls, or captures its children.
    function: Any
    retry_on: tuple[type[BaseException], ...]

    def __init__(self, spec: CallSpec) -> None: ...

class Received:
    """A call, from its arrival at a worker to its reply."""

    caller: Final[Inbox]
    target: Final[Target]
    frame: Final[tuple[Any, ...]]
    id: Final[int]
    lease: Final[int]
    begun: Final[bool]
    returned: bool
    cancelled: bool
    hands_over: bool  # References were held for its caller.
    consumed: int  # Of its stream's items.
    interrupt: Callable[[Received], object] | None  # Set while a cancellation can stop it.
    resume: Callable[[], object] | None  # Wakes its stream, which may be waiting for the reader.

    def begin(self, board: Board) -> Sequence[Any] | None:
        """Record the start. Return the arguments, if they are plain and the function is loaded."""

    def end(self, board: Board, failed: bool) -> int:
        """Record the end. Return the microseconds taken, or -1 if it has been answered already."""

    def answer_if_plain(self, board: Board, value: object, more_follow: bool) -> bool: ...

class Inbox:
    """A worker's connection from one caller. A subclass adds `on_other_frame(*frame)`."""

    channel: Final[Channel]
    client: Final[int]
    targets: Final[dict[int, Target]]
    unanswered: Final[dict[int, Received]]
    is_local: bool  # Whether the caller is on this node.
    store: DirectStore | None
    lease: int

    def __init__(self, client: int, accept: Callable[[list[Received]], None]) -> None: ...
    def on_frames(self, frames: list[Any]) -> None: ...
    def partial_bytes(self) -> int:
        """How much has come of a frame that is not complete yet."""

# Shared memory.

def memfd_create(name: str) -> int: ...
def pidfd_open(pid: int) -> int: ...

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

    @staticmethod
    def allocate(size: int) -> Region:
        """Private memory on a 64-byte boundary, not cleared."""

    def stop_sharing(self, fd: int, offset: int) -> bool:
        """Map the same range again, so that later writes do not reach the file. False if they did not."""

    def make_private(self) -> None:
        """Copy each page of a mapping that is not shared, so that changes to the file no longer show."""

    def populate(self, offset: int, size: int) -> None:
        """Fault in a range that starts on a page boundary, in one call."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

def punch_hole(fd: int, offset: int, size: int) -> bool:
    """Give a range of a file back to the system. False where the file system cannot."""

class Windows:
    """Lends ranges of one private mapping, and undoes what was written to each when it comes back."""

    def __init__(self, whole: Region) -> None: ...
    def open(self, offset: int, size: int, on_release: Callable[[], object]) -> Region | None:
        """None if the range is lent already, or lies outside the mapping."""

    def close(self) -> None:
        """Give up the one descriptor. Open windows stay as they are."""

# Pickled values.

INLINE_LIMIT: Final[int]  # A larger value goes through the store, and a larger array is read-only.

class Part:
    source: Final[object]
    offset: Final[int]
    size: Final[int]

    def __buffer__(self, flags: int, /) -> memoryview: ...

class Pickled:
    """A value too large to send inline. It points into the value, so write it out before that can change."""

    size: Final[int]
    parts: Final[list[Part]]  # Those that have to be written.

    @staticmethod
    def of_bytes(data: bytes) -> Pickled:
        """For a value that was to be sent inline."""

    def can_build_around(self, region: Region, offset: int) -> bool:
        """Whether the buffers inside `region` fill half of it, and the other parts fit in `offset` bytes."""

    def build_around(self, region: Region, offset: int) -> None:
        """Leave in place the buffers inside `region`, which lies at `offset`."""

    def tobytes(self) -> bytes: ...
    def write_into(self, region: Region, offset: int) -> None:
        """Copy it in: without the GIL if it is large, and on several cores if it is huge."""

def pack_plain(value: object) -> bytes | Pickled | None:
    """None unless it is a few scalars and NumPy arrays, in tuples, lists and dictionaries."""

def unpack(data: bytes | Region) -> Any:
    """Rebuild a value. Its large buffers are views of a `Region`, which must be the reader's own."""

SERIALIZERS: Final[dict[type, Any]]  # Those that the program has registered.

class Buffers:
    """A pickler's file, `reducer_override` and `buffer_callback`."""

    capturing: int  # How many functions and classes the pickler is inside. What they capture is writable.
    latest: Final[object]  # The last thing that `reduce` was given.
    storages: Final[dict[tuple[int, int], Any]]  # Of torch, by address and size.

    def __init__(self, reduce_other: Callable[[Any], Any]) -> None: ...
    def write(self, chunk: Any) -> None: ...
    def reduce(self, value: Any) -> Any: ...
    def reduce_array(self, array: Any, stays_writable: bool = False) -> Any: ...
    def offer(self, buffer: Any) -> bool: ...
    def admit(self, size: int) -> bool:
        """Say whether the reader gets a copy of `size` more bytes, and count them if so."""

    def defer(self, contents: Callable[[], memoryview]) -> object:
        """Stand in for a buffer that is known only when pickling ends. Its reader may write to it."""

    def finish(self) -> bytes | Pickled:
        """The value, as bytes if it fits `INLINE_LIMIT`. Then this is ready for the next."""

# Slots. `_core/store/slots.hpp` has the protocol.

MOST_SLOTS: Final[int]
SLOT_TABLE_SIZE: Final[int]

class LocalBlob:
    """This process's hold on a blob in a slot, which ends when this is freed."""

    _id: Final[int]
    slot: Final[int]  # Negative if the agent adopted the blob before it was taken over.
    offset: Final[int]
    size: Final[int]
    is_local: Final[bool]  # False once it is released, handed over or announced.
    reference: Final[Any]

    def end_writing(self) -> bool: ...
    def hand_over(self, client: int) -> bool: ...
    def become(self, reference: ObjectRef[Any]) -> bool:
        """From now on, hold the blob by this reference. False if it is no longer local."""

    def release(self) -> None: ...

class SlotPin:
    """Keeps a blob where it is, until this is released or freed."""

    offset: Final[int]
    size: Final[int]

    def release(self) -> None: ...

class ClientSlots:
    """A client's use of the table at `offset`. It finds nothing in a forked child, or with no table."""

    def __init__(
        self,
        fd: int,
        offset: int,
        client: int,
        defer: Callable[[Callable[[], object]], None],
        discard: Callable[[int], None],
        export: Callable[[LocalBlob], Any],
    ) -> None:
        """`discard` is deferred when an adopted blob is released. `export` is a blob's `__reduce__`."""

    def take(self, id: int, size: int) -> LocalBlob | None: ...
    def take_over(self, id: int, size: int) -> LocalBlob: ...
    def find(self, id: int) -> LocalBlob | None: ...
    def all(self) -> list[LocalBlob]: ...
    def pin(self, id: int) -> SlotPin | None: ...
    def detach(self) -> None: ...

class MappedFile:
    """The part of `StoreFile` that compiled code needs."""

    _file: Descriptor | None
    _shared: Region | None  # The whole file, for writing.
    _windows: Windows | None
    _forks: list[Claim]  # One for each fork under way. Any of them covers all that is in use.
    _detached: bool
    _in_use: Final[dict[weakref.ref[Region], tuple[int, int]]]

    def __init__(self, file: Descriptor) -> None: ...
    def _note_use(self, region: Region, offset: int, size: int) -> None:
        """The range is in use for as long as `region` lives."""

class DirectStore:
    """Writes and reads blobs where that takes no waiting and no new mapping. Otherwise it returns None."""

    def __init__(
        self, slots: ClientSlots, arena: MappedFile, ids: Ids, node: str, drafts: dict[Any, Any]
    ) -> None:
        """While there are `drafts`, calls leave their values to `Blobs`."""

    def write(self, pickled: Pickled) -> LocalBlob | None: ...
    def view(self, blob: int, only_plain: bool = False) -> Region | None:
        """The blob stays pinned for as long as this lives."""

class SlotTable:
    """The agent's use of the table. Raises `MemoryError` if it cannot be mapped."""

    def __init__(self, fd: int, offset: int) -> None: ...
    def open(self, slot: int, offset: int, room: int) -> None: ...
    def keep(self, slot: int, blob: int, size: int) -> None: ...
    def adopt(self, slot: int, blob: int) -> int: ...
    def withdraw(self, slot: int) -> bool: ...
    def free(self, slot: int) -> None: ...
    def retire(self, slot: int) -> bool: ...
    def forget(self, client: int) -> None: ...
    def close(self) -> None: ...
    def find(self, blob: int) -> int | None: ...
    def best_fit(self, size: int) -> int | None: ...
    def size_in(self, slot: int) -> int: ...
    def free_slots(self) -> dict[int, int]:
        """Each with the latest blob that it had, as in `taken_slots`."""

    def taken_slots(self) -> dict[int, int]: ...
    def finished_slots(self) -> list[int]:
        """Those that are retired and have no reader."""

    def count_retired(self) -> int: ...
    def idle_bytes(self) -> int: ...
    def readers(self) -> dict[int, list[int]]: ...
    def take_recently_read(self) -> list[int]:
        """The blobs that were pinned since the last call."""

# The autoscaler's search. `autoscaler._packing.problem` names the fields of these tuples.

_Capacity = tuple[tuple[int, ...], int, tuple[int, ...], int]
_Item = tuple[tuple[int, ...], int, tuple[int, ...], object, object]
_Contents = tuple[tuple[int, int], ...]

def take_from_capacity(
    free: _Capacity, item: _Item, most: int
) -> tuple[int, tuple[int, ...], int, tuple[int, ...]]:
    """Put up to `most` of the item onto the node. Return how many went in, and the fields of what is left."""

class LoadSearch:
    """Randomised, but the same calls give the same answers."""

    work: Final[int]  # Done so far. A unit takes about 15 ns, but no clock is read.

    def __init__(
        self,
        items_by_size: Mapping[int, Sequence[_Item]],
        capacities: Sequence[_Capacity],
        guests: Sequence[Sequence[int]],
    ) -> None:
        """A bin is a position in `capacities`, and `guests` lists the items that each may hold.

        For each size of device among the bins, `items_by_size` has all the items, with bytes made shares.
        """

    def enrich(
        self,
        starts: Iterable[tuple[int, _Contents]],
        prices: Sequence[float],
        counts: Sequence[int],
        steps: int,
    ) -> list[tuple[float, int, _Contents]]:
        """From each bin and contents, reach a dearer load within `counts`: its price, bin and contents."""
