import pytest

from aliquot._client.state import deadlines
from aliquot._control.state import records
from aliquot._control.work import preemption
from tests.simulation.violations import Violation
from tests.simulation.world import World


def serve_by_age_alone(patch):
    patch.setattr(records.Queue, "turn", property(lambda queue: queue.head.age))


def preempt_nothing(patch):
    patch.setattr(preemption.Claims, "make", lambda claims, queue: None)


def charge_for_a_preemption(patch):
    patch.setattr(records.Worker, "leaves_for_free", False)


def time_a_call_out_as_it_begins(patch):
    def hasty(self, link, call):
        self._expire((link, call.id, call.lease, call.turn))

    patch.setattr(deadlines.Deadlines, "start", hasty)


def never_time_a_call_out(patch):
    patch.setattr(deadlines.Deadlines, "start", lambda self, link, call: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (serve_by_age_alone, "which has higher priority"),
        (preempt_nothing, "waits for preemptible work"),
        (charge_for_a_preemption, "charged a retry|preemption ended an actor"),
        (time_a_call_out_as_it_begins, "timed out after running for"),
        (never_time_a_call_out, "runs on past its timeout"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, complaint):
    plant(monkeypatch)

    with pytest.raises(Violation, match=complaint):
        for seed in range(1, 200, 2):
            World(seed).run()
