"""A GPU worker that is to exit leaves the calls that it has not sent to a worker without a GPU.

Its GPU passes on only when it is gone, and those calls may be waiting for that very GPU.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from aliquot._api.calls.functions import RemoteFunction
from aliquot._client import current
from aliquot._client.client import Client
from aliquot._client.state.lanes import completion_of
from aliquot._client.state.streams import Stream
from aliquot._core import Call, ObjectRef
from aliquot._wire import messages
from aliquot._wire.calls import STREAMING, CallSpec
from aliquot._wire.specs import TaskSpec


class _Unsent(NamedTuple):
    route: TaskSpec | tuple[int, bool]  # A task's lane, or an actor and whether its calls are ordered.
    spec: CallSpec
    retries: int
    id: int
    arguments: Any
    packed: Any
    inputs: Any
    has_unresolved_inputs: bool
    pins: Any
    returns: list[ObjectRef[Any]]


def leave_unsent_calls(client: Client) -> None:
    while True:  # Calls in flight finish first, or an actor could see the later ones before them.
        with client.lock:
            in_flight = [completion_of(call) for call in client.links.calls_in_flight()]
            if not in_flight:
                unsent = _take_unsent(client)
                break
        client.waiting.until_done(in_flight)
    if unsent:
        options = {
            "num_cpus": 0,
            "max_retries": 0,
            "scheduling_strategy": "DEFAULT",
            "name": "aliquot.handoff",
        }
        RemoteFunction(_take_over, options).remote(unsent)


def _take_unsent(client: Client) -> list[_Unsent]:
    routes: list[tuple[Any, Any]] = list(client.routes.task_lanes.items())
    routes += [((actor, lane.ordered), lane) for actor, lane in client.routes.actor_lanes.items()]
    unsent = [_describe(route, call) for route, lane in routes for call in lane.give_up_unsent()]
    for lane in client.routes.task_lanes.values():
        lane.report()
    return unsent


def _describe(route: Any, call: Call) -> _Unsent:
    returns = call.returns if isinstance(call.returns, list) else [completion_of(call)]
    for ref in returns:
        ref._call = None
    spec, unresolved = call.template.spec, call.unresolved > 0
    return _Unsent(
        route,
        spec,
        call.retries,
        call.id,
        call.arguments,
        call.packed,
        call.inputs,
        unresolved,
        call.pins,
        returns,
    )


def _take_over(unsent: list[_Unsent]) -> None:
    client = current.client()
    calls = [_remake(client, each) for each in unsent]
    with client.lock:
        client.post(messages.Promise(tuple(ref._id for each in unsent for ref in each.returns)))
        client.requests.promises += 1
        for call, each in zip(calls, unsent, strict=True):
            if each.has_unresolved_inputs:
                client.inputs.submit(call)
            else:
                call.lane.accept(call)


def _remake(client: Client, unsent: _Unsent) -> Call:
    route, returns = unsent.route, unsent.returns
    lane = (
        client.routes.task_lane(route)
        if isinstance(route, TaskSpec)
        else client.routes.actor_lane(*route, -1)
    )
    call = Call(unsent.id, client.routes.template(unsent.spec, unsent.retries), lane)
    call.arguments, call.packed, call.inputs, call.pins = (
        unsent.arguments,
        unsent.packed,
        unsent.inputs,
        unsent.pins,
    )
    if unsent.spec.num_returns == STREAMING:  # Its reader is gone; only its end can still be awaited.
        call.returns = Stream.of(call, client.references, returns[0])
    else:
        call.returns = returns if len(returns) > 1 else returns[0]
    for ref in returns:
        ref._call, ref._unfetched = call, False
        ref._listen(client.references.publish)
    return call
