"""The controller's whole state, and the ways in which handlers speak to the outside."""

from __future__ import annotations

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

from aliquot._control.state.history import History
from aliquot._control.state.keys import KeyStore
from aliquot._control.state.metrics import MetricStore
from aliquot._control.state.records import (
    Actor,
    Asker,
    BlockedTasks,
    Client,
    Evacuation,
    Group,
    Job,
    Lease,
    Node,
    Pool,
    Send,
    SharedObject,
    Worker,
)
from aliquot._core import CLUSTER, ID_BLOCK_BITS, Ledger, NodeSet
from aliquot._wire import messages
from aliquot._wire.messages import Message
from aliquot._wire.payloads import Payload, plain
from aliquot._wire.specs import Epoch

HISTORY = 1000  # How many dead actors, removed groups and lost nodes are remembered.
REVIEW_SECONDS = 1.0
# An id is a block's number and a place in the block, in 62 bits: agents mark their own ids with the next.
ID_BLOCKS = 1 << (62 - ID_BLOCK_BITS)
FIRST_ID_BLOCKS = ID_BLOCKS // 16  # A runtime begins at one of these.
LATER = object()  # What the handler of a query returns if it sees to the reply itself.


class Changes:
    """What the journal does not show yet."""

    def __init__(self) -> None:
        self.records: dict[Node | Job | Actor | Group, None] = {}
        self.objects: set[int] = set()
        self.count = 0  # Goes up with every change that must not be made twice.


class State:
    def __init__(self, first_block: int = 1, clock_zero: float = 0.0) -> None:
        self.now = 0.0
        self._clock_zero = clock_zero
        self.review_at: float | None = None
        self.actions: list[Send] = []
        self.numbers: Iterator[int] = itertools.count(1)  # For leases and ages.
        self.job_ids: Iterator[int] = itertools.count(first_block % (1 << 28) + 1)  # Eight hex digits.
        self.id_blocks: Iterator[int] = itertools.count(first_block)

        self.ledger = Ledger()
        self.cluster = Pool(CLUSTER)
        self.unsettled: dict[Pool, None] = {}  # Where something waiting may fit now.
        self.deferring: dict[BlockedTasks, None] = {}  # Those that have deferred lanes.
        self.node_sets: dict[tuple[Any, ...], NodeSet] = {}
        self.spread_turn = 0

        self.nodes: dict[str, Node] = {}
        self.nodes_by_number: dict[int, Node] = {}
        self.jobs: dict[int, Job] = {}
        self.clients: dict[int, Client] = {}
        self.workers: dict[int, Worker] = {}
        self.idle_workers: dict[tuple[Any, ...], dict[int, Worker]] = {}
        self.leases: dict[int, Lease] = {}
        self.actors: dict[int, Actor] = {}
        self.groups: dict[int, Group] = {}
        self._groups_by_number: dict[int | None, Group] = {}  # Made again when it lacks one.
        self.actor_names: dict[tuple[str, str], Actor] = {}
        self.group_names: dict[tuple[str, str], Group] = {}
        self.objects: dict[int, SharedObject] = {}
        self.remaking: dict[int, list[Asker]] = {}  # The lost blobs that are being made again, and who waits.
        self.draining: dict[Node, Evacuation] = {}
        self.inline_bytes = 0  # Of the small values that those hold.
        self.agents_keep_small_values = False

        # What one module leaves for a later one, which it cannot import; `settle` carries these out.
        self.unreferenced_actors: list[Actor] = []
        self.actors_with_new_inputs: list[Actor] = []
        self.orphaned_jobs: list[Job] = []

        self.lost_nodes: deque[Node] = deque(maxlen=HISTORY)
        self.dead_actors: deque[Actor] = deque(maxlen=HISTORY)
        self.removed_groups: OrderedDict[int, Group] = OrderedDict()
        self.history = History()
        self.keys = KeyStore()
        self.metrics = MetricStore()
        self.plan: dict[str, Any] | None = None
        self.planner: Job | None = None

        # For a head that can be restarted. An embedded one leaves these as they are.
        self.epoch: Epoch | None = None
        self.changes: Changes | None = None
        self.awaited_nodes: dict[str, Node] = {}  # Those that have yet to report to this head.
        self.notices: dict[int, messages.WorkerGone] | None = None  # For callers on those nodes.

    @property
    def time_of_day(self) -> float:
        return self._clock_zero + self.now

    def new_id_block(self) -> int:
        """For a process that starts, or that has used up its ids. A worker is known by its first block."""
        if (block := next(self.id_blocks)) >= ID_BLOCKS:
            raise OverflowError("every id has been used")
        return block

    def changed(self, record: Node | Job | Actor | Group) -> None:
        """Have the record's row in the journal written again, before any message about it leaves."""
        if self.changes is not None:
            self.changes.records[record] = None
            self.changes.count += 1

    def changed_object(self, id: int) -> None:
        """Have it written at the next checkpoint. Until then, its maker's agent can repeat the change."""
        if self.changes is not None:
            self.changes.objects.add(id)

    def tell(self, client: Client, message: Message) -> None:
        if not client.gone:
            self.actions.append(Send(client.node.spec.id, client.id, message))

    def tell_agent(self, node: Node, message: Message) -> None:
        if not node.death:
            self.actions.append(Send(node.spec.id, 0, message))

    def answer(self, asker: Asker, value: object) -> None:
        self.reply(asker, plain(value))

    def reply(self, asker: Asker, payload: Payload) -> None:
        if asker.reply:
            self.tell(asker.client, messages.Answer(asker.reply, payload))

    def warn(self, job: Job, text: str) -> None:
        if job.driver is not None:
            self.tell(job.driver, messages.Output("", 2, (f"aliquot: {text}",)))

    def review_soon(self) -> None:
        """Have idle workers and long waits looked at. With neither, no timer runs."""
        if self.review_at is None:
            self.review_at = self.now + REVIEW_SECONDS

    def find_groups(self, id: int) -> list[Group]:
        """The group with this id, if it is remembered, or for 0 all of them."""
        if not id:
            return [*self.removed_groups.values(), *self.groups.values()]
        found = self.groups.get(id) or self.removed_groups.get(id)
        return [found] if found else []

    def group_numbered(self, number: int) -> Group | None:
        """The living group that has this number in the ledger, which never uses a number twice."""
        if number not in self._groups_by_number:
            self._groups_by_number = {group.inside.number: group for group in self.groups.values()}
        found = self._groups_by_number.get(number)
        return None if found is None or found.inside.removed else found

    def pools(self) -> list[Pool]:
        return [self.cluster, *(group.inside for group in self.groups.values())]
