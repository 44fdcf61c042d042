"""An agent runs for months, and its full garbage collections come seldom. Its records must not need one."""

import gc
import weakref

import pytest

from aliquot._control import groups
from aliquot._control.controller import Controller
from aliquot._wire import messages
from tests.fuzz.targets import GROUP, JOIN, NODE, SENDER


@pytest.fixture
def controller():
    controller = Controller()
    controller.handle(0, NODE.id, 0, messages.NodeJoined(NODE))
    controller.handle(0, NODE.id, SENDER, JOIN)
    gc.disable()
    yield controller
    gc.enable()


def test_a_removed_group_is_freed_as_it_leaves_the_history(controller, monkeypatch):
    monkeypatch.setattr(groups, "HISTORY", 1)
    records = []
    for id in (2, 3):
        controller.handle(0, NODE.id, SENDER, GROUP._replace(spec=GROUP.spec._replace(id=id)))
        controller.settle(0)
        records.append(weakref.ref(controller.state.groups[id]))
        controller.handle(0, NODE.id, SENDER, messages.RemoveGroup(id))
        controller.settle(0)

    assert [record() is None for record in records] == [True, False]


def test_a_job_is_freed_as_its_driver_leaves(controller):
    job = weakref.ref(controller.state.clients[SENDER].job)

    controller.handle(0, NODE.id, 0, messages.DriverLeft(SENDER))
    controller.settle(0)

    assert job() is None
