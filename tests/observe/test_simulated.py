"""The controller's views, taken after every step of the simulator's seeded histories."""

from collections import Counter

import pytest

from aliquot._control.controller import Controller
from aliquot._control.views import inspection, searches, watching
from aliquot._core import CLUSTER, WHOLE, encode_message
from aliquot._wire import queries
from tests.simulation.world import World

KINDS = ("actors", "groups", "failures")


def look(state, causes):
    status = inspection.status(state, None, queries.Status({}))
    rows = [
        inspection.actor_rows(state, None, queries.ActorRows(True)),
        inspection.group_rows(state, None, queries.GroupRows(True)),
    ]
    rows += [
        inspection.identify(state, None, queries.Identify(id, {})) for id in (*state.actors, *state.groups)
    ]
    if state.history.deaths.rows and len(state.workers) % 8 == 0:  # Now and then, as searching takes time.
        rows += [searches.search(state, None, queries.Search(kind, "a", most=3)) for kind in KINDS]
        rows.append(watching.suspects(state, None, None))
    encode_message(
        [
            status,
            rows,
            inspection.object_rows(state, None, queries.ObjectRows(100)),
            inspection.call_history(state, None, queries.CallHistory()),
        ]
    )
    for node in status["nodes"]:
        devices = state.ledger.devices(CLUSTER, state.nodes[node["node_id"]].number)
        assert [gpu["free"] for gpu in node["gpus"]] == [free / WHOLE for _, _, free in devices]
    causes.update(row["cause"] for row in status["waiting"])


@pytest.fixture
def causes(monkeypatch):
    causes, settle = Counter(), Controller.settle

    def settle_and_look(controller, now):
        actions = settle(controller, now)
        look(controller.state, causes)
        return actions

    monkeypatch.setattr(Controller, "settle", settle_and_look)
    return causes


def test_the_map_adds_up_to_the_ledger_and_every_wait_has_a_reason(causes):
    for seed in range(4):
        World(seed).run()

    assert len(causes) > 20
    beginnings = ("needs ", "waits for ", "has room", "was preempted", "is being preempted")
    assert [cause for cause in causes if not cause.startswith(beginnings)] == []


def test_looking_changes_nothing(request):
    unwatched, watched = [], []
    World(3, unwatched.append).run()

    request.getfixturevalue("causes")
    World(3, watched.append).run()

    assert watched == unwatched
