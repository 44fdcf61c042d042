"""One caller's calls to one actor, across the actor's restarts."""

from __future__ import annotations

from aliquot._client.state.lanes import CallLane
from aliquot._client.state.links import Links, WorkerLink
from aliquot._client.state.references import References
from aliquot._core import Call, Lock
from aliquot._wire import messages
from aliquot._wire.calls import EVERYTHING
from aliquot.exceptions import PendingCallsLimitExceeded


class ActorLane(CallLane):
    def __init__(
        self,
        lock: Lock,
        references: References,
        links: Links,
        actor: int,
        ordered: bool,
        max_pending_calls: int,
    ) -> None:
        super().__init__(lock, references, EVERYTHING, 0, ordered)
        self._links = links
        self.direct = max_pending_calls < 0
        self.patience = EVERYTHING
        self.actor, self.max_pending_calls = actor, max_pending_calls
        self._link: WorkerLink | None = None
        self._place: messages.ActorAt | None = None  # Where the actor runs, unless that worker is gone.

    @property
    def is_placed(self) -> bool:
        return self._place is not None

    def accept(self, call: Call) -> None:
        pending = len(self.queue) - self.cancelled_in_queue + len(self.set_aside)
        if 0 <= self.max_pending_calls <= pending + (len(self._link.in_flight) if self._link else 0):
            raise PendingCallsLimitExceeded(
                f"{call.template.spec.name} was not called: this process already has "
                f"max_pending_calls={self.max_pending_calls} calls to the actor. Wait for one to finish."
            )
        self.enqueue(call)

    def move_to(self, place: messages.ActorAt) -> None:
        """The calls that the last worker dropped go first, so a new one waits for that link to finish."""
        self._place = place
        self._connect()

    def leave(self, worker: int) -> None:
        """That worker is gone, perhaps before this lane had a link to it."""
        if self._place is not None and self._place.worker == worker:
            self._place = None

    def expect_restart(self) -> None:
        if self._link is not None:
            self._link.detach()

    def on_link_finished(self) -> None:
        self._link = None
        self.patience = 0  # If the worker lives and only the connection failed, the next call tries again.
        if self.queue:
            self._connect()

    def on_backlog(self) -> None:
        self._connect()

    def _connect(self) -> None:
        if self._link is None and self._place is not None and self.failure is None:
            place, self.patience = self._place, EVERYTHING
            link = self._link = self._links.to(place.worker, place.node, place.address)
            link.lane = link.owner = self
            self.refill(link)
