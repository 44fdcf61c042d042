"""The state machine's edge: events go in, actions come out. Time arrives with the events."""

from collections.abc import Callable
from typing import Any

from aliquot._control.state.records import Client, Node, Send
from aliquot._control.state.state import State
from aliquot._control.views import inspection, queries, stalls
from aliquot._control.work import actors, endings, groups, leases, membership, objects, scheduler, workers
from aliquot._core import FrameError
from aliquot._wire import messages

FROM_CLIENTS: dict[type, Callable[[State, Client, Any], None]] = {
    messages.Ask: queries.on_ask,
    messages.OpenLane: leases.on_open_lane,
    messages.Want: leases.on_want,
    messages.TakeBack: leases.on_take_back,
    messages.ReturnLease: leases.on_return_lease,
    messages.KillLease: leases.on_kill_lease,
    messages.LeaseDone: leases.on_lease_done,
    messages.Blocked: leases.on_blocked,
    messages.Started: leases.on_started,
    messages.HungUp: workers.on_hung_up,
    messages.CreateActor: actors.on_create_actor,
    messages.WatchActor: actors.on_watch_actor,
    messages.KillActor: actors.on_kill_actor,
    messages.Constructed: actors.on_constructed,
    messages.Ending: endings.on_ending,
    messages.CreateGroup: groups.on_create_group,
    messages.RemoveGroup: groups.on_remove_group,
    messages.Share: objects.on_share,
    messages.Promise: objects.on_promise,
    messages.Resolve: objects.on_resolve,
    messages.Hold: objects.on_hold,
    messages.Drop: objects.on_drop,
    messages.Fetch: objects.on_fetch,
    messages.Cancel: objects.on_cancel,
    messages.Seal: objects.on_seal,
    messages.Finding: inspection.on_finding,
}
FROM_AGENTS: dict[type, Callable[[State, Node, Any], None]] = {
    messages.NodeLost: membership.on_node_lost,
    messages.Printed: membership.on_printed,
    messages.DriverLeft: endings.on_driver_left,
    messages.WorkerExited: endings.on_worker_exited,
    messages.MemoryShort: endings.on_memory_short,
    messages.LeaseClosed: leases.on_lease_closed,
    messages.BlobCopied: objects.on_blob_copied,
    messages.Finding: inspection.on_finding,
    messages.Locate: objects.on_locate,
}


class Controller:
    """Call `handle` for each event that has arrived, then `settle`; and `settle` again at `wake_at`."""

    def __init__(self, first_number: int = 1) -> None:
        self.state = State(first_number)

    @property
    def wake_at(self) -> float | None:
        return self.state.review_at

    def handle(self, now: float, node_id: str, client_id: int, message: Any) -> None:
        """Take a message from a node's client, or from its agent if `client_id` is 0."""
        state, kind = self.state, type(message)
        state.now = now
        if kind is messages.NodeJoined and not client_id:
            membership.add_node(state, message)
        elif (node := state.nodes.get(node_id)) is None:
            pass  # Its loss got here first.
        elif kind is messages.Join:
            membership.add_driver(state, node, client_id, message)
        elif kind not in (FROM_CLIENTS if client_id else FROM_AGENTS):
            raise FrameError(f"The controller takes no {kind.__name__} from this sender.")
        elif not client_id:
            FROM_AGENTS[kind](state, node, message)
        elif client := state.clients.get(client_id):
            FROM_CLIENTS[kind](state, client, message)
        while state.unreferenced_actors:  # Now, since the next message may ask for its name.
            actors.forget_unreferenced(state, state.unreferenced_actors.pop())

    def settle(self, now: float) -> list[Send]:
        """Draw every consequence of the events so far, and return what is to be sent."""
        state = self.state
        state.now = now
        self._draw_consequences()
        if state.review_at is not None and now >= state.review_at:
            state.review_at = None
            stalls.review(state)
            for node in state.nodes.values():
                workers.retire_surplus(state, node)
        actions, state.actions = state.actions, []
        return actions

    def _draw_consequences(self) -> None:
        state = self.state
        while True:
            if state.unreferenced_actors:
                actors.forget_unreferenced(state, state.unreferenced_actors.pop())
            elif state.orphaned_jobs:
                endings.end_job(state, state.orphaned_jobs.pop())
            elif state.actors_with_new_inputs:
                actors.await_inputs(state, state.actors_with_new_inputs.pop(0))
            elif state.unsettled:
                scheduler.settle_pool(state, next(iter(state.unsettled)))
            else:
                return
