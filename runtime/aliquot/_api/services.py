"""Calls to the runtime's own code inside an actor. `_worker/services.py` lists what can be called."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple

from aliquot._client import submit
from aliquot._client.state.actor_lane import ActorLane
from aliquot._core import ObjectRef
from aliquot._wire.calls import SERVICE_PREFIX, CallSpec

_ANY_ARGUMENTS = SimpleNamespace(check=lambda args, kwargs: None)


class ActorAddress(NamedTuple):
    """What it takes to call an actor. Like a handle, it can be pickled, and keeps the actor alive."""

    ref: ObjectRef[Any]
    ordered: bool
    max_pending_calls: int

    @classmethod
    def of(cls, ref: ObjectRef[Any], interface: Any) -> ActorAddress:
        return cls(ref, interface.ordered, interface.max_pending_calls)

    @property
    def id(self) -> int:
        return self.ref._id

    def lane(self) -> ActorLane:
        return self.ref._client.routes.actor_lane(self.id, self.ordered, self.max_pending_calls)

    def call(self, service: str, *args: object, concurrency_group: str = "") -> ObjectRef[Any]:
        name = SERVICE_PREFIX + service
        spec = CallSpec(name, name, concurrency_group=concurrency_group)
        invoker = submit.invoker(self.ref._client, self.lane(), spec, 0, (self.ref,), _ANY_ARGUMENTS)
        return invoker.invoke(args, {})
