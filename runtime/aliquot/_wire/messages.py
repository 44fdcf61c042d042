"""The messages among clients (drivers and workers), agents and the controller.

A client has one connection, to its node's agent. The agent answers what concerns its own machine and
passes the rest to the controller, in order. On the wire a message is (number of its type, fields). So is
a query inside a message, since its field admits several types.
"""

from typing import Any, get_args

from aliquot._core import FrameError
from aliquot._wire.payloads import Payload
from aliquot._wire.queries import Query, Question
from aliquot._wire.specs import ActorSpec, Grant, GroupSpec, Identity, JobSpec, Needs, NodeSpec, TaskSpec
from aliquot._wire.tuples import NamedTuple

Message = tuple[Any, ...]


# From a client to the controller. A `reply` is the id that an Answer will carry, or 0 for none.


class Join(NamedTuple):
    job: JobSpec
    version: str


class Ask(NamedTuple):
    reply: int
    query: Query


class OpenLane(NamedTuple):
    lane: int
    spec: TaskSpec


class Want(NamedTuple):
    """`tasks` wait for a lease, as counted when the caller had heard of `leases_seen` leases."""

    lane: int
    tasks: int
    leases_seen: int
    name: str


class TakeBack(NamedTuple):
    """Start no more of the lease's calls."""

    lease: int


class ReturnLease(NamedTuple):
    """The caller has nothing in flight on it, and will send nothing more."""

    lease: int


class KillLease(NamedTuple):
    lease: int


class CreateActor(NamedTuple):
    reply: int
    spec: ActorSpec


class WatchActor(NamedTuple):
    actor: int


class KillActor(NamedTuple):
    actor: int
    no_restart: bool


class CreateGroup(NamedTuple):
    reply: int
    spec: GroupSpec


class RemoveGroup(NamedTuple):
    group: int


class Share(NamedTuple):
    """A reference is about to leave the process that made it."""

    object: int
    done: bool
    payload: Payload


class Promise(NamedTuple):
    """The sender has taken over the calls that will make these objects."""

    objects: tuple[int, ...]


class Resolve(NamedTuple):
    object: int
    payload: Payload


class Hold(NamedTuple):
    objects: tuple[int, ...]
    holder: int


class Drop(NamedTuple):
    holds: tuple[tuple[int, int], ...]  # An object, and how many times it was held.


class Fetch(NamedTuple):
    objects: tuple[int, ...]


class Cancel(NamedTuple):
    """Passed on to the process that made the call."""

    object: int
    force: bool
    recursive: bool


class Made(NamedTuple):
    """This blob, on another node, is a result of the sender's call."""

    blob: int
    name: str
    call: int
    refusal: str  # Why the sender would not run the call again. Empty if it would.


class Remade(NamedTuple):
    """What takes the place of a lost blob: a new result, or a failure."""

    blob: int
    payload: Payload


# From a worker to the controller.


class Started(NamedTuple):
    pid: int


class Imported(NamedTuple):
    """To its agent: the actor could as well have been born with this module, had these been set before."""

    module: str
    variables: dict[str, str]


class Constructed(NamedTuple):
    own_repr: str = ""  # What the actor's class says of the instance, if it has a `__repr__`.


class Ending(NamedTuple):
    """The worker is about to exit, and another would do no better."""

    failure: Payload


class LeaseDone(NamedTuple):
    lease: int
    started: int
    spent: bool  # It reached max_calls, and exits.


class Blocked(NamedTuple):
    lease: int
    blocked: bool


class HungUp(NamedTuple):
    """The worker lives, but could not take or keep a caller's connection. Passed on to that caller."""

    worker: int
    caller: int
    reason: str


# From the controller to a client.


class Welcome(NamedTuple):
    """The agent adds what it knows, and the arena's descriptor."""

    identity: Identity


class Answer(NamedTuple):
    """The reply to a request, or the value of a fetched object."""

    id: int
    payload: Payload


