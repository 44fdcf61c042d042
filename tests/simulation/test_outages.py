import pytest

from aliquot._control.restart import journalled, processes, recovery
from aliquot._node.cluster.reporter import Reporter
from aliquot._wire import messages
from tests.simulation.outages import GrantedTwice
from tests.simulation.violations import Violation
from tests.simulation.world import World

MANY = pytest.param(range(100, 220), marks=pytest.mark.slow)


@pytest.mark.parametrize("seeds", [range(3), MANY])
def test_every_promise_holds_across_restarts_and_partitions(seeds):
    assert sum(World(seed, outages=True).run().outages.restarts for seed in seeds)


@pytest.mark.parametrize("seeds", [range(4), MANY])
def test_no_gpu_is_granted_twice_when_two_heads_both_lead(seeds):
    for seed in seeds:
        assert World(seed, outages=True).run_with_two_heads().outages.rival


def test_trusting_the_journal_over_a_nodes_report_is_caught(monkeypatch):
    monkeypatch.setattr(processes.Processes, "resume", lambda *_: None)

    with pytest.raises(GrantedTwice):
        for seed in range(100):
            World(seed, outages=True).run_with_two_heads()


def leave_callers_to_guess_what_became_of_their_leases(patch):
    patch.setattr(recovery.Recovery, "_answer_claims", lambda self: None)


def carry_out_repeated_messages_again(patch):
    patch.setattr(journalled.JournalledController, "_write_receipt", lambda *_: None)


def keep_holds_in_anothers_name_from_its_agent(patch):
    from_head = Reporter.from_head
    patch.setattr(
        Reporter,
        "from_head",
        lambda self, id, message: type(message) is messages.HeldFor or from_head(self, id, message),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "plant",
    [
        leave_callers_to_guess_what_became_of_their_leases,
        carry_out_repeated_messages_again,
        keep_holds_in_anothers_name_from_its_agent,
    ],
)
def test_a_planted_fault_in_recovery_is_caught(monkeypatch, plant):
    plant(monkeypatch)

    with pytest.raises(Violation):
        for seed in range(300):
            World(seed, outages=True).run()
