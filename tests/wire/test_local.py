import uuid
from contextlib import ExitStack

import pytest

from aliquot._wire import local


@pytest.fixture
def listen(monkeypatch):
    """Stands for starting an agent, in a scope of this test's own."""
    monkeypatch.setenv("ALIQUOT_SCOPE", uuid.uuid4().hex)
    with ExitStack() as listeners:

        def listen(*role):
            listener, address = local.listen(local.Role(*role) if role else None)
            listeners.enter_context(listener)
            return address

        yield listen


def test_a_bare_init_finds_a_started_node_but_no_embedded_runtime_guest_or_test_cluster(listen):
    listen()
    listen("guest", "10.0.0.1:1")
    listen("head", "127.0.0.1:2", local.TEST_OWNER)
    assert local.find_own() is None

    node = listen("node", "10.0.0.1:3")
    assert local.find_own() == local.find_one() == node


def test_a_slurm_job_takes_only_its_own_cluster_unless_it_asks_for_auto(listen, monkeypatch):
    first = listen("head", "10.0.0.1:1", "41")
    assert local.find_own() == first  # As for someone who has logged in to the job's node.
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    assert (local.find_own(), local.find_one()) == (None, first)

    second = listen("head", "10.0.0.1:2", "42")
    assert local.find_own() == local.find_one() == second


def test_two_clusters_are_named_and_neither_is_guessed(listen):
    listen("head", "10.0.0.1:1")
    listen("head", "10.0.0.1:2")
    with pytest.raises(ConnectionError, match=r"10\.0\.0\.1:1, 10\.0\.0\.1:2"):
        local.find_own()


def test_another_scope_reaches_a_cluster_only_by_its_address(listen, monkeypatch):
    head = listen("head", "10.9.8.7:6")
    monkeypatch.setenv("ALIQUOT_SCOPE", uuid.uuid4().hex)
    assert (local.find_started(), local.find_started("10.9.8.7:6")) == ([], [head])


def test_the_longest_address_fits_a_sockets_name(listen):
    role = local.Role("guest", "[2001:1db8:1111:2222:3333:4444:5555:6666]:65535", "67043328")
    assert local.role_of(listen(*role)) == role
