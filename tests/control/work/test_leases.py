from aliquot._wire import messages, queries
from tests.control.harness import DRIVER, Rig


def test_a_caller_that_leaves_a_lease_unused_gets_no_more_until_it_asks_again():
    rig = Rig(CPU=1)
    suspended = rig.add_driver(DRIVER + 1)
    lanes = [rig.submit(1000, suspended, CPU=1), rig.submit(1000, suspended, CPU=0.5)]

    rig.finish(*rig.leases(lanes[0]), started=0)

    assert not rig.state.leases
    assert (suspended, messages.Recount()) == rig.sent[-1] and rig.all(messages.Recount)
    assert rig.ask(queries.Demand())["waiting"] == []
    rig.want(lanes[0], 1000)
    assert len(rig.leases(lanes[0])) == 1


def test_a_lease_that_was_taken_back_before_its_first_task_is_not_held_against_the_caller():
    rig = Rig(CPU=1)
    lane = rig.submit(5, CPU=1)
    (leased,) = rig.leases(lane)

    rig.report("home", messages.LeaseClosed(leased.worker, leased.lease, 0))
    rig.finish(leased, started=0)

    assert len(rig.leases(lane)) == 1
