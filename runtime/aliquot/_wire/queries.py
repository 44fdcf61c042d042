"""What a process can ask the controller. Each query travels inside an `Ask`, and gets one `Answer`."""

from typing import Any

from aliquot._wire.specs import Amounts, Selector
from aliquot._wire.tuples import NamedTuple

# About the asker's own connection and job.


class Barrier(NamedTuple):
    """The answer shows that the controller has handled the asker's earlier messages."""


class IdBlock(NamedTuple):
    """Asks for another block of ids."""


class Leave(NamedTuple):
    """Ends the driver's job. The answer comes once its workers are gone and their output has been sent."""


class Enter(NamedTuple):
    """Confines the driver's job to a placement group. The answer is whether the group exists."""

    group: int


# About nodes, and for the autoscaler.


class Nodes(NamedTuple):
    """Asks for the nodes that the asker's job can use, with their total and free amounts."""


class Demand(NamedTuple):
    """Asks for what runs, what waits and what was requested ahead."""


class RequestResources(NamedTuple):
    """Replaces the job's request for capacity. `selectors` has one entry for each bundle."""

    bundles: tuple[Amounts, ...]
    selectors: tuple[Selector, ...]
    additive: bool


class ReportPlan(NamedTuple):
    """Gives `status` the autoscaler's plan to show, until the asker's job ends."""

    plan: dict[str, Any] | None


class Drain(NamedTuple):
    """Empties a node and then dismisses it. The answer is whether it is leaving, or has left.

    Without `seconds`, that happens only if the node is idle, and takes as long as its objects need.
    """

    node: str
    seconds: float | None = None
    reason: str = "it was idle"


class Recover(NamedTuple):
    """Waits until a large value can be read. The answer is empty, or holds the payload that replaces it."""

    blob: int


class BlobLocations(NamedTuple):
    """Asks, for each of these large values, for the ids of the nodes that have a copy."""

    blobs: tuple[int, ...]


class ObjectFreed(NamedTuple):
    """The answer comes once nothing holds the object."""

    object: int


# The key-value store, which lasts as long as the head. The default namespace is empty.


class PutKey(NamedTuple):
    """The answer is whether the key existed. An ephemeral key ends with the process that last put it."""

    namespace: bytes
    key: bytes
    value: bytes
    overwrite: bool = True
    ephemeral: bool = False


class GetKey(NamedTuple):
    """The answer is the value, or None."""

    namespace: bytes
    key: bytes


class HasKey(NamedTuple):
    namespace: bytes
    key: bytes


class ListKeys(NamedTuple):
    """Asks for the keys that begin with `prefix`, in order."""

    namespace: bytes
    prefix: bytes


class DeleteKeys(NamedTuple):
    """Deletes one key, or all that begin with it. The answer is how many there were."""

    namespace: bytes
    key: bytes
    by_prefix: bool = False


# What programs measure about themselves.


class Sample(NamedTuple):
    """A gauge's `values` replace the earlier ones. A counter's and a histogram's are added to them."""

    name: str
    kind: str  # "counter", "gauge" or "histogram".
    description: str
    labels: tuple[tuple[str, str], ...]
    boundaries: tuple[float, ...]
    values: tuple[float, ...]


class RecordMetrics(NamedTuple):
    samples: tuple[Sample, ...]


class Metrics(NamedTuple):
    """Asks for every series, as the id of its node and a Sample."""


class RecordSpans(NamedTuple):
    """Adds stretches of time to the timeline. Each has a name, a start, an end and details."""

    spans: tuple[tuple[str, float, float, dict[str, str]], ...]


# About actors and placement groups.


class DescribeActor(NamedTuple):
    actor: int


class ActorDeath(NamedTuple):
    """The answer comes when the actor is dead, and gives the cause."""

    actor: int


class NamedActor(NamedTuple):
    """Asks for an actor's id and interface. The asker becomes a holder of its handle."""

    name: str
    namespace: str


class ActorNames(NamedTuple):
    """Asks for the namespace and the name of every named actor."""


class GroupReady(NamedTuple):
    """The answer comes when the group is reserved, or is an error if the group is removed first."""

    group: int


class GroupBundles(NamedTuple):
    group: int


class AddBundles(NamedTuple):
    """The answer is the first new index, or why there is none. A repeated `request` adds nothing."""

    group: int
    request: int
    bundles: tuple[Amounts, ...]
    selectors: tuple[Selector, ...]


class RemoveBundles(NamedTuple):
    """The answer is empty, or says why not."""

    group: int
    indices: tuple[int, ...]


