import os
import random
import shutil
import signal
import sqlite3
import stat
import time
from pathlib import Path

import pytest

from aliquot._control.restart.journalled import JournalledController
from aliquot._control.state.records import ActorState, GroupState
from aliquot._core import CLUSTER, WHOLE
from aliquot._node.cluster import journal as journals
from aliquot._node.cluster.journal import Journal

SAMPLES = Path(__file__).parent / "samples"


def reopened(journal):
    journal.close()
    return Journal(str(journal.folder), 45)


def test_each_head_finds_the_rows_in_the_order_of_their_making_and_raises_the_epoch(tmp_path):
    first = Journal(str(tmp_path), 60)
    first.write({("group", 9): "outer", ("group", 2): "inner", ("group", 5): "removed"})
    first.write({("group", 9): "outer, changed", ("group", 5): None})

    second = reopened(first)

    assert list(second.rows["group"].items()) == [(9, "outer, changed"), (2, "inner")]
    assert (second.epoch.cluster, second.epoch.number) == (first.epoch.cluster, 2)
    assert second.longest_lease == 60
    assert second.sync() and not first.sync()
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.glob("journal.*")} == {0o600}
    second.close()


def test_a_journal_that_is_in_use_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(journals, "_LOCK_SECONDS", 0)
    first = Journal(str(tmp_path), 45)

    with pytest.raises(ValueError, match="Another head is using"):
        Journal(str(tmp_path), 45)

    assert first.sync()
    first.close()


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [("PRAGMA user_version = 2", "it has format 2"), ("PRAGMA application_id = 7", "another program")],
)
def test_a_database_of_another_kind_is_refused_and_left_alone(tmp_path, statement, complaint):
    Journal(str(tmp_path), 45).close()
    database = sqlite3.connect(tmp_path / "journal.sqlite3")
    database.execute(statement)
    database.close()
    content = (tmp_path / "journal.sqlite3").read_bytes()

    with pytest.raises(ValueError, match=complaint):
        Journal(str(tmp_path), 45)

    assert (tmp_path / "journal.sqlite3").read_bytes() == content


def test_a_file_that_is_no_database_is_refused_with_the_fix(tmp_path):
    (tmp_path / "journal.sqlite3").write_text("notes " * 100)
    with pytest.raises(ValueError, match=r"not a database.*another --journal"):
        Journal(str(tmp_path), 45)
    with pytest.raises(ValueError, match="which is not a folder"):
        Journal(str(tmp_path / "journal.sqlite3"), 45)


@pytest.mark.parametrize("value", ["x'01'", "x'81a16101'", "'text'"])
def test_a_damaged_row_is_refused_with_the_fix(tmp_path, value):
    journal = Journal(str(tmp_path), 45)
    with journal._database as database:
        database.execute(f"UPDATE rows SET value = {value}")

    with pytest.raises(ValueError, match=r"a row is damaged.*another --journal"):
        reopened(journal)


def test_a_journal_that_cannot_be_written_is_dropped_so_that_no_head_trusts_it(tmp_path, caplog):
    journal = Journal(str(tmp_path / "journal"), 45)
    journal._database.execute("PRAGMA max_page_count = 4")

    journal.write({("key", 1): bytes(1 << 20)})

    assert "will not outlive this head" in caplog.text
    assert not os.listdir(tmp_path)
    journal.write({("key", 2): b""})
    assert journal.sync()


def test_a_head_whose_writes_fail_because_it_was_replaced_leaves_the_journal_to_its_successor(tmp_path):
    journal = Journal(str(tmp_path), 45)
    journal._database.execute("PRAGMA max_page_count = 4")
    (tmp_path / "epoch").write_text("a later head's")

    journal.write({("key", 1): bytes(1 << 20)})

    assert not journal.sync()
    assert {"epoch", "journal.sqlite3"} <= set(os.listdir(tmp_path))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kills", [5, pytest.param(300, marks=pytest.mark.slow)])
def test_a_kill_at_any_moment_leaves_every_confirmed_write_and_no_part_of_another(tmp_path, kills):
    rng = random.Random(kills)
    for _ in range(kills):
        heard, tell = os.pipe()
        if not (writer := os.fork()):
            try:
                journal = Journal(str(tmp_path), 45)
                for step in range(journal.rows["step"].get(0, (0,))[0] + 1, 1 << 30):
                    journal.write({("step", row): (step, bytes(step % 7 * 3000)) for row in range(5)})
                    os.write(tell, step.to_bytes(8, "big"))
            finally:
                os._exit(1)
        os.close(tell)
        time.sleep(rng.random() * 0.02)
        os.kill(writer, signal.SIGKILL)
        assert os.waitpid(writer, 0)[1] == signal.SIGKILL
        with open(heard, "rb") as pipe:
            confirmed = int.from_bytes(pipe.read()[-8:], "big")

        journal = Journal(str(tmp_path), 45)
        journal.close()
        steps = [step for step, _ in journal.rows["step"].values()] or [0] * 5
        assert steps == [steps[0]] * 5 and steps[0] >= confirmed


def test_a_journal_of_format_1_gives_its_cluster_back(tmp_path):
    shutil.copytree(SAMPLES / "version-1", tmp_path, dirs_exist_ok=True)
    journal = Journal(str(tmp_path), 45)
    journal.close()

    state = JournalledController(journal.epoch, journal.rows).state

    (node,), (group,) = state.awaited_nodes.values(), state.groups.values()
    placed, loose, waiting = state.actors.values()
    assert (group.state, placed.pool) == (GroupState.CREATED, group.inside)
    assert [actor.state for actor in (placed, loose)] == [ActorState.ALIVE] * 2 and waiting.queue is not None
    assert [free for _, _, free in state.ledger.devices(CLUSTER, node.number)] == [0, 0.4 * WHOLE]
    assert state.keys.get(b"", b"step") == b"7"
    assert "shared" in [record.payload for record in state.objects.values()]
