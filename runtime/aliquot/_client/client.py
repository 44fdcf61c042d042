"""A driver's or a worker's end of the runtime: the calling side's logic, joined to real sockets."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from aliquot._client.shell.blobs import Blobs
from aliquot._client.shell.connection import Connection
from aliquot._client.shell.values import Values
from aliquot._client.shell.waiting import Waiting
from aliquot._client.state import lineage
from aliquot._client.state.actor_lane import ActorLane
from aliquot._client.state.calling import CallingState
from aliquot._client.state.lanes import completion_of
from aliquot._core import Channel, decode_message
from aliquot._wire import messages, queries
from aliquot._wire.payloads import failure
from aliquot._wire.specs import Identity

if TYPE_CHECKING:
    from aliquot._client.shell.awaiting import Awaiting

SHUT_DOWN = "The runtime was shut down, and its calls, actors and objects with it."


class Client(CallingState):
    """It builds the parts, starts and stops them. No part imports it."""

    def __init__(self, identity: Identity, arena_fd: int) -> None:
        self.connection = connection = Connection()
        super().__init__(connection, identity)
        self.lineage.limit = lineage.limit_in(os.environ)
        self.inherited = False  # This is a forked child's copy of its parent's client.
        self.address = identity.address
        self.origin = identity.address, identity.namespace, identity.client  # What a child process joins.
        self.runtime_env: dict[str, Any] = decode_message(identity.runtime_env)
        self.poller, self.background = connection.poller, connection.background
        self.waiting = Waiting(self.poller, self.requests, self.status)
        self.ask, self.ask_later = self.waiting.ask, self.requests.ask
        blobs = Blobs(connection, self.requests, self.references, self.waiting, identity, arena_fd)
        self.values = Values(connection, self.requests, self.references, self.waiting, blobs)
        self._awaiting: Awaiting | None = None
        self.handlers[messages.Adopted] = blobs.local.on_adopted
        self.handlers[messages.SpillFile] = blobs.on_spill_file
        self.handlers[messages.CollectGarbage] = blobs.on_collect_garbage
        self.handlers[messages.Output] = connection.printer.print_output

    @property
    def awaiting(self) -> Awaiting:
        if self._awaiting is None:
            from aliquot._client.shell.awaiting import Awaiting  # A program without asyncio does not load it.

            made = Awaiting(self.poller, self.requests, self.references, self.waiting, self.values)
            with self.lock:
                self._awaiting = self._awaiting or made
        return self._awaiting

    def start(self, channel: Channel, early_frames: list[Any]) -> None:
        self.connection.channel = channel
        with self.lock:
            self.poller.add(channel, channel.fd, self._on_frames, self._on_disconnected)
            self._on_frames(early_frames)
        self.background.start()

    def remove_group(self, group: int) -> None:
        """No later call of this process slips through to a worker in the group."""
        with self.lock:
            self.routes.remove_group(group)
        if self.routes.actor_lanes:  # Only the controller knows their groups. Deaths come before its answer.
            self.waiting.until_done([self.ask_later(queries.Barrier())])

    def report_exactly(self) -> None:
        """Bring the controller up to date, so that a query after this sees what the program has seen."""
        with self.lock:
            self.background.run_chores()
            self.values.blobs.local.announce_all()
            self.routes.report_exactly()

    def finish_actor_calls(self, seconds: float) -> None:
        with self.lock:
            calls = [call for call in self.routes.unfinished_calls() if isinstance(call.lane, ActorLane)]
            ends = [completion_of(call) for call in calls]
        self.waiting.until_done(ends, seconds)

    def leave(self, seconds: float) -> None:
        """End a driver's job, and wait for its workers' last prints. `close` must follow."""
        with self.lock:
            self.background.run_chores()
            left = self.ask_later(queries.Leave())
            self.fail_calls(SHUT_DOWN)
        self.waiting.until_done([left], seconds)

    def close(self) -> None:
        with self.lock:
            self.fail_everything(SHUT_DOWN)
            self.values.blobs.detach()
            self.poller.close()
        self.background.join()
        self.values.close()
        if self._awaiting is not None:
            self._awaiting.close()
        self.connection.printer.close()

    def abandon(self) -> None:
        """In a forked child, where nothing may touch the parent's sockets or wait for its threads."""
        self.requests.failure = failure(
            "RaySystemError",
            "This reference came through fork(), and works only in the parent process. "
            "Pass its value to the child, or have the child make the call.",
        )
        self.inherited = True
        self.poller.abandon()
        for lane in self.routes.lanes():
            lane.direct = False

    def _on_frames(self, frames: list[Any]) -> None:
        for frame in frames:
            message = messages.from_frame(frame)
            self.handlers[type(message)](message)
        self.poller.flush()

    def _on_disconnected(self) -> None:
        fault = self.connection.channel.fault and f" {self.connection.channel.fault}"
        if self.waiting.host is not None:
            os.write(2, fault.encode(errors="replace"))
            os._exit(1)
        self.values.blobs.detach()
        self.fail_everything(
            f"The connection to aliquot's agent is lost: it was stopped or killed.{fault} "
            f"Call shutdown(), then init(), to start again."
        )
