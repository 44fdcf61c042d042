"""The caller's end of a compiled graph: it sends each run's input to the actors, and hears the results.

Values travel as one-way frames on the links that calls use, and pass from actor to actor directly.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from aliquot._api.graphs.compiled import CompiledDAGRef
from aliquot._api.graphs.plans import Output, Plan, Reader, as_argument, hand_over
from aliquot._api.tensors.parcels import on_device
from aliquot._client.client import Client
from aliquot._client.state.links import WorkerLink
from aliquot._client.state.references import Contained, mark_seen
from aliquot._core import Finalizer, ObjectRef
from aliquot._wire import calls
from aliquot._wire.payloads import STORED, Payload, failure

Ref = ObjectRef[Any]


class _Input(NamedTuple):
    take: Callable[[Any], Any]
    output: Output
    readers: list[Reader]


class _Run(NamedTuple):
    awaited: dict[int, Ref]  # By slot.
    inputs: object  # Kept until the run ends, as a call's arguments are.


class Runner:
    """Runs a plan. After an actor's death, the next run sets the graph up again, in case it has restarted.

    Once nothing refers to this, the actors forget the graph when its last run has ended.
    """

    def __init__(self, client: Client, plan: Plan) -> None:
        self._client, self._plan = client, plan
        self._connecting = threading.Lock()
        if (cause := self._connect().failure) is not None:
            client.values.unpack(cause)

    def start(self, given: object) -> list[Ref]:
        circuit = self._circuit
        if circuit.failure is not None or self._client.inherited:
            self._client.requests.raise_if_failed()
            with self._connecting:
                circuit = self._circuit if self._circuit.failure is None else self._connect()
        return circuit.start(given)

    def _connect(self) -> Circuit:
        circuit = Circuit(self._client, self._plan)
        closer = Finalizer(self._client.defer, circuit.close_when_idle)
        circuit.open()
        self._circuit, self._closer = circuit, closer
        return circuit


class Circuit:
    """A plan, set up on the actors' present processes. Whatever links call here has the lock."""

    def __init__(self, client: Client, plan: Plan) -> None:
        self._client, self._plan = client, plan
        self._id = client.requests.ids.take()
        self._links: dict[int, WorkerLink] = {}
        self._inputs: list[_Input] = []
        self._unfinished: dict[int, _Run] = {}
        self._runs = 0
        self._is_closing = False
        self.failure: Payload = None
        self._refusals: list[Ref] = []  # They keep a failure's references alive.

    def open(self) -> None:
        """Wait until every actor is ready for runs, or set `failure`."""
        client, plan = self._client, self._plan
        self._await([each.call("ready", *plan.backends_of(id)) for id, each in plan.actors.items()])
        with client.lock:
            for id, address in plan.actors.items():
                if self.failure is None and (link := client.links.to_actor(address.lane())):
                    self._links[id], link.graphs[self._id] = link, self
                else:
                    self.on_break(failure("ActorUnavailableError", "An actor of the graph has just died."))
        if self.failure is not None:
            return
        for take, output in plan.inputs:
            readers = [Reader.at(self._links[actor], client.identity.node) for actor in output.readers]
            self._inputs.append(_Input(take, output, readers))
        opening = {
            id: address.call("open_stage", self._id, plan.steps[id], plan.actors, plan.groups)
            for id, address in plan.actors.items()
        }
        self._await(list(opening.values()))
        with client.lock:
            for id, answer in opening.items():
                if not answer._done:  # Another has failed, and this one has yet to open what it is to close.
                    answer._listen(partial(self._close_on, self._links[id]))

    def start(self, given: object) -> list[Ref]:
        client, packed, awaited = self._client, [], {}
        for take, output, readers in self._inputs:
            part = take(given)
            if type(part) is CompiledDAGRef:
                part = part._aliquot_result
            if type(part) is ObjectRef:
                awaited[output.slot] = part
            payload, contained = client.values.pack_local(on_device(as_argument(part), output.device))
            packed.append((output.slot, readers, payload, contained))
        for position, (slot, readers, payload, contained) in enumerate(packed):
            if contained:  # Only now, so that an input which cannot be pickled leaves nothing held.
                packed[position] = slot, readers, self._lend(payload, contained, readers), contained
        with client.lock:
            run, self._runs = self._runs, self._runs + 1
            for slot, readers, payload, _ in packed:
                frame = calls.VALUE, self._id, (run, slot, payload)
                if slot in awaited:  # An actor that waited for it could not serve the call that makes it.
                    client.references.when_done(awaited[slot], partial(_send, frame, readers))
                else:
                    _send(frame, readers)
            refs = {slot: client.references.new() for slot in self._plan.results}
            self._unfinished[run] = _Run(dict(refs), packed)
            if self.failure is not None:
                self.on_break(self.failure)
        return [refs[slot] for slot in self._plan.results]

    def close_when_idle(self) -> None:
        self._is_closing = True
        if not self._unfinished:
            self._close()

    def on_value(self, run: int, slot: int, payload: Payload, contained: Contained) -> None:
        awaited = self._unfinished[run].awaited
        self._client.lock.keep(ref := awaited.pop(slot))
        if not awaited:
            self._client.lock.keep(self._unfinished.pop(run))
        self._client.references.settle(ref, payload, contained)
        if self._is_closing and not self._unfinished:
            self._close()

    def on_break(self, cause: Payload) -> None:
        self.failure = self.failure or cause
        unfinished, self._unfinished = self._unfinished, {}
        self._client.lock.keep(unfinished)
        for run in unfinished.values():
            for ref in run.awaited.values():
                self._client.references.settle(ref, self.failure, self._refusals)
        self._close()

    def actors_behind(self, id: int) -> list[int]:
        is_awaited = any(ref._id == id for run in self._unfinished.values() for ref in run.awaited.values())
        return list(self._plan.actors) if is_awaited else []

    def _lend(self, payload: Payload, contained: Sequence[object], readers: list[Reader]) -> Payload:
        if len(contained) == 1 and payload[0] == STORED and all(each.is_local for each in readers):
            return STORED, payload[1], ()  # The run keeps its blob alive, so nobody need be told.
        return hand_over(self._client, payload, readers, is_only_use=False)

    def _await(self, answers: list[Ref]) -> None:
        """Until the first failure: the others may be waiting for that one to join a group."""
        self._client.waiting.block(answers, len(answers), -1, True)
        with self._client.lock:
            for answer in answers:
                mark_seen(answer)
                if answer._failed:
                    self._refusals.append(answer)
                    self.on_break(answer._payload)

    def _close(self) -> None:
        for link in self._links.values():
            if link.graphs.pop(self._id, None) is not None:
                self._close_on(link)

    def _close_on(self, link: WorkerLink, answer: Ref | None = None) -> None:
        link.channel.send((calls.CLOSE_GRAPH, self._id))


def _send(frame: tuple[Any, ...], readers: list[Reader], awaited: Ref | None = None) -> None:
    for reader in readers:
        reader.channel.send(frame)
