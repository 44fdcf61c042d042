"""The state machine's edge: events go in, actions come out. Time arrives with the events."""

import logging
from collections.abc import Callable
from typing import Any

from aliquot._control.state.records import Asker, Client, Node, Send, Worker
from aliquot._control.state.state import LATER, State
from aliquot._control.views import inspection, lookups, searches, stalls, watching
from aliquot._control.work import (
    actors,
    devices,
    draining,
    endings,
    groups,
    inquiries,
    jobs,
    leases,
    losses,
    membership,
    nesting,
    objects,
    overruns,
    recording,
    resizing,
    scheduler,
    workers,
)
from aliquot._core import FrameError
from aliquot._wire import messages, queries
from aliquot._wire.payloads import failure

log = logging.getLogger("aliquot")


def _on_ask(state: State, client: Client, message: messages.Ask) -> None:
    asker, query = Asker(client, message.reply), message.query
    if command := COMMANDS.get(type(query)):
        if (value := command(state, asker, query)) is not LATER:
            state.answer(asker, value)
        return
    if type(query) is queries.GroupTable:
        groups.fix_indices(state, query.group)
    try:
        state.answer(asker, VIEWS[type(query)](state, asker, query))
    except Exception as error:  # A view changes nothing, so nobody else need suffer.
        log.exception("aliquot: the controller could not answer a %s", type(query).__name__)
        text = f"The controller could not answer a {type(query).__name__}: {error!r}. Please report this."
        state.reply(asker, failure("RaySystemError", text))


# The queries that change the state, and those that only read it.
COMMANDS: dict[type, Callable[[State, Asker, Any], object]] = {
    queries.IdBlock: jobs.id_block,
    queries.Leave: jobs.leave,
    queries.Enter: jobs.enter,
    queries.RequestResources: jobs.request_resources,
    queries.ReportPlan: jobs.report_plan,
    queries.Drain: draining.drain,
    queries.ObjectFreed: objects.await_freed,
    queries.Recover: losses.recover,
    queries.ActorDeath: actors.await_death,
    queries.NamedActor: actors.hold_by_name,
    queries.GroupReady: groups.await_ready,
    queries.AddBundles: resizing.add_bundles,
    queries.RemoveBundles: resizing.remove_bundles,
    queries.PutKey: recording.put_key,
    queries.DeleteKeys: recording.delete_keys,
    queries.RecordMetrics: recording.record_metrics,
    queries.RecordSpans: recording.record_spans,
    queries.Inquire: inquiries.inquire,
}
VIEWS: dict[type, Callable[[State, Asker, Any], object]] = {
    queries.Barrier: lookups.barrier,
    queries.Nodes: lookups.nodes,
    queries.Demand: lookups.demand,
    queries.DescribeActor: lookups.one_actor,
    queries.ActorNames: lookups.actor_names,
    queries.GroupBundles: lookups.group_bundles,
    queries.NamedGroup: lookups.named_group,
    queries.GroupTable: lookups.group_table,
    queries.BlobLocations: lookups.blob_locations,
    queries.GetKey: lookups.get_key,
    queries.HasKey: lookups.has_key,
    queries.ListKeys: lookups.list_keys,
    queries.NodesAndCallers: inspection.nodes_and_callers,
    queries.Status: inspection.status,
    queries.WhyQueued: inspection.why_queued,
    queries.Identify: inspection.identify,
    queries.DescribeWorker: inspection.one_worker,
    queries.CallHistory: inspection.call_history,
    queries.OutputSince: inspection.output,
    queries.ActorRows: inspection.actor_rows,
    queries.GroupRows: inspection.group_rows,
    queries.NodeRows: inspection.node_rows,
    queries.JobRows: inspection.job_rows,
    queries.WorkerRows: inspection.worker_rows,
    queries.ObjectRows: inspection.object_rows,
    queries.Metrics: inspection.metrics,
    queries.Search: searches.search,
    queries.FindOutput: searches.find_output,
    queries.Vitals: watching.vitals,
    queries.Suspects: watching.suspects,
    queries.GpuHistory: watching.gpu_history,
}
FROM_CLIENTS: dict[type, Callable[[State, Client, Any], None]] = {
    messages.Ask: _on_ask,
    messages.OpenLane: leases.on_open_lane,
    messages.Want: leases.on_want,
    messages.TakeBack: leases.on_take_back,
    messages.ReturnLease: leases.on_return_lease,
    messages.KillLease: leases.on_kill_lease,
    messages.CreateActor: actors.on_create_actor,
    messages.WatchActor: actors.on_watch_actor,
    messages.KillActor: actors.on_kill_actor,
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
    messages.Made: losses.on_made,
    messages.Remade: losses.on_remade,
    messages.Finding: inquiries.on_finding,
}
FROM_WORKERS: dict[type, Callable[[State, Worker, Any], None]] = {
    messages.LeaseDone: leases.on_lease_done,
    messages.Blocked: leases.on_blocked,
    messages.Started: leases.on_started,
    messages.HungUp: workers.on_hung_up,
    messages.Constructed: actors.on_constructed,
    messages.Ending: endings.on_ending,
}
FROM_AGENTS: dict[type, Callable[[State, Node, Any], None]] = {
    messages.NodeLost: membership.on_node_lost,
    messages.Printed: membership.on_printed,
    messages.DriverLeft: endings.on_driver_left,
    messages.WorkerExited: endings.on_worker_exited,
    messages.DeviceFailed: devices.on_device_failed,
    messages.MemoryShort: endings.on_memory_short,
    messages.GpuOverrun: overruns.on_gpu_overrun,
    messages.GpuLoad: recording.on_gpu_load,
    messages.LeaseClosed: leases.on_lease_closed,
    messages.BlobCopied: objects.on_blob_copied,
    messages.BlobNotCopied: draining.on_blob_not_copied,
    messages.Stopping: draining.on_stopping,
    messages.Finding: inquiries.on_finding,
    messages.Locate: objects.on_locate,
}


class Controller:
    """Call `handle` for each event that has arrived, then `settle`; and `settle` again at `wake_at`.

    A FrameError from `handle` refuses that message, and comes before any change. After any other exception
    the state may be half changed, and the controller must not be used again.
    """

    def __init__(self, first_block: int = 1, clock_zero: float = 0.0) -> None:
        """`clock_zero` is the time of day at which the events' clock read 0."""
        self.state = State(first_block, clock_zero)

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
        elif not client_id and kind in FROM_AGENTS:
            FROM_AGENTS[kind](state, node, message)
        elif client_id and client_id not in state.clients:
            pass  # So did its end.
        elif client_id and kind in FROM_CLIENTS:
            FROM_CLIENTS[kind](state, state.clients[client_id], message)
        elif client_id in state.workers and kind in FROM_WORKERS:
            FROM_WORKERS[kind](state, state.workers[client_id], message)
        else:
            raise FrameError(f"The controller takes no {kind.__name__} from this sender.")
        while state.unreferenced_actors:  # Now, since the next message may ask for its name.
            actors.forget_unreferenced(state, state.unreferenced_actors.pop())

    def settle(self, now: float) -> list[Send]:
        """Draw every consequence of the events so far, and return what is to be sent."""
        state = self.state
        state.now = now
        if is_review := state.review_at is not None and now >= state.review_at:
            state.review_at = None
        if state.draining:
            draining.advance(state, is_review)
        self._draw_consequences()
        if is_review:
            leases.admit(state, nesting.review(state))
            self._draw_consequences()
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
