"""Warns, once, about work that will not start unless the program or the cluster changes."""

from aliquot._control.state.records import Group, Pool, Queue
from aliquot._control.state.state import State
from aliquot._control.views import parents
from aliquot._control.views.reasons import Reasons, kind_of

PATIENCE_SECONDS = 2.0


def review(state: State) -> None:
    reasons = Reasons(state)
    for pool in state.pools():
        if pool.number is None:
            continue  # Its group speaks for the work inside.
        for queue in pool.queues.values():
            _review_queue(state, queue, reasons)
        _review_children(state, pool, reasons)


def _review_queue(state: State, queue: Queue, reasons: Reasons) -> None:
    if reasons.awaited_node(queue):
        state.review_soon()  # The node may never come.
        return
    said = set()
    for request in queue.requests:
        if request.warned:
            continue
        if state.now - request.since < PATIENCE_SECONDS:
            state.review_soon()
        elif reason := reasons.lasting(request):
            request.warned = True
            verb = "grow" if isinstance(request, Group) and request.first_new else "start"
            text = f"The {kind_of(request)} {request.name} cannot {verb}: it {reason.cause}. {reason.fix}"
            if (request.job, text) not in said:
                said.add((request.job, text))
                state.warn(request.job, text)


def _review_children(state: State, pool: Pool, reasons: Reasons) -> None:
    running, told = parents.running_parents(state, pool), set()
    for request in (request for queue in pool.queues.values() for request in queue.requests if running):
        if request.warned or (parent := parents.running_parent(state, request)) is None:
            continue
        if state.now - request.since < parents.PATIENCE_SECONDS:
            state.review_soon()
        elif parents.lacks_their_cpus(state, request, running):
            request.warned = True
            if parent.job not in told:
                told.add(parent.job)
                holder = reasons.describe(parent)
                text = f"The task {request.name} waits for CPUs that its caller, {holder}, holds."
                state.warn(parent.job, f"{text} {parents.FIX}")
