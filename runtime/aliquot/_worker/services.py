"""The runtime's own calls into an actor, which `_api/services.py` makes. Few actors ever load this."""

from __future__ import annotations

import _thread
import contextlib
from collections.abc import Callable
from functools import partial

from aliquot._api.graphs.plans import Step
from aliquot._api.services import ActorAddress
from aliquot._worker import tensor_transport
from aliquot._worker.stages import Stage
from aliquot._worker.worker import Worker
from aliquot.util import collective


class Services:
    """Each public name is one."""

    send_tensors = staticmethod(tensor_transport.send_tensors)
    return_tensors = staticmethod(tensor_transport.return_tensors)
    leave_group = staticmethod(tensor_transport.leave_group)

    def __init__(self, worker: Worker, start_runtime_thread: Callable[[], None]) -> None:
        self._worker, self._start_runtime_thread = worker, start_runtime_thread

    def ready(self, *backends: str) -> None:
        """Raises if it could not join groups of these backends, in which the others would wait for it."""
        for backend in backends:
            collective._distributed()
            collective._check_backend(backend)

    def join_group(self, name: str, backend: str, size: int, rank: int) -> None:
        tensor_transport.join_group(name, backend, size, rank)
        self._start_runtime_thread()

    def open_stage(
        self, graph: int, steps: list[Step], actors: dict[int, ActorAddress], groups: dict[str, list[int]]
    ) -> None:
        assert self._worker.actor is not None
        own_id, joined = self._worker.actor.id, []
        for backend, members in groups.items():
            if own_id in members:
                joined.append(f"graph-{graph:x}-{backend}")
                self.join_group(joined[-1], backend, len(members), members.index(own_id))
        Stage(self._worker, graph, steps, partial(_leave_aside, joined)).connect(actors)


def _leave_aside(groups: list[str]) -> None:
    """A stage closes under the lock, and leaving waits for what is being sent."""
    for name in groups:
        with contextlib.suppress(RuntimeError):  # With no thread to be had, it stays in the group.
            _thread.start_new_thread(tensor_transport.leave_group, (name,))
