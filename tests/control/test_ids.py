import pytest

from aliquot._control.controller import Controller
from aliquot._control.state.state import FIRST_ID_BLOCKS, ID_BLOCKS
from aliquot._core import ID_BLOCK_BITS
from aliquot._wire import messages, queries
from tests.control.harness import DRIVER, Rig

YEAR = 366 * 24 * 3600


def test_blocks_last_a_year_at_8000_a_second_from_the_latest_start():
    assert FIRST_ID_BLOCKS + 8000 * YEAR < ID_BLOCKS


def test_only_new_processes_and_requests_for_ids_spend_blocks():
    rig = Rig(CPU=1)
    before, lane = rig.ask(queries.IdBlock()), rig.submit(50, CPU=1)

    for _ in range(50):
        rig.finish(*rig.leases(lane))

    assert rig.ask(queries.IdBlock()) == before + 1 + len(rig.all(messages.StartWorker)) == before + 2


def test_the_last_block_is_sound_and_none_follows_it():
    rig = Rig(Controller(ID_BLOCKS - 2), CPU=1)

    last = rig.create_actor(CPU=1).worker.id

    assert (last + 1 << ID_BLOCK_BITS) - 1 == 2**62 - 1
    assert last < DRIVER
    assert len(rig.ask(queries.JobRows())[0]["job_id"]) == 8
    with pytest.raises(OverflowError, match="every id"):
        rig.ask(queries.IdBlock())
