"""One caller's tasks of one shape, and the leases that carry them.

Short tasks are pipelined. If a lease then falls idle while tasks sit behind a long one, that one's
lease is closed, which its agent does in shared memory, and the unstarted tasks come back.
"""

from __future__ import annotations

from aliquot._client.state.lanes import CallLane
from aliquot._client.state.links import Links, WorkerLink
from aliquot._client.state.ports import Ports
from aliquot._client.state.references import Contained, References
from aliquot._core import Call, Link
from aliquot._wire import calls, messages
from aliquot._wire.payloads import Payload
from aliquot._wire.specs import TaskSpec

WIDEST_WINDOW = 256
REPORT_SECONDS = 0.01  # How stale the controller's count of waiting tasks can be.
TAKE_BACK_SECONDS = 0.003  # Longer than a full window of short tasks takes.
GROWTH_REPORTED = 8  # A backlog that has grown this many times is reported without delay.

# Nothing in the ledger limits tasks that ask for no resource. While they are this short and results
# keep coming, processes beyond a few would only take turns on the same cores.
SHORT_MICROSECONDS = 50_000
STALL_SECONDS = 0.1


class TaskLane(CallLane):
    can_force = True

    def __init__(
        self, ports: Ports, references: References, links: Links, number: int, spec: TaskSpec
    ) -> None:
        # A worker that may exit after any call gets one at a time.
        super().__init__(ports.lock, references, 1, 0 if spec.max_calls else WIDEST_WINDOW, ordered=False)
        self._ports, self._links = ports, links
        self.number, self.spec = number, spec
        self.turn_limit = spec.max_calls
        self.leased: dict[WorkerLink, None] = {}
        self._leases_seen = 0
        self._reported = 0  # What the controller believes is waiting.
        self._report_due = self._take_back_due = False
        self._enough_leases = 0 if spec.needs.amounts else max(4, ports.cpus)
        self._results_seen, self._progress_at = 0, float("-inf")
        self._holds_back = False  # It reports fewer tasks than wait.

    def on_leased(self, message: messages.Leased) -> None:
        self._leases_seen += 1
        self._reported = max(0, self._reported - 1)
        link = self._links.to(message.worker, message.node, message.address)
        link.detach()
        link.lane, link.lease, link.turns = self, message.lease, 0
        self.leased[link] = None
        link.channel.post((calls.LEASE, message.lease))
        self.refill(link)
        self.report()
        if not link.turns and not self._pipelined():
            self._give_back(link)
        elif not link.turns:
            self._take_back()

    def on_backlog(self) -> None:
        waiting = len(self.queue) + 1
        if not self._reported or waiting >= self._reported * GROWTH_REPORTED:
            self.report()
        self._report_soon()
        self.patience = calls.EVERYTHING if self._holds_back else self._reported * GROWTH_REPORTED - waiting
        self._take_back_soon()

    def on_progress(self, link: WorkerLink) -> None:
        self._report_soon()
        if not link.in_flight:
            self._take_back_soon()

    def on_detached(self, link: Link) -> None:
        assert isinstance(link, WorkerLink)
        del self.leased[link]

    def recount(self) -> None:
        """The controller has forgotten how many tasks wait."""
        self._reported = 0
        self.report()

    def report(self) -> None:
        waiting = len(self.queue) - self.cancelled_in_queue + self._pipelined()
        self.has_backlog = waiting > 0
        self._holds_back = self.has_backlog and self._enough_leases > 0 and self._drains_quickly()
        if self._holds_back:
            waiting = min(waiting, max(0, self._enough_leases - len(self.leased)))
            self._report_soon()  # To notice a stall.
        if waiting != self._reported and self.failure is None:
            self._reported = waiting
            name = self.queue[0].template.spec.name if self.queue else ""
            self._ports.send(messages.Want(self.number, waiting, self._leases_seen, name))

    def return_idle_leases(self) -> None:
        for link in list(self.leased):
            # A worker that has reached max_calls is not idle, but exiting.
            if not link.in_flight and not (self.spec.max_calls and link.turns):
                self._give_back(link)

    def requeue(self, returned: list[Call]) -> None:
        self.narrow()
        super().requeue(returned)

    def cancel(self, call: Call, force: bool, recursive: bool) -> None:
        super().cancel(call, force, recursive)
        link = call.link
        if force and link is not None:
            # Whether the worker is killed depends on which call it is in, and closing the lease tells.
            call.forced = True
            if link.closed_lease == call.lease:
                self._links.kill_if_forced(link)
            else:
                self._ports.send(messages.TakeBack(call.lease))

    def fail_unsent(self, call: Call, payload: Payload, contained: Contained = None) -> None:
        super().fail_unsent(call, payload, contained)
        if self.queue:
            self._report_soon()
        else:
            self.report()

    def refuse(self, cause: Payload) -> None:
        super().refuse(cause)
        for link in list(self.leased):
            link.detach()

    def _drains_quickly(self) -> bool:
        now = self._ports.now()
        if self.results != self._results_seen:
            self._results_seen, self._progress_at = self.results, now
        return now - self._progress_at < STALL_SECONDS and self.microseconds_per_call < SHORT_MICROSECONDS

    def _pipelined(self) -> int:
        return sum(len(link.in_flight) - 1 for link in self.leased if link.in_flight)

    def _give_back(self, link: WorkerLink) -> None:
        link.detach()
        self._ports.post(messages.ReturnLease(link.lease))

    def _report_soon(self) -> None:
        if not self._report_due:
            self._report_due = True
            self._ports.call_later(REPORT_SECONDS, self._report_when_due)

    def _report_when_due(self) -> None:
        self._report_due, self.patience = False, 0
        self.report()

    def _has_idle_lease(self) -> bool:
        return bool(self.open_links) and not self.open_links[0].in_flight

    def _take_back_soon(self) -> None:
        if not self._take_back_due and self._has_idle_lease() and self._pipelined():
            self._take_back_due = True
            turns = {link: link.turns for link in self.leased}
            self._ports.call_later(TAKE_BACK_SECONDS, lambda: self._take_back_when_due(turns))

    def _take_back_when_due(self, turns_before: dict[WorkerLink, int]) -> None:
        self._take_back_due = False
        if any(not link.in_flight and link.turns == turns_before.get(link) for link in self.open_links):
            self._take_back()
        self._take_back_soon()

    def _take_back(self) -> None:
        idle = sum(not link.in_flight for link in self.open_links)
        loaded = sorted(self.leased, key=lambda link: -len(link.in_flight))
        for link in loaded[:idle]:
            if len(link.in_flight) > 1:
                link.detach()
                self._ports.send(messages.TakeBack(link.lease))
