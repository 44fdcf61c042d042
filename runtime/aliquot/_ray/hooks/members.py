"""Private members of Ray's handles and streams. `self` is one of aliquot's."""

from importlib import import_module
from typing import Any

from aliquot._api.calls.handles import ActorHandle, lane_of
from aliquot._client.shell.generator import ObjectRefGenerator
from aliquot._core import ObjectRef

_generator_ref = property(ObjectRefGenerator.completed)
_stream_exhausted = ObjectRefGenerator.is_finished


def _get_next_ref_n(self: ObjectRefGenerator[Any], num_refs: int) -> list[ObjectRef[Any]]:
    with self._client.lock:
        return self._stream.peek(num_refs)


def _consume_next_ref_n(self: ObjectRefGenerator[Any], num_refs: int) -> None:
    with self._client.lock:
        for _ in range(min(num_refs, len(self._stream.items))):
            self._client.lock.keep(self._stream.take())


def _get_local_state(self: ActorHandle[Any]) -> int:
    """What this process last heard of an actor that has started."""
    lane = vars(self).get("_aliquot_lane")
    if lane is None:  # It is kept, because the client forgets a dead actor's lane.
        lane = vars(self)["_aliquot_lane"] = lane_of(self._aliquot_ref, self._aliquot_interface)
    states = import_module("ray.core.generated.gcs_pb2").ActorTableData
    return states.DEAD if lane.failure is not None else states.ALIVE if lane.is_placed else states.RESTARTING
