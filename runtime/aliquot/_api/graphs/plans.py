"""What each process does in a compiled graph. Every value of a run has a number, its *slot*."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from aliquot._api.objects import get
from aliquot._api.services import ActorAddress
from aliquot._client.client import Client
from aliquot._client.state.links import WorkerLink
from aliquot._core import Channel, ObjectRef
from aliquot._wire.calls import CallSpec
from aliquot._wire.payloads import Payload

CALLER = 0  # Among a value's readers, the process that runs the graph.


class Output(NamedTuple):
    slot: int
    readers: tuple[int, ...]  # The ids of actors, or CALLER.
    transport: str = ""  # For its tensors: "gloo", "nccl", or nothing for the object store.
    device: str = ""  # Where they are to arrive: "cpu", "cuda", or nothing for where they were.


class Step(NamedTuple):
    """One call of a method in each run."""

    spec: CallSpec
    args: list[Any]
    kwargs: dict[str, Any]
    inputs: dict[int | str, int]  # The slot that goes in each position or keyword.
    needs: frozenset[int]  # The slots that it waits for.
    outputs: list[Output]  # One for each of its results.


class Plan(NamedTuple):
    actors: dict[int, ActorAddress]
    steps: dict[int, list[Step]]  # Each actor's, in their order.
    inputs: list[tuple[Callable[[Any], Any], Output]]  # Each takes its value from the graph's input.
    results: list[int]  # The slots that `execute` returns.
    groups: dict[str, list[int]]  # For each backend that the graph needs a group of its own for, the actors.

    def backends_of(self, actor: int) -> list[str]:
        return [backend for backend, members in self.groups.items() if actor in members]


class Reader(NamedTuple):
    """Another process, to which this one sends values."""

    client: int
    is_local: bool  # On this node.
    channel: Channel

    @classmethod
    def at(cls, link: WorkerLink, own_node: str) -> Reader:
        return cls(link.worker, link.node == own_node, link.channel)


class ValueOf:
    """Unpickles as a reference's value, as a reference among a call's arguments arrives."""

    def __init__(self, ref: ObjectRef[Any]) -> None:
        self._ref = ref

    def __reduce__(self) -> tuple[Any, ...]:
        return get, (self._ref,)


def as_argument(value: object) -> object:
    return ValueOf(value) if type(value) is ObjectRef else value


def hand_over(client: Client, payload: Payload, readers: Sequence[Reader], is_only_use: bool) -> Payload:
    """Hold what is inside a payload in the readers' names, and return the payload to send them.

    A large value that has just one use, on this node, changes hands without the controller.
    """
    for reader in readers:
        payload = client.values.hand_over(payload, reader.client, reader.is_local and is_only_use)
    client.waiting.barrier()
    return payload
