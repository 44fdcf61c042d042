import pytest

from aliquot._control.work import devices, groups, resizing
from tests.simulation.violations import Violation
from tests.simulation.world import World


def leave_work_on_a_failed_device(patch):
    patch.setattr(resizing, "end_work", lambda state, worker, why: None)


def take_every_card_for_a_large_one(patch):
    cards_of = devices.cards_of
    patch.setattr(devices, "cards_of", lambda spec: [(80 << 30, *card[1:]) for card in cards_of(spec)])


def never_give_a_removed_bundle_back(patch):
    patch.setattr(groups, "return_retired", lambda state: None)


def call_a_group_ready_before_its_new_bundles(patch):
    patch.setattr(groups, "missing_bundles", lambda state, group: [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (leave_work_on_a_failed_device, "runs on with a device that has failed|runs on in a bundle"),
        (take_every_card_for_a_large_one, "is not its bytes"),
        (never_give_a_removed_bundle_back, "should have .* free"),
        (call_a_group_ready_before_its_new_bundles, "is in the wrong state"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, complaint):
    plant(monkeypatch)

    with pytest.raises(Violation, match=complaint):
        for seed in range(3, 1000, 5):
            World(seed, outages=False).run()


@pytest.mark.slow
def test_every_promise_holds_on_a_thousand_nodes():
    assert len(World(3, more_nodes=1_020).run().agents) >= 1_000
