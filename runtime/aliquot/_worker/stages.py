"""An actor's part of a compiled graph.

Values arrive as frames, from the graph's caller and from other actors. Once a step has its own, it joins the
actor's calls as any call does, so it runs on the right thread or loop and shows in the lists. It sends its
results on by itself, and has no reply.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from types import CoroutineType
from typing import Any

from aliquot._api.graphs.plans import CALLER, Output, Reader, Step, hand_over
from aliquot._api.services import ActorAddress
from aliquot._api.tensors.parcels import on_device
from aliquot._client.state.links import WorkerLink
from aliquot._client.state.references import Contained
from aliquot._core import Inbox, Target
from aliquot._wire import calls, queries
from aliquot._wire.payloads import RAISED, Payload, failure, references_in
from aliquot._worker.worker import Worker
from aliquot.exceptions import ActorUnavailableError

Value = tuple[Payload, Contained]
Values = dict[int, Value]  # One run's, by slot.


class Stage:
    def __init__(self, worker: Worker, graph: int, steps: list[Step], on_close: Callable[[], None]) -> None:
        call = worker.running()
        assert call is not None and worker.actor is not None
        self._worker, self._client, self._graph, self._steps = worker, worker.client, graph, steps
        self._on_close, self._actor = on_close, worker.actor
        self.owner = call.caller
        self._links: list[WorkerLink] = []
        self._others: dict[int, list[Reader]] = {}  # Each slot's readers, but for this actor.
        self._arrived: dict[int, Values] = {}
        self._run = self._next_step = 0
        self._inbox = Inbox(self.owner.client, worker.accept)
        self._inbox.channel.close()  # Its replies go nowhere.
        for number, step in enumerate(steps):
            target = self._inbox.targets[number] = Target(step.spec._replace(num_returns=1))
            target.function = partial(self._perform, step, worker.load(target))

    def connect(self, actors: dict[int, ActorAddress]) -> None:
        client = self._client
        outputs = [output for step in self._steps for output in step.outputs]
        peers = {id for output in outputs for id in output.readers} - {CALLER, self._actor.id}
        lanes = {id: actors[id].lane() for id in peers}
        readers = {CALLER: Reader(self.owner.client, self.owner.is_local, self.owner.channel)}
        client.ask(queries.Barrier())  # They are all alive, so the controller has now said where.
        with client.lock:
            self._worker.stages[self._graph] = self
            for id, lane in lanes.items():
                if link := client.links.to_actor(lane):
                    readers[id], link.graphs[self._graph] = Reader.at(link, client.identity.node), self
                    self._links.append(link)
            if self.owner.channel.ended or len(self._links) < len(lanes):
                self.close()
                raise ActorUnavailableError("An actor of the graph has just died.")
            self._others = {
                each.slot: [readers[id] for id in each.readers if id in readers] for each in outputs
            }

    # These need the lock.

    def on_value(self, run: int, slot: int, payload: Payload, contained: Contained) -> None:
        """Steps begin run by run, and within a run in the order of binding."""
        self._arrived.setdefault(run, {})[slot] = payload, contained
        frames, steps = [], self._steps
        while (values := self._arrived.get(self._run)) and steps[self._next_step].needs <= values.keys():
            id = self._client.requests.ids.take()
            frames.append((calls.CALL, id, self._next_step, (self._run, values), None, None))
            self._next_step += 1
            if self._next_step == len(steps):
                del self._arrived[self._run]
                self._run, self._next_step = self._run + 1, 0
        self._inbox.on_frames(frames)

    def on_break(self, cause: Payload) -> None:
        self.owner.channel.send((calls.GRAPH_BROKE, self._graph, cause))

    def actors_behind(self, id: int) -> list[int]:
        return []

    def close(self) -> None:
        del self._worker.stages[self._graph]
        for link in self._links:
            link.graphs.pop(self._graph, None)
        self._client.lock.keep((self._arrived, list(self._inbox.targets.values())))
        self._arrived = {}
        self._inbox.targets.clear()
        self._on_close()

    # These run as a call.

    def _perform(self, step: Step, method: Callable[..., Any], run: int, values: Values) -> Any:
        args, kwargs, unpack = list(step.args), dict(step.kwargs), self._client.values.unpack
        try:
            for place, slot in step.inputs.items():
                if isinstance(place, str):
                    kwargs[place] = unpack(values[slot][0])
                else:
                    args[place] = unpack(values[slot][0])
            result = method(*args, **kwargs)
            if type(result) is CoroutineType:
                return self._finish_later(step, run, result)
            self._pass_on(step, run, result)
        except SystemExit:
            raise
        except BaseException as error:
            failed = (values[slot] for slot in step.inputs.values() if _has_failed(values[slot]))
            self._pass_on_error(step, run, next(failed, None) or self._packed(step, error))
            raise

    async def _finish_later(self, step: Step, run: int, coroutine: Any) -> None:
        try:
            self._pass_on(step, run, await coroutine)
        except (SystemExit, GeneratorExit):
            raise
        except BaseException as error:
            self._pass_on_error(step, run, self._packed(step, error))
            raise

    def _pass_on(self, step: Step, run: int, result: Any) -> None:
        count, pack, first = len(step.outputs), self._client.values.pack_local, step.outputs[0]
        if count == 1 and not (first.transport or first.device):  # The common case.
            self._send(run, first, *pack(result))
            return
        results = list(result) if count > 1 and isinstance(result, Iterable) else [result]
        if len(results) != count:
            name = step.spec.name
            raise ValueError(f"{name} has num_returns={count}, but it returned {len(results)} value(s).")
        # All are packed first, so that an error takes the place of all or of none.
        packed = [
            (output, pack(self._for_transport(output, value)))
            for output, value in zip(step.outputs, results, strict=True)
            if output.readers
        ]
        for output, (payload, contained) in packed:
            self._send(run, output, payload, contained)

    def _pass_on_error(self, step: Step, run: int, error: Value) -> None:
        call = self._worker.running()
        assert call is not None
        call.cancelled = True  # The worker only records that the call failed, and packs no error.
        for output in step.outputs:
            self._send(run, output, *error)

    def _packed(self, step: Step, error: BaseException) -> Value:
        try:
            inner, contained = self._client.values.pack(self._worker.capture(error, step.spec.name))
        except Exception as trouble:  # It was too large to send inline, and the store is full.
            text = f"{step.spec.name} raised {type(error).__name__}, which could not be sent: {trouble}"
            return failure("RaySystemError", text), None
        return (RAISED, inner, references_in(inner)), contained

    def _for_transport(self, output: Output, value: object) -> object:
        if not output.transport:
            return on_device(value, output.device)
        from aliquot._worker.tensor_transport import keep_tensors  # Most graphs have no use for it.

        # The next run may change the tensors before this one's have been read.
        return keep_tensors(self._client, self._actor, value, output.transport, output.device, copies=True)

    def _send(self, run: int, output: Output, payload: Payload, contained: Contained) -> None:
        if self._worker.exiting:
            return
        others = self._others[output.slot]
        if contained:
            payload = hand_over(self._client, payload, others, is_only_use=len(output.readers) == 1)
        for reader in others:
            reader.channel.send((calls.VALUE, self._graph, (run, output.slot, payload)))
        if len(others) < len(output.readers):
            with self._client.lock:
                if self._graph in self._worker.stages:
                    self.on_value(run, output.slot, payload, contained)


def _has_failed(value: Value) -> bool:
    return type(value[0]) is tuple and value[0][0] >= RAISED
