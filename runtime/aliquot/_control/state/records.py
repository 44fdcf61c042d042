"""What the controller knows of each node, job, process, request and object."""

from __future__ import annotations

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from aliquot._control.state.waitlist import Measure, Waitlist
from aliquot._core import Shape
from aliquot._wire.payloads import Payload
from aliquot._wire.specs import ActorSpec, GroupSpec, JobSpec, Needs, NodeSpec, TaskSpec


@dataclass(eq=False, repr=False)
class Node:
    spec: NodeSpec
    number: int  # In the ledger, or -1 for a guest.
    death: str = ""  # Why it is gone, once it is.
    drain_reason: str = ""  # Set from when it is being drained.
    drain_deadline: float = 0.0  # When its work is then ended, in seconds since the epoch; 0 for never.
    clients: dict[int, Client] = field(default_factory=dict)
    idle_workers: dict[int, Worker] = field(default_factory=dict)  # Without a grant; longest idle first.
    blobs: set[int] = field(default_factory=set)
    failed_devices: dict[int, str] = field(default_factory=dict)  # By position, with the cause.
    uses: int = 0  # Goes up with its work, so that the autoscaler notices a spell between two looks.


@dataclass(eq=False, repr=False)
class Job:
    """What ends together. A driver has one; a detached actor gets a copy of its creator's."""

    id: int
    public_id: int
    spec: JobSpec
    pool: Pool  # The cluster's, or that of the reservation that it runs within.
    driver: Client | None = None
    ended: bool = False
    nodes: dict[str, Node] = field(default_factory=dict)  # Those that were told of it.
    workers: dict[int, Worker] = field(default_factory=dict)
    actors: dict[int, Actor] = field(default_factory=dict)
    groups: dict[int, Group] = field(default_factory=dict)
    capacity_request: dict[str, Any] | None = None
    when_gone: list[Asker] = field(default_factory=list)
    blocked_tasks: dict[Pool, BlockedTasks] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Client:
    """A driver or a worker, as a caller and a holder of references."""

    id: int
    node: Node
    job: Job
    started_at: float  # In seconds since the epoch.
    pid: int = 0  # A worker's is known once it has started.
    gone: bool = False
    depth: int = 0  # 0 for a driver or an actor. A task is one deeper than its caller.
    lanes: dict[int, Lane] = field(default_factory=dict)
    held: set[int] = field(default_factory=set)
    promised: set[int] = field(default_factory=set)  # Shared objects whose values it has yet to give.
    callees: dict[int, Worker] = field(default_factory=dict)
    watched: dict[int, Actor] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Worker(Client):
    key: tuple[Any, ...] = ()  # An idle worker serves requests with the same key.
    label: str = ""
    own_repr: str = ""  # An actor's. It leads the lines that the driver prints, in place of `label`.
    pool: Pool | None = None
    grants: list[int] = field(default_factory=list)
    listed_in: dict[int, Worker] | None = None  # Its pool's `ending`, `kept` or `running`.
    lease: Lease | None = None
    actor: Actor | None = None
    parent: Client | None = None  # Whose work it does.
    callers: dict[int, Client] = field(default_factory=dict)
    blocked: bool = False
    idle_since: float | None = None
    ending: bool = False
    cause: Payload = None  # Why it is ending, if that is known ahead of its exit.
    retriable: bool = True
    out_of_memory: Payload = None  # The error, if it was ended because its agent found memory short.
    preempted: bool = False

    @property
    def leaves_for_free(self) -> bool:
        """Whether its end uses up no retry or restart: it was preempted, and nothing else went wrong."""
        return self.preempted and self.cause is None


@dataclass(eq=False, repr=False)
class Lease:
    id: int
    lane: Lane
    worker: Worker
    name: str
    closed: bool = False  # Its caller knows how many calls started.
    lent: int = 0  # Its CPUs, from when its task first blocks.


@dataclass(eq=False, repr=False)
class Depth:
    """A job's tasks at one depth of nesting that have blocked, and have not yet ended."""

    allowance: int  # In CPUs lent, like `lent`.
    lent: int = 0
    changed_at: float = 0.0


@dataclass(eq=False, repr=False)
class BlockedTasks:
    """One job's in one pool, and the lanes that are deferred because there are too many."""

    depths: dict[int, Depth] = field(default_factory=dict)
    lent: int = 0
    changed_at: float = 0.0
    deferred: dict[Lane, None] = field(default_factory=dict)


class Asker(NamedTuple):
    client: Client
    reply: int


@dataclass(eq=False, repr=False, kw_only=True)
class Request:
    """Something that can wait for resources."""

    name: str
    job: Job
    client: Client
    pool: Pool
    queue: Queue | None = None
    age: int = 0  # Smaller is older.
    since: float = 0.0
    warned: bool = False


@dataclass(eq=False, repr=False, kw_only=True)
class Lane(Request):
    """One caller's tasks of one shape. The tasks themselves stay with the caller."""

    number: int
    spec: TaskSpec
    waiting: int = 0
    leases_given: int = 0
    starting: int = 0  # Leases whose workers have yet to start.
    deferred_by: BlockedTasks | None = None
    leases: dict[int, Lease] = field(default_factory=dict)


class ActorState(Enum):
    DEPENDENCIES_UNREADY = 1
    PENDING_CREATION = 2
    ALIVE = 3
    RESTARTING = 4
    DEAD = 5


