"""An agent runs for months, and its full garbage collections come seldom. Its records must not need one."""

import gc
import weakref

import pytest

from aliquot._control.controller import Controller
from aliquot._control.views import holdings
from aliquot._control.work import groups
from aliquot._wire import messages
from aliquot._wire.specs import Needs
from tests.fuzz.targets import GROUP, HALF_GPU, JOIN, NODE, SENDER, SHARE, actor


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


def test_a_removed_group_is_remembered_while_a_process_still_holds_its_devices(controller, monkeypatch):
    monkeypatch.setattr(groups, "HISTORY", 0)
    for message in (GROUP, SHARE, actor(Needs(HALF_GPU, group=2)), messages.RemoveGroup(2)):
        controller.handle(0, NODE.id, SENDER, message)
        controller.settle(0)

    assert [group.spec.id for group in holdings.reserved_groups(controller.state)] == [2]


def test_a_job_is_freed_as_its_driver_leaves(controller):
    job = weakref.ref(controller.state.clients[SENDER].job)

    controller.handle(0, NODE.id, 0, messages.DriverLeft(SENDER))
    controller.settle(0)

    assert job() is None
