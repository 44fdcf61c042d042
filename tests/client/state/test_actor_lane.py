"""An actor's lane, on the simulator's ports, in an order of events that real processes seldom give."""

from types import SimpleNamespace

from aliquot._wire import messages
from aliquot._wire.calls import CallSpec
from aliquot._wire.payloads import failure
from aliquot._wire.specs import Identity
from tests.simulation.callers import Caller
from tests.simulation.world import World

ACTOR = 7


def test_a_call_waits_for_the_next_restart_if_the_last_one_died_before_it_was_ever_connected():
    caller = Caller(World(0), SimpleNamespace(from_client=None), 1, None)
    caller.start(Identity(1, 1, 1, "", b""))
    lane = caller.client.routes.actor_lane(ACTOR, True, -1)

    for worker in (10, 11):
        caller.receive(messages.ActorAt(ACTOR, worker, "head", ""))
        caller.receive(
            messages.WorkerGone(worker, 0, 0, failure("ActorUnavailableError", ""), True, b"", False)
        )
    caller.receive(messages.Connected(10, False, ""))
    invocation, _ = caller.invoke(caller.invoker(lane, CallSpec("method"), 0))
    assert invocation.call.link is None

    caller.receive(messages.ActorAt(ACTOR, 12, "head", ""))
    assert invocation.call.link.worker == 12
