"""Holds calls until the references among their arguments have values."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any

from aliquot._client.state.references import References, mark_seen
from aliquot._client.state.routes import Routes
from aliquot._core import Call, ObjectRef
from aliquot._wire.payloads import failure, input_failure, overflow_of


class Inputs:
    def __init__(self, references: References, routes: Routes) -> None:
        self._references, self._routes = references, routes
        self._arrivals: deque[tuple[Call, ObjectRef[Any]]] = deque()
        self._working = False

    def submit(self, call: Call) -> None:
        """`call.inputs` holds (place, reference) now, and (place, payload) once it can be sent."""
        refs = [ref for _, ref in call.inputs or ()]
        self._references.fetch(refs)
        missing = [ref for ref in refs if not ref._done or ref._failed]
        call.unresolved = len(missing)
        if not missing:
            if refusal := _fill_in(call):
                raise ValueError(refusal)
            call.lane = self._routes.near_inputs(call)
        call.lane.accept(call)
        for ref in missing:
            if ref._done:
                self._on_arrival(call, ref)
            else:
                ref._listen(partial(self._on_arrival, call))

    def _on_arrival(self, call: Call, ref: ObjectRef[Any]) -> None:
        self._arrivals.append((call, ref))
        if self._working:
            return  # An error runs down a chain of any length, so this is a loop and not a recursion.
        self._working = True
        try:
            while self._arrivals:
                self._take(*self._arrivals.popleft())
        finally:
            self._working = False

    def _take(self, call: Call, ref: ObjectRef[Any]) -> None:
        if call.cancelled:
            return
        if ref._failed:
            mark_seen(ref)  # The error lives on as this call's.
            cause = input_failure(call.template.spec.name, ref._payload)
            call.lane.fail_unsent(call, cause, [ref] if ref._payload[2] else None)
            return
        call.unresolved -= 1
        if call.unresolved:
            return
        if refusal := _fill_in(call):
            call.lane.fail_unsent(call, failure("ValueError", refusal))
        elif call.lane.set_aside.pop(call.id, None):
            call.lane = self._routes.near_inputs(call)
            call.lane.enqueue(call)
        else:
            call.lane.pump()


def _fill_in(call: Call) -> str:
    """Return why the call cannot be sent, if it cannot."""
    call.inputs = [(place, ref._payload) for place, ref in call.inputs or ()]
    overflow = overflow_of(call.inputs, "arguments")
    return overflow and f"{call.template.spec.name} cannot be called: {overflow}."