class Leased(NamedTuple):
    lane: int
    lease: int
    worker: int
    node: str
    address: str


class LeaseClosed(NamedTuple):
    """The calls from turn `started` on will never run there. The agent tells the controller the same way."""

    worker: int
    lease: int
    started: int


class Recount(NamedTuple):
    """The client left a lease unused, and may be suspended. It gets no more until it sends Want again."""


class Remake(NamedTuple):
    """These results of the client's tasks were lost. It answers each with a Remade."""

    blobs: tuple[int, ...]


class Unneeded(NamedTuple):
    """A blob that the client has offered to make again was freed."""

    blob: int


class HeadFailed(NamedTuple):
    """The controller has raised an exception, and the runtime is ending."""

    reason: str


class LaneFailed(NamedTuple):
    lane: int
    failure: Payload


class ActorAt(NamedTuple):
    actor: int
    worker: int
    node: str
    address: str


class ActorDead(NamedTuple):
    actor: int
    failure: Payload


class WorkerGone(NamedTuple):
    worker: int
    lease: int
    started: int  # Calls of `lease` from this turn on never began.
    failure: Payload
    retriable: bool
    last_replies: bytes
    unreachable: bool  # Its node was lost, so its connections may never close.


class Output(NamedTuple):
    label: str  # Empty for the runtime's own warnings.
    stream: int
    lines: tuple[str, ...]


class BeginLease(NamedTuple):
    """To a worker. Its agent opens the lease on the board first."""

    lease: int
    grant: Grant


class EndLease(NamedTuple):
    """To a worker. If `now`, its agent closes the lease on the board first; if not, others are waiting."""

    lease: int
    now: bool


class Retire(NamedTuple):
    """To a worker: exit once nothing depends on this process."""


class Preempt(NamedTuple):
    """To a worker: begin no more calls, and exit. Its agent kills it when the grace period is over."""

    grace_period: float


class BecomeActor(NamedTuple):
    spec: ActorSpec
    inputs: tuple[tuple[int | str, Payload], ...]
    grant: Grant
    restarts: int


# Between a client and its agent.


class KeepSnapshot(NamedTuple):
    """The one message of its connection, with the archive's descriptor. The Answer is None, or a refusal."""

    job: int
    uri: str
    has_archive: bool  # If not, the job only joins those that use a snapshot which the cluster has.


class OutputBacklog(NamedTuple):
    """From a driver: while `full`, its stdout is far behind, and its workers' prints should wait."""

    full: bool


class Connect(NamedTuple):
    worker: int
    node: str
    address: str


class Connected(NamedTuple):
    """Comes with a socket, unless the worker is gone or there is an `error`."""

    worker: int
    has_socket: bool
    error: str


class Caller(NamedTuple):
    """To a worker, with a socket."""

    client: int
    is_local: bool = False  # Whether it is on the worker's node.


class Allocate(NamedTuple):
    reply: int
    blob: int
    size: int


class Seal(NamedTuple):
    """The agent passes it on, and the controller answers."""

    reply: int
    blob: int
    size: int


class Pin(NamedTuple):
    reply: int
    blob: int


class Prefetch(NamedTuple):
    """These are about to be pinned, in this order. It has no answer."""

    blobs: tuple[int, ...]


class Unpin(NamedTuple):
    pin: int  # The `reply` of the Pin that this undoes, answered or not.


class Discard(NamedTuple):
    """Undoes an Allocate, answered or not, or frees an adopted blob, unless the blob has been sealed."""

    blob: int


class Adopted(NamedTuple):
    """The agent has taken charge of a blob that the client held in a slot. A Seal or a Discard follows."""

    blob: int


class CollectGarbage(NamedTuple):
    """To a client, when the store is full."""


class GarbageCollected(NamedTuple):
    """Follows the Drops and Unpins that the collection led to."""