@dataclass(eq=False, repr=False, kw_only=True)
class Actor(Request):
    spec: ActorSpec
    state: ActorState = ActorState.DEPENDENCIES_UNREADY
    worker: Worker | None = None
    restarts: int = 0
    preemptions: int = 0  # Restarts that do not count against `max_restarts`.
    pins: tuple[int, ...] = ()
    death: Payload = None
    watchers: dict[int, Client] = field(default_factory=dict)
    when_dead: list[Asker] = field(default_factory=list)


class GroupState(Enum):
    PENDING = 1
    CREATED = 2
    RESCHEDULING = 3
    REMOVED = 4


@dataclass(eq=False, repr=False, kw_only=True)
class Group(Request):
    """`pool` is where its bundles come from; `inside` is the pool that they form."""

    spec: GroupSpec
    shapes: list[Shape]
    inside: Pool
    state: GroupState = GroupState.PENDING
    when_ready: list[Asker] = field(default_factory=list)
    vacating: bool = False  # It was preempted, and gives its bundles back once they are empty.
    preemptions: int = 0
    first_new: int = 0  # While it waits for bundles that were added, the index of the first of them.

    @property
    def indices(self) -> list[int]:
        """Those of the bundles that have not been removed."""
        return [index for index, amounts in enumerate(self.spec.bundles) if amounts]

    def resize(self, spec: GroupSpec, shapes: list[Shape]) -> None:
        self.spec, self.shapes = spec, shapes
        for cached in ("cpus", "waives_cpu"):
            vars(self).pop(cached, None)

    @cached_property
    def cpus(self) -> int:
        return sum(shape.amounts.get("CPU", 0) for shape in self.shapes)

    @cached_property
    def waives_cpu(self) -> bool:
        """Whether a bundle has no CPU, so that work there does without its default one."""
        return any(shape.amounts and "CPU" not in shape.amounts for shape in set(self.shapes))


@dataclass(eq=False, repr=False)
class Queue:
    """Requests that fit or fail together, oldest first. A queue of groups has no `needs`."""

    key: object
    needs: Needs | None
    shape: Shape | None
    requests: OrderedDict[Request, None] = field(default_factory=OrderedDict)
    minimums: list[tuple[Measure, int]] | None = None  # See `queues.minimums`.
    priority: int = 0

    @property
    def turn(self) -> int:
        """Smaller goes first: by priority, and among equals by age."""
        return next(iter(self.requests)).age - (self.priority << 64)

    @property
    def head(self) -> Request:
        return next(iter(self.requests))


@dataclass(eq=False, repr=False)
class Pool:
    """The cluster's nodes, or a group's bundles, with all who hold or want a part of them."""

    number: int | None  # In the ledger; None while nothing is reserved.
    group: Group | None = None
    node_cpus: int = 0  # The cluster's, summed.
    queues: dict[object, Queue] = field(default_factory=dict)
    waitlist: Waitlist[Queue] = field(default_factory=Waitlist)
    gainers: set[int] = field(default_factory=set)  # The nodes with more free than at its last pass.
    users: dict[Request, None] = field(default_factory=dict)  # Its lanes, actors and inner groups.
    holders: dict[int, Worker] = field(default_factory=dict)
    # The holders that are expected to give their grants back, by grant: those that are exiting, those that
    # are idle and kept for their GPUs, and those in a task that is not blocked.
    ending: dict[int, Worker] = field(default_factory=dict)
    kept: dict[int, Worker] = field(default_factory=dict)
    running: dict[int, Worker] = field(default_factory=dict)
    unasked: dict[Lane, dict[int, Lease]] = field(default_factory=dict)  # Not yet asked to make way.
    reservations: int = 0  # Inner groups that still hold a part.
    # By priority, the holders that can be preempted, oldest first, each with its grace period.
    preemptible: dict[int, dict[Worker | Group, float]] = field(default_factory=dict)

    @property
    def cpus(self) -> int:
        return self.node_cpus if self.group is None else self.group.cpus

    @property
    def transient(self) -> list[Worker]:
        """The holders other than running actors."""
        return [worker for worker in self.holders.values() if worker.actor is None or worker.ending]

    @property
    def removed(self) -> bool:
        return self.group is not None and self.group.state is GroupState.REMOVED


@dataclass(eq=False, repr=False, slots=True)
class SharedObject:
    """An object whose reference has left its process. It lives while anything holds or pins it."""

    holders: dict[int, int]
    producer: Client | None = None  # Set until the value is known.
    payload: Payload = None
    pins: int = 0
    fetchers: list[Client] = field(default_factory=list)
    dependents: list[Actor] = field(default_factory=list)
    when_freed: tuple[Asker, ...] = ()
    size: int = 0  # Blobs only, like `locations`.
    locations: list[Node] = field(default_factory=list)
    relays: tuple[str, ...] = ()  # The ids of its first holder and of the nodes that have asked for it since.
    origin: tuple[str, int, int, str] = ("", 0, 0, "")  # The fields of an Origin.
    loss: str = ""  # With which node its last copy went.
    is_remade: bool = False  # It was lost, and `payload` is what takes its place.


class Origin(NamedTuple):
    """What made a blob."""

    name: str  # Of the call, or else of the work that its writer was doing.
    call: int
    maker: int  # The client that would run the call again, if any.
    refusal: str  # Why none would.


class Evacuation:
    """How far the drain of a node has come."""

    def __init__(self, blobs: list[int]) -> None:
        self.waiting = deque(blobs)  # To be copied away.
        self.copying: dict[int, Node] = {}  # With the node that is fetching each.
        self.tries: dict[int, int] = {}
        self.ended: set[int] = set()  # The workers that were still there at the deadline.


class Send(NamedTuple):
    """The controller's only action: a message for a client, or for the node's agent if `client` is 0."""

    node: str
    client: int
    message: Any
