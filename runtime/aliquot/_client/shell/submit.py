"""Turns `.remote(...)` into a call, for whatever the compiled path does not take."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from aliquot._client.state.streams import ObjectRefGenerator, Stream
from aliquot._core import Call, Invoker, ObjectRef, are_scalars, argument_shape
from aliquot._wire.calls import STREAMING, CallSpec
from aliquot.exceptions import PendingCallsLimitExceeded

if TYPE_CHECKING:
    from aliquot._client.client import Client
    from aliquot._client.state.lanes import CallLane

MOST_SHAPES = 64
Inputs = list[tuple[int | str, ObjectRef[Any]]]


def invoker(
    client: Client, lane: CallLane, spec: CallSpec, retries: int, pins: Sequence[object], signature: Any
) -> Invoker:
    """`pins` stay alive until each call ends; `signature.check` refuses wrong arguments."""
    running = client.host.running if client.host is not None else None
    template = client.template(spec, retries)
    return Invoker(
        template, lane, pins, signature, client.ids, client.objects, partial(_submit, client), running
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
        if ref._objects is not client.objects:
            ref._objects.share(ref)  # Its runtime is gone, which this says.
    return (args, kwargs), inputs


def _submit(client: Client, invoker: Invoker, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if client.failure is not None:
        client.objects.unpack(client.failure)
    count = invoker.template.spec.num_returns
    invoker.signature.check(args, kwargs)
    if count == 1 and len(invoker.proven) < MOST_SHAPES:
        invoker.proven.add(argument_shape(args, kwargs))
    call = Call(client.ids.take(max(count, 1)), invoker.template, invoker.lane)
    (args, kwargs), inputs = split_inputs(client, args, kwargs)
    carried: Sequence[object] = ()
    if are_scalars(args, kwargs):
        call.arguments = args
    else:
        call.packed, carried = client.objects.pack((args, kwargs))
    call.pins = (invoker.pins, carried, inputs) if carried or inputs else invoker.pins
    call.parent = client.host.running() if client.host is not None else None
    result = attach_returns(client, call)
    try:
        with client.guard:
            if inputs:
                call.inputs = inputs
                client.inputs.submit(call)
            else:
                call.lane.accept(call)
    except (PendingCallsLimitExceeded, ValueError):  # It was refused.
        call.returns = None  # The collector cannot see this cycle, which would keep its actor and arguments.
        raise
    return result


def attach_returns(client: Client, call: Call) -> Any:
    """Make the references that the call will resolve, and return what `.remote()` does."""
    count = call.template.spec.num_returns
    if count == STREAMING:
        call.returns = Stream(client, call)
        return ObjectRefGenerator(call.returns)
    refs: list[ObjectRef[Any]] = [ObjectRef(client.objects, call.id + i) for i in range(max(count, 1))]
    for ref in refs:
        ref._call = call
    call.returns = refs if count > 1 else refs[0]
    return list(refs) if count > 1 else refs[0] if count else None
