from types import SimpleNamespace

import aliquot
from aliquot._worker import task_host
from aliquot._worker.task_host import STALL_SECONDS, TaskHost


def test_half_a_call_keeps_a_lease_only_while_more_of_it_arrives(monkeypatch):
    now, arrived = 100.0, 0
    monkeypatch.setattr(task_host, "time", SimpleNamespace(monotonic=lambda: now))
    caller = SimpleNamespace(partial_bytes=lambda: arrived)
    host = SimpleNamespace(callers=[caller], _partial_bytes=0, _progress_at=0.0)
    assert not TaskHost._is_receiving(host)
    for arrived in (10, 20, 30):  # noqa: B007
        now += 10 * STALL_SECONDS
        assert TaskHost._is_receiving(host)
    now += STALL_SECONDS / 2
    assert TaskHost._is_receiving(host)
    now += STALL_SECONDS
    assert not TaskHost._is_receiving(host)


def test_a_new_worker_already_has_the_api_loaded(start):
    start()

    def newly_imported():
        import sys

        before = set(sys.modules)
        aliquot.get(aliquot.put(aliquot.get_runtime_context().get_node_id()))
        return sorted(set(sys.modules) - before)

    assert aliquot.get(aliquot.remote(newly_imported).remote()) == []
