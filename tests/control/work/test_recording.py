import pytest

from aliquot._control.state import keys, metrics
from aliquot._wire import messages, queries
from tests.control.harness import DRIVER, Rig


@pytest.fixture
def rig():
    return Rig(CPU=2)


def test_a_key_is_replaced_only_if_asked_and_only_in_its_namespace(rig):
    assert rig.ask(queries.PutKey(b"runs", b"loss", b"")) is False
    assert rig.ask(queries.PutKey(b"runs", b"loss", b"1", overwrite=False)) is True
    assert rig.ask(queries.GetKey(b"runs", b"loss")) == b""
    assert rig.ask(queries.PutKey(b"runs", b"loss", b"2")) is True

    assert rig.ask(queries.GetKey(b"runs", b"loss")) == b"2"
    assert rig.ask(queries.HasKey(b"runs", b"loss"))
    assert not rig.ask(queries.HasKey(b"", b"loss"))


def test_keys_are_listed_and_deleted_by_prefix(rig):
    for key in (b"a/2", b"a/1", b"a/", b"b"):
        rig.ask(queries.PutKey(b"", key, b"x"))

    assert rig.ask(queries.DeleteKeys(b"", b"a/")) == 1
    assert rig.ask(queries.ListKeys(b"", b"a/")) == [b"a/1", b"a/2"]
    assert rig.ask(queries.DeleteKeys(b"", b"", by_prefix=True)) == 3
    assert rig.state.keys.size == 0


def test_an_ephemeral_key_ends_with_the_process_that_put_it_last(rig):
    other = rig.add_driver(DRIVER + 1)
    for key in (b"mine", b"taken over"):
        rig.ask(queries.PutKey(b"", key, b"x", ephemeral=True), other)
    rig.ask(queries.PutKey(b"", b"lasting", b"x"), other)
    rig.ask(queries.PutKey(b"", b"taken over", b"y", ephemeral=True))

    rig.report("home", messages.DriverLeft(other))

    assert rig.ask(queries.ListKeys(b"", b"")) == [b"lasting", b"taken over"]


def test_a_full_store_refuses_a_value_and_keeps_the_old_one(rig, monkeypatch):
    monkeypatch.setattr(keys, "MOST_BYTES", 1000)
    rig.ask(queries.PutKey(b"", b"k", bytes(700)))

    assert rig.ask(queries.PutKey(b"", b"k", bytes(750))) is True
    assert rig.ask(queries.PutKey(b"", b"k", bytes(900)))[0] == "ValueError"
    assert rig.ask(queries.GetKey(b"", b"k")) == bytes(750)


def record(rig, client, name, kind, *values):
    rig.ask(queries.RecordMetrics((tuple(queries.Sample(name, kind, "", (), (), values)),)), client)


def values(rig):
    return {sample.name: sample.values for _, sample in rig.ask(queries.Metrics())}


def test_counters_add_up_and_outlast_an_actor_but_its_gauges_do_not(rig):
    actor = rig.create_actor(CPU=1)
    for client in (DRIVER, actor.worker.id):
        record(rig, client, "steps", "counter", 2.0)
        record(rig, client, "depth", "gauge", 5.0)
    assert values(rig) == {"steps": (4.0,), "depth": (5.0,)}

    rig.end_actor(actor)

    assert values(rig) == {"steps": (4.0,)}


def test_a_tasks_gauge_lasts_as_long_as_its_job(rig):
    other = rig.add_driver(DRIVER + 1)
    (leased,) = rig.leases(rig.submit(client=other, CPU=1))
    record(rig, leased.worker, "depth", "gauge", 5.0)

    rig.exit(leased.worker)
    assert values(rig) == {"depth": (5.0,)}
    rig.report("home", messages.DriverLeft(other))
    assert values(rig) == {}


def test_the_series_that_was_updated_longest_ago_makes_way(rig, monkeypatch):
    monkeypatch.setattr(metrics, "MOST_SERIES", 2)
    for name in "abac":
        record(rig, DRIVER, name, "gauge", 1.0)

    assert list(values(rig)) == ["a", "c"]


def test_a_histogram_with_new_boundaries_replaces_the_old_series(rig):
    for boundary in (1.0, 2.0, 2.0):
        sample = queries.Sample("delay", "histogram", "", (), (boundary,), (1.0, 0.0, 0.5))
        rig.ask(queries.RecordMetrics((tuple(sample),)))

    ((_, kept),) = rig.ask(queries.Metrics())
    assert (kept.boundaries, kept.values) == ((2.0,), (2.0, 0.0, 1.0))
