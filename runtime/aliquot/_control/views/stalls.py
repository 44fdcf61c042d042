"""Warns, once, about work that will not start unless the program or the cluster changes."""

from aliquot._control.state.records import Queue
from aliquot._control.state.state import State
from aliquot._control.views.reasons import Reasons, kind_of

PATIENCE_SECONDS = 2.0


def review(state: State) -> None:
    reasons = Reasons(state)
    for pool in state.pools():
        if pool.number is None:
            continue  # Its group speaks for the work inside.
        for queue in pool.queues.values():
            _review_queue(state, queue, reasons)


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
            text = f"The {kind_of(request)} {request.name} cannot start: it {reason.cause}. {reason.fix}"
            if (request.job, text) not in said:
                said.add((request.job, text))
                state.warn(request.job, text)
