"""The autoscaler's decisions, without I/O: an observation goes in, and actions come out."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

from aliquot._gpu_memory import OPTION
from aliquot._wording import as_floats
from aliquot.autoscaler._planner import Plan, longest_prefix, make_plan, offers_for
from aliquot.autoscaler._reasons import describe_launch, describe_starting, describe_types, describe_unmet
from aliquot.autoscaler._state import INSTANCE_LABEL, TYPE_LABEL, Demand, Instance, Node, NodeType

_FIRST_PAUSE_S = 5
_LONGEST_PAUSE_S = 300
_TERMINATE_AGAIN_S = 30


@dataclass(frozen=True)
class Observation:
    now: float
    nodes: Sequence[Node]
    demand: Demand
    instances: Sequence[Instance]


@dataclass(frozen=True)
class Launch:
    node_type: NodeType
    instance_ids: tuple[str, ...]


@dataclass(frozen=True)
class Drain:
    """If the node is still idle, the controller moves its objects away and then dismisses it."""

    node_id: str
    instance_id: str


@dataclass(frozen=True)
class Terminate:
    instance_id: str
    why: str


Action = Launch | Drain | Terminate


class _Phase(Enum):
    STARTING = "starting"
    JOINED = "joined"
    ENDING = "ending"


@dataclass
class _Record:
    instance: Instance
    phase: _Phase
    since: float
    busy_at: float  # When it last had work, or was found to be needed.
    needed: bool = False
    uses: int = 0


@dataclass
class _Pause:
    """A node type that failed is left alone for a while, and the plan uses the others."""

    seconds: float
    until: float
    why: str


@dataclass
class Reconciler:
    node_types: Sequence[NodeType]
    idle_timeout_s: float
    start_timeout_s: float
    names: Iterator[str]  # Unique, without a dash.

    def __post_init__(self) -> None:
        self.report: dict[str, Any] = {"launch": {}, "starting": [], "draining": [], "reasons": []}
        self._types = {kind.name: kind for kind in self.node_types}
        self._records: dict[str, _Record] = {}
        self._pauses: dict[str, _Pause] = {}
        self._demand = Demand()

    def step(self, seen: Observation) -> list[Action]:
        actions: list[Action] = [*self._track(seen)]
        self._note_use(seen)
        nodes = [*seen.nodes, *(self._types[r.instance.type].node(r.instance.id) for r in self._starting())]
        plan = self._plan(nodes, seen)
        actions += [self._remove(node, seen.now) for node in self._spare(nodes, seen, plan)]
        actions += [self._launch(name, count, seen.now) for name, count in plan.launch.items()]
        self.report = self._report(plan, actions, seen)
        return actions

    def refused(self, instance_ids: Sequence[str], why: str, now: float) -> None:
        """The engine did not take these launches."""
        for instance_id in instance_ids:
            self._pause(self._records.pop(instance_id).instance.type, why, now)

    def instance_ids(self, joined_too: bool) -> list[str]:
        return [
            name for name, record in self._records.items() if joined_too or record.phase is not _Phase.JOINED
        ]

    def _track(self, seen: Observation) -> Iterator[Terminate]:
        listed = {instance.id: instance for instance in seen.instances}
        joined = {node.labels[INSTANCE_LABEL] for node in seen.nodes if INSTANCE_LABEL in node.labels}
        for name in sorted((listed.keys() | joined) - self._records.keys()):
            self._records[name] = _Record(Instance(name), _Phase.STARTING, seen.now, seen.now)
        for name, record in list(self._records.items()):
            record.instance = listed.get(
                name, Instance(name, ended=True, detail="the engine no longer lists it")
            )
            why = self._advance(record, name in joined, seen.now)
            if record.phase is _Phase.ENDING and name not in listed and name not in joined:
                del self._records[name]
            elif why:
                yield Terminate(name, why)

    def _advance(self, record: _Record, in_cluster: bool, now: float) -> str | None:
        """Move the record to its next phase. Return why its instance must be ended now, if it must."""
        instance = record.instance
        if record.phase is _Phase.ENDING:
            return (
                self._end(record, now, "it has not ended yet")
                if now - record.since >= _TERMINATE_AGAIN_S
                else None
            )
        if in_cluster:
            if record.phase is _Phase.STARTING:
                record.phase, record.busy_at = _Phase.JOINED, now
                self._forgive(instance.type, now)
            return None
        if record.phase is _Phase.JOINED:
            return self._end(record, now, "its node has left the cluster")
        if instance.type not in self._types:
            return self._end(record, now, "its type is not in the config")
        if not instance.ended and now - record.since < self.start_timeout_s:
            return None
        why = "ended before it joined" if instance.ended else f"did not join in {self.start_timeout_s:g} s"
        why += f" ({instance.detail})" if instance.detail else ""
        self._pause(instance.type, f"{instance.id} {why}", now)
        return self._end(record, now, f"it {why}")

    def _end(self, record: _Record, now: float, why: str) -> str:
        record.phase, record.since = _Phase.ENDING, now
        return why

    def _pause(self, name: str, why: str, now: float) -> None:
        last = self._pauses.get(name)
        if last is None or last.until <= now:  # Failures that come together count once.
            seconds = min(2 * last.seconds, _LONGEST_PAUSE_S) if last and last.seconds else _FIRST_PAUSE_S
            self._pauses[name] = _Pause(seconds, now + seconds, why)

    def _forgive(self, name: str, now: float) -> None:
        if name in self._pauses:
            self._pauses[name].seconds = 0

    def _starting(self) -> list[_Record]:
        return [record for record in self._records.values() if record.phase is _Phase.STARTING]

    def _record_of(self, node: Node) -> _Record | None:
        return self._records.get(node.labels.get(INSTANCE_LABEL, node.id))

    def _note_use(self, seen: Observation) -> None:
        """A node that a request held is as good as used until the request changes."""
        changed = (seen.demand.floor, seen.demand.on_top) != (self._demand.floor, self._demand.on_top)
        self._demand = seen.demand
        for record in self._records.values() if changed else ():
            if record.needed:
                record.busy_at, record.needed = seen.now, False
        for node in seen.nodes:
            if (found := self._record_of(node)) and (not node.idle or node.uses != found.uses):
                found.busy_at, found.needed, found.uses = seen.now, False, node.uses

    def _plan(self, nodes: list[Node], seen: Observation) -> Plan:
        counts = Counter(node.labels.get(TYPE_LABEL, "") for node in nodes)
        return make_plan(nodes, seen.demand, offers_for(self.node_types, counts, self._paused(seen.now)))

    def _paused(self, now: float) -> list[str]:
        return sorted(name for name, pause in self._pauses.items() if now < pause.until)

    def _spare(self, nodes: list[Node], seen: Observation, plan: Plan) -> list[Node]:
        """The idle nodes without which the next plan is no worse, so that none goes only to be replaced."""
        spare: list[Node] = []
        for name, idle in self._idle_by_type(nodes, seen.now).items():
            least = self._types[name].min_workers if name in self._types else 0
            present = sum(node.labels.get(TYPE_LABEL) == name for node in nodes)
            dispensable = partial(self._is_dispensable, nodes, seen, plan, spare)
            spare = spare + longest_prefix(idle[: max(0, present - least)], dispensable)
        return spare

    def _is_dispensable(
        self, nodes: list[Node], seen: Observation, plan: Plan, going: list[Node], more: list[Node]
    ) -> bool:
        gone = {node.id for node in going + more}
        after = self._plan([node for node in nodes if node.id not in gone], seen)
        name = more[0].labels.get(TYPE_LABEL, "")
        return after.score <= plan.score and after.launch.get(name, 0) <= plan.launch.get(name, 0)

    def _idle_by_type(self, nodes: list[Node], now: float) -> dict[str, list[Node]]:
        """The dearest type first and, within a type, the nodes that have not started yet."""
        idle: dict[str, list[Node]] = {}
        for node in reversed(nodes):
            record = self._record_of(node)
            if record and record.phase is not _Phase.ENDING and now - record.busy_at >= self.idle_timeout_s:
                record.busy_at, record.needed = now, True  # If it stays, its time starts again.
                idle.setdefault(record.instance.type, []).append(node)
        costs = {name: self._types[name].cost if name in self._types else math.inf for name in idle}
        return dict(sorted(idle.items(), key=lambda entry: -costs[entry[0]]))

    def _remove(self, node: Node, now: float) -> Action:
        record = self._record_of(node)
        assert record
        if record.phase is _Phase.JOINED:
            return Drain(node.id, record.instance.id)
        return Terminate(record.instance.id, self._end(record, now, "it is no longer needed"))

    def _launch(self, name: str, count: int, now: float) -> Launch:
        instance_ids = tuple(f"{name}-{next(self.names)}" for _ in range(count))
        for instance_id in instance_ids:
            self._records[instance_id] = _Record(Instance(instance_id), _Phase.STARTING, now, now)
        return Launch(self._types[name], instance_ids)

    def _report(self, plan: Plan, actions: list[Action], seen: Observation) -> dict[str, Any]:
        starting = [record.instance for record in self._starting()]
        paused = self._paused(seen.now)
        return {
            "launch": plan.launch,
            "node_types": describe_types(self.node_types),
            "starting": [_as_starting(self._types[instance.type]) for instance in starting],
            "draining": [action.node_id for action in actions if isinstance(action, Drain)],
            "reasons": [
                *describe_launch(plan, seen.demand),
                *describe_starting(starting),
                *(f"Launches of {name} are paused: {self._pauses[name].why}" for name in paused),
                *describe_unmet(plan, self.node_types, paused),
            ],
        }


def _as_starting(node_type: NodeType) -> dict[str, Any]:
    resources = as_floats(node_type.resources)
    if node_type.gpu_memory:
        resources[OPTION] = node_type.gpu_memory
    return {"type": node_type.name, "resources": resources, "labels": dict(node_type.node().labels)}