class NamedGroup(NamedTuple):
    name: str


class GroupTable(NamedTuple):
    """Asks where the bundles of one group are, or of all for 0. That makes their indices final."""

    group: int


# For those who observe. `running` names the task that each worker runs, which only the worker's board knows.


class NodesAndCallers(NamedTuple):
    """Asks for the nodes, and for the clients that may have unfinished calls, with their jobs."""


class Status(NamedTuple):
    running: dict[int, str]


class WhyQueued(NamedTuple):
    caller: int
    lane: int
    running: dict[int, str]


class Identify(NamedTuple):
    """Asks what an id stands for, and its state. The answer is None for an id that never left its process."""

    id: int
    running: dict[int, str]


class DescribeWorker(NamedTuple):
    worker: int


class CallHistory(NamedTuple):
    """Asks for the living workers, and for the last calls of those that have ended, and for the spans."""


class OutputSince(NamedTuple):
    """Asks for the printouts whose numbers are above `after`."""

    after: int


class ActorRows(NamedTuple):
    dead_too: bool


class GroupRows(NamedTuple):
    dead_too: bool


class NodeRows(NamedTuple):
    pass


class JobRows(NamedTuple):
    dead_too: bool = True


class WorkerRows(NamedTuple):
    """Drivers are listed too."""

    dead_too: bool = True


class ObjectRows(NamedTuple):
    most: int


class Search(NamedTuple):
    """Asks for some of the rows that contain every word of `text`. The later fields narrow it, if set."""

    kind: str  # "actors", "groups", "failures" or "metrics".
    text: str = ""
    skip: int = 0
    most: int = 100
    jobs: tuple[int, ...] = ()
    node: str = ""
    group: int = 0
    id: int = 0  # Of an actor or a group.


class FindOutput(NamedTuple):
    """Asks for the last `most` lines in printouts above `after`. The later fields narrow it, if set."""

    after: int
    most: int
    jobs: tuple[int, ...] = ()
    node: str = ""
    actor: int = 0


class Vitals(NamedTuple):
    """Asks which runtime this is, and for the time on its head."""


class Suspects(NamedTuple):
    """Asks for the callers, and for the actors that wait for a value."""


class GpuHistory(NamedTuple):
    """Asks for the readings of a node's GPUs since a time of day."""

    node: str
    after: float


# What the controller does not know, and passes on to a client or an agent.


class FindCall(NamedTuple):
    """To a client: the status of the unfinished call that makes this object."""

    id: int


class UnfinishedCalls(NamedTuple):
    """To a client."""

    most: int


class Awaited(NamedTuple):
    """To a worker: what it is blocked on."""


class RunningCalls(NamedTuple):
    """To an agent: the calls that these workers are in."""

    workers: tuple[int, ...]


class RecentCalls(NamedTuple):
    """To an agent."""

    most: int


class NodeLoad(NamedTuple):
    """To an agent: the use of its store and its GPUs."""


class HeldUpCalls(NamedTuple):
    """To a client: how many unfinished calls it has, and the largest batches of them that may be waiting."""

    most: int


class Stacks(NamedTuple):
    """To a worker, or else to its agent: the Python stack of each of the worker's threads."""

    worker: int


Question = FindCall | UnfinishedCalls | HeldUpCalls | Awaited | Stacks | RunningCalls | RecentCalls | NodeLoad


class Inquire(NamedTuple):
    """Passes a question on to a client, or to a node's agent. The answer is None if the target is gone."""

    target: int | str
    question: Question


Query = (
    Barrier
    | IdBlock
    | Leave
    | Enter
    | Nodes
    | Demand
    | RequestResources
    | ReportPlan
    | Drain
    | Recover
    | BlobLocations
    | ObjectFreed
    | PutKey
    | GetKey
    | HasKey
    | ListKeys
    | DeleteKeys
    | RecordMetrics
    | Metrics
    | RecordSpans
    | DescribeActor
    | ActorDeath
    | NamedActor
    | ActorNames
    | GroupReady
    | GroupBundles
    | AddBundles
    | RemoveBundles
    | NamedGroup
    | GroupTable
    | NodesAndCallers
    | Status
    | WhyQueued
    | Identify
    | DescribeWorker
    | CallHistory
    | OutputSince
    | ActorRows
    | GroupRows
    | NodeRows
    | JobRows
    | WorkerRows
    | ObjectRows
    | Search
    | FindOutput
    | Vitals
    | Suspects
    | GpuHistory
    | Inquire
)
