from aliquot._wire import messages
from aliquot._wire.payloads import failure
from tests.control.harness import Rig

MEMORY_SHORT = messages.MemoryShort(99 << 30, 100 << 30)


def test_an_error_that_speaks_of_memory_is_not_taken_for_a_kill():
    rig = Rig(CPU=2)
    worker = rig.create_actor(CPU=1).worker
    (leased,) = rig.leases(rig.submit(CPU=1))
    rig.tell(messages.Ending(failure("ActorDiedError", "The parser ran out of memory: 16 slots.")), worker.id)

    rig.report("home", MEMORY_SHORT)
    rig.exit(worker.id)

    assert rig.state.workers[leased.worker].ending
    assert not rig.warnings()


def test_a_shortage_of_memory_ends_one_worker_at_a_time_and_says_so():
    rig = Rig(CPU=2)
    older, newer = rig.leases(rig.submit(2, CPU=1))

    rig.report("home", MEMORY_SHORT)
    rig.report("home", MEMORY_SHORT)
    rig.exit(newer.worker)

    assert not rig.state.workers[older.worker].ending
    assert [gone.failure[1][0] for gone in rig.all(messages.WorkerGone)] == ["OutOfMemoryError"]
    assert ["Out of memory" in line for line in rig.warnings()] == [True]
