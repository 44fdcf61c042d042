"""Turns `.remote(...)` into a call, for whatever the compiled path does not take."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from aliquot._client import current
from aliquot._client.shell.generator import ObjectRefGenerator
from aliquot._client.state.actor_lane import ActorLane
from aliquot._client.state.lanes import CallLane
from aliquot._client.state.streams import Stream
from aliquot._core import Call, Invoker, ObjectRef, are_scalars, argument_shape, new_reference
from aliquot._wire.calls import STREAMING, CallSpec

if TYPE_CHECKING:
    from aliquot._client.client import Client

MOST_SHAPES = 64
Inputs = list[tuple[int | str, ObjectRef[Any]]]


def invoker(
    client: Client, lane: CallLane, spec: CallSpec, retries: int, pins: Sequence[object], signature: Any
) -> Invoker:
    """`pins` stay alive until each call ends; `signature.check` refuses wrong arguments."""
    host = client.waiting.host
    return Invoker(
        client.routes.template(spec, retries),
        lane,
        pins,
        signature,
        client.requests.ids,
        client,
        client.values.pack_local,
        partial(_submit, client),
        host.running if host is not None else None,
    )


def split_inputs(client: Client, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Inputs]:
    """(args, kwargs) with a gap for each reference, and the references with their places."""
    inputs: Inputs = [(place, value) for place, value in enumerate(args) if type(value) is ObjectRef]
    if inputs:
        args = tuple(None if type(value) is ObjectRef else value for value in args)
    for name, value in kwargs.items():
        if type(value) is ObjectRef:
            inputs.append((name, value))
            kwargs[name] = None
    for _, ref in inputs:
        if ref._client is not client:
            ref._client.references.share(ref)  # Its runtime is gone, which this says.
    return (args, kwargs), inputs


def _submit(client: Client, invoker: Invoker, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    requests, host = client.requests, client.waiting.host
    if requests.failure is not None:
        return _after_fork(client, invoker).invoke(args, kwargs)
    count = invoker.template.spec.num_returns
    invoker.signature.check(args, kwargs)
    if count == 1 and len(invoker.proven) < MOST_SHAPES:
        invoker.proven.add(argument_shape(args, kwargs))
    call = Call(requests.ids.take(max(count, 1)), invoker.template, invoker.lane)
    (args, kwargs), inputs = split_inputs(client, args, kwargs)
    carried: Sequence[object] = ()
    if are_scalars(args, kwargs):
        call.arguments = args
    else:
        call.packed, carried = client.values.pack_local((args, kwargs))
    call.pins = (invoker.pins, carried, inputs) if carried or inputs else invoker.pins
    call.parent = host.running() if host is not None else None
    with client.lock:
        result = _attach_returns(client, call)
        try:
            if inputs:
                call.inputs = inputs
                client.inputs.submit(call)
            else:
                call.lane.accept(call)
        except Exception:  # It was refused.
            call.returns = None  # The collector cannot see this cycle, which would keep the arguments.
            raise
    return result


def _after_fork(client: Client, stale: Invoker) -> Invoker:
    """A forked child calls its parent's actors as a driver of its own. Anything else gets the failure."""
    lane = stale.lane
    if not isinstance(lane, ActorLane):
        client.requests.raise_if_failed()
    assert isinstance(lane, ActorLane)
    own = current.successor(client)
    handle = own.references.adopt(lane.actor)
    own_lane = own.routes.actor_lane(lane.actor, lane.ordered, lane.max_pending_calls)
    return invoker(own, own_lane, stale.template.spec, stale.template.retries, (handle,), stale.signature)


def _attach_returns(client: Client, call: Call) -> Any:
    """Make the references that the call will resolve, and return what `.remote()` does."""
    count = call.template.spec.num_returns
    if count == STREAMING:
        call.returns = Stream.of(call, client.references, new_reference(client, call.id))
        return ObjectRefGenerator(call.returns)
    refs = [new_reference(client, call.id + i) for i in range(max(count, 1))]
    for ref in refs:
        ref._call, ref._task = call, call.id
    call.returns = refs if count > 1 else refs[0]
    return list(refs) if count > 1 else refs[0] if count else None