class SpillFile(NamedTuple):
    """Comes with the file's descriptor, before an Allocate or a Pin is answered with a place in it."""


# From an agent to the controller.


class NodeJoined(NamedTuple):
    spec: NodeSpec


class NodeLost(NamedTuple):
    reason: str


class DriverLeft(NamedTuple):
    client: int


class WorkerExited(NamedTuple):
    """The worker's whole process tree is gone."""

    worker: int
    pid: int
    code: int | None
    signal: int | None
    stderr_tail: str
    start_error: str | None
    started: int  # How many calls of its last lease began.
    last_replies: bytes
    history: tuple[tuple[Any, ...], ...]
    lease: int = 0  # The last that its agent had heard of.


class Printed(NamedTuple):
    worker: int
    pid: int
    stream: int
    lines: tuple[str, ...]
    call: str = ""  # The name of its latest call. One lease can carry many functions.


class MemoryShort(NamedTuple):
    used: int
    limit: int


class DeviceFailed(NamedTuple):
    device: int  # Its position on the node.
    reason: str  # As in "it has fallen off the bus (Xid 79)".


class GpuOverrun(NamedTuple):
    """A capped worker's process tree uses more of a device's memory than its budget."""

    worker: int
    device: int
    used: int
    budget: int
    fatal: bool  # If not, its job is only warned.
    spared: str = ""  # Why it is not fatal, if its policy says that it should be.


# A GPU's used and total bytes, its utilisation in percent, and the bytes that each worker uses.
DeviceLoad = tuple[int, int, int | None, dict[int, int]]


class GpuLoad(NamedTuple):
    """Sent now and then, for the GPUs' history. It does no harm to lose one."""

    gpus: tuple[DeviceLoad | None, ...]


class BlobCopied(NamedTuple):
    blob: int


class BlobNotCopied(NamedTuple):
    """A CopyBlob has failed."""

    blob: int


class Stopping(NamedTuple):
    """The agent was told to stop, and asks to be drained within this time."""

    seconds: float


class Locate(NamedTuple):
    blob: int


# From the controller to an agent.


class AddJob(NamedTuple):
    job: int
    spec: JobSpec
    public_id: int


class DropJob(NamedTuple):
    job: int


class StartWorker(NamedTuple):
    worker: int  # Also the number of its first block of ids.
    job: int
    runtime_env: bytes
    visible_gpus: tuple[int, ...]
    threads: int
    is_actor: bool
    gpu_shares: tuple[tuple[int, int], ...] = ()  # As in its Grant, which it keeps for life.
    gpu_memory: int = 0  # The bytes that it asked for on each device, if it asked in bytes.
    class_digest: int = 0  # The same for actors with the same code.


class KillWorker(NamedTuple):
    worker: int
    grace: float


class KeepSmallValues(NamedTuple):
    """Whether the agent is to store the small values that its clients share, in place of the head."""

    keep: bool


class FreeBlob(NamedTuple):
    blob: int


class CopyBlob(NamedTuple):
    """Fetch it, as the node that has it is being drained."""

    blob: int


class Draining(NamedTuple):
    """The node is being drained: if it loses its lease, its agent does not join again."""


class Dismiss(NamedTuple):
    """The node was drained: its agent exits."""


class Located(NamedTuple):
    blob: int
    addresses: tuple[str, ...]  # Of the agents that have it.
    size: int
    source: str = ""  # The agent to try first. It may still be receiving the blob itself.


# Between the head and the agents of other nodes.


class Admitted(NamedTuple):
    refusal: str
    epoch: Any = None  # The fields of the head's Epoch.
    lease: float = 0.0  # In seconds.


class Routed(NamedTuple):
    """A message from or for a client of the node, or its agent if `client` is 0."""

    client: int
    frame: Any
    serial: int = 0  # Counts up over a node's messages, so that a new head can tell which it has carried out.


class Disconnect(NamedTuple):
    """The controller refused a message of this client, so its agent closes its connection."""

    client: int


