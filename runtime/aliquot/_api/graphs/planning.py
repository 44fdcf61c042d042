"""Works out a compiled graph's plan, from its nodes in the order of binding."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aliquot._api.graphs.plans import CALLER, Output, Plan, Step, as_argument
from aliquot._api.objects import wait
from aliquot._api.services import ActorAddress
from aliquot._api.tensors.groups import groups_with
from aliquot._client import current
from aliquot._core import ObjectRef


@dataclass
class _Slot:
    number: int
    maker: int  # An actor's id, or CALLER.
    readers: dict[int, None] = field(default_factory=dict)
    transport: str = ""
    device: str = ""


class Planner:
    """A node is only a key here."""

    def __init__(self) -> None:
        self.client = current.client()
        self._slots: list[_Slot] = []
        self._made_by: dict[int, list[_Slot]] = {}  # By the id of a node, since arguments may be unhashable.
        self._inputs: list[tuple[Callable[[Any], Any], _Slot]] = []
        self._calls: list[tuple[int, Step, list[_Slot]]] = []
        self._actors: dict[int, ActorAddress] = {}
        self._groups: dict[str, dict[int, None]] = {}
        self._needs_caller = ""  # Why the graph must run as ordinary calls, if it must.
        self._is_hinted = False
        self._bound_refs: set[ObjectRef[Any]] = set()
        self._start = self._new_input(lambda given: None)  # For the steps that wait for nothing else.

    def add_input(self, node: object, take: Callable[[Any], Any]) -> None:
        self._made_by[id(node)] = [self._new_input(take)]

    def add_call(self, node: object, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        actor = ActorAddress.of(method._ref, method._interface)
        template = (method._invoker or method._find_route()).template
        spec, own = template.spec, current.worker and current.worker.actor
        if own and own.id == actor.id:
            raise ValueError("An actor cannot compile a graph that calls it, since it would wait for itself.")
        if spec.num_returns == 0:
            raise ValueError(f"{spec.name} has num_returns=0, but a compiled graph needs each call's result.")
        is_plain = spec.num_returns > 0 and not (spec.collects_items or method._declared()[0].is_generator)
        if not is_plain or spec.timeout or template.retries or actor.max_pending_calls >= 0:
            self._needs_caller = spec.name
        self._actors[actor.id] = actor
        places: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        read = {at: self._made_by[id(each)][0] for at, each in places.items() if id(each) in self._made_by}
        for slot in read.values() or [self._start]:
            slot.readers[actor.id] = None
        constants = {at: None if at in read else as_argument(each) for at, each in places.items()}
        self._bound_refs.update(each for each in places.values() if type(each) is ObjectRef)
        step = Step(
            spec._replace(tensor_transport=""),
            [constants[at] for at in range(len(args))],
            {name: constants[name] for name in kwargs},
            {at: slot.number for at, slot in read.items()},
            frozenset(slot.number for slot in read.values() or [self._start]),
            [],
        )
        made = self._made_by[id(node)] = [self._new_slot(actor.id) for _ in range(max(1, spec.num_returns))]
        made[0].transport = spec.tensor_transport
        self._calls.append((actor.id, step, made))

    def add_result(self, node: object, call: object, index: int) -> None:
        self._made_by[id(node)] = [self._made_by[id(call)][index]]

    def hint(self, node: object, transport: str, device: str) -> None:
        """What `with_tensor_transport` said of a node that has been added."""
        self._is_hinted |= transport in ("gloo", "nccl") or bool(device)
        for slot in self._made_by.get(id(node), ()):
            if slot.maker == CALLER and transport in ("gloo", "nccl"):
                raise ValueError(f"A graph's input cannot travel by {transport}, which joins actors alone.")
            slot.transport, slot.device = transport or slot.transport, device or slot.device

    def finish(self, results: Sequence[object]) -> Plan | None:
        """None if a method has an option that only an ordinary call can honour."""
        last = [self._made_by[id(node)][0] for node in results]
        for slot in last:
            slot.readers[CALLER] = None
        if self._needs_caller:
            self._refuse_hints()
            return None
        if refs := list(self._bound_refs):  # An actor that waited for one might be needed to make it.
            wait(refs, num_returns=len(refs), fetch_local=False)
        steps: dict[int, list[Step]] = {actor: [] for actor in self._actors}
        for actor, step, made in self._calls:
            steps[actor].append(step._replace(outputs=[self._output(slot) for slot in made]))
        inputs = [(take, self._output(slot)) for take, slot in self._inputs if slot.readers]
        groups = {backend: list(members) for backend, members in self._groups.items()}
        return Plan(self._actors, steps, inputs, [slot.number for slot in last], groups)

    def _new_slot(self, maker: int) -> _Slot:
        self._slots.append(_Slot(len(self._slots), maker))
        return self._slots[-1]

    def _new_input(self, take: Callable[[Any], Any]) -> _Slot:
        self._inputs.append((take, self._new_slot(CALLER)))
        return self._inputs[-1][1]

    def _output(self, slot: _Slot) -> Output:
        return Output(slot.number, tuple(slot.readers), self._backend_for(slot), slot.device)

    def _backend_for(self, slot: _Slot) -> str:
        """The caller is in no group, so a value that it reads goes through the store."""
        ends = {slot.maker: None, **slot.readers}
        if slot.transport in ("", "shm") or CALLER in ends or len(ends) == 1:
            return ""
        found = groups_with(ends, None if slot.transport == "auto" else slot.transport.upper())
        if found or slot.transport == "auto":
            return max((group.backend.lower() for group in found), default="")  # NCCL before Gloo.
        self._groups.setdefault(slot.transport, {}).update(ends)
        return slot.transport

    def _refuse_hints(self) -> None:
        if self._is_hinted:
            raise ValueError(
                f"The graph runs as ordinary calls, because {self._needs_caller} is a generator or has a "
                f"timeout, retries or max_pending_calls. So with_tensor_transport() would have no effect: "
                f"give the method tensor_transport= instead."
            )