class AgentGone(NamedTuple):
    address: str


# From the controller to an agent, which remembers them for the next head.


class Lent(NamedTuple):
    """Comes before a BeginLease, and says whose lease it is."""

    worker: int
    caller: int
    caller_node: str
    lane: Any  # The frame of the caller's OpenLane.
    name: str
    group: int  # The one that is charged, which for a job inside a reservation the lane does not name.
    place: Any  # What the ledger needs to charge the same devices again.
    depth: int
    key: Any


class LeaseReturned(NamedTuple):
    worker: int
    lease: int


class HeldFor(NamedTuple):
    """A worker on `node` has held objects in the name of this node's client, in its message `serial`."""

    holder: int
    objects: tuple[int, ...]
    node: str
    serial: int


class Checkpoint(NamedTuple):
    """All that the node sent before its last Checkpointed but one has had its full and lasting effect."""


# From an agent to the controller, on the same subject.


class Checkpointed(NamedTuple):
    forgotten: int  # No message up to this serial will be sent again.


class ClientReport(NamedTuple):
    """To a new head: what one client has said and heard."""

    facts: tuple[Any, ...]  # The frames of the messages that made it what it is.
    lanes: tuple[tuple[Any, int], ...]  # The frame of each OpenLane, and how many leases it has had.
    holds: dict[int, int]
    fetching: tuple[int, ...]
    watched: tuple[int, ...]
    callees: dict[int, str]  # The workers that it may be calling, with their nodes.
    leases: dict[int, int]  # Those that it takes to be open, with their workers.


class NodeReport(NamedTuple):
    """Ends a node's report, after its ClientReports and the messages that the old head may have missed."""

    jobs: tuple[Any, ...]  # The frame of each AddJob.
    blobs: tuple[int, ...]
    holds_heard: dict[str, int]  # The serial of the latest HeldFor from each node.


# Between the controller and a client or an agent, on behalf of a process that observes.


class Inquiry(NamedTuple):
    asker: int
    reply: int
    question: Question


class Finding(NamedTuple):
    asker: int
    reply: int
    value: Any


def _is_record(kind: object) -> bool:
    return isinstance(kind, type) and hasattr(kind, "_fields")


def _nested_records(kind: Any) -> list[tuple[int, Any]]:
    fields = [kind.__annotations__[name] for name in kind._fields]
    return [(at, field) for at, field in enumerate(fields) if _is_record(field) or field in (Query, Question)]


_RECORDS = [*filter(_is_record, list(globals().values())), *get_args(Query), *get_args(Question)]
_NESTED = {kind: _nested_records(kind) for kind in (*_RECORDS, Needs)}
_NUMBERS = {kind: number for number, kind in enumerate(_RECORDS)}
_KINDS = dict(enumerate(_RECORDS))
_ENDS_IN_QUERY = {kind for kind, nested in _NESTED.items() if nested and not _is_record(nested[-1][1])}


def to_frame(message: Message) -> tuple[int, Message]:
    kind = type(message)
    return _NUMBERS[kind], (*message[:-1], to_frame(message[-1])) if kind in _ENDS_IN_QUERY else message


def from_frame(frame: Any) -> Any:
    try:
        number, fields = frame
        return _rebuild(_KINDS[number], fields)
    except (TypeError, ValueError, LookupError) as error:
        raise FrameError(f"A frame is not a message of this protocol: {error}") from None


def _rebuild(kind: Any, fields: Any) -> Any:
    if kind not in _NESTED:  # A union: the frame says which of its types this is.
        number, fields = fields
        union, kind = kind, _KINDS[number]
        if not issubclass(kind, union):
            raise TypeError(f"a {kind.__name__} is out of place")
    if nested := _NESTED[kind]:
        fields = list(fields)
        for position, field in nested:
            fields[position] = _rebuild(field, fields[position])
    return kind._make(fields)
