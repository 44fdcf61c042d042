"""What follows an exception in the controller."""

import asyncio
from typing import get_args

import pytest

from aliquot._control import controller
from aliquot._control.work import scheduler
from aliquot._core import FrameError
from aliquot._node.cluster.head import Head
from aliquot._wire import messages, queries
from aliquot._wire.specs import Needs, TaskSpec
from tests.control.harness import DRIVER, Rig, amounts, job_spec, node_spec

LANE = messages.OpenLane(1, TaskSpec(Needs(amounts(CPU=1)), b"", 0, True))


def broken(*_):
    raise KeyError("planted")


def test_every_query_has_one_handler():
    assert sorted([*controller.COMMANDS, *controller.VIEWS], key=str) == sorted(
        get_args(queries.Query), key=str
    )


@pytest.mark.parametrize(
    "message",
    [
        messages.Started(1),
        messages.WorkerExited(1, 1, 0, None, "", None, 0, b"", ()),
        messages.OpenLane(1, TaskSpec(Needs(amounts(GPU=1.5)), b"", 0, True)),
        messages.Ask(1, queries.ReportPlan({"starting": [{}]})),
    ],
)
def test_a_message_that_is_refused_changes_nothing(message):
    rig = Rig(CPU=1)

    with pytest.raises(FrameError):
        rig.tell(message)

    assert not (rig.state.cluster.users or rig.state.plan or rig.controller.settle(0))
    assert rig.leases(rig.submit(CPU=1))


def test_a_view_that_raises_fails_its_query_alone(monkeypatch):
    monkeypatch.setitem(controller.VIEWS, queries.Demand, broken)
    rig = Rig(CPU=1)

    error, text, _ = rig.ask(queries.Demand())

    assert error == "RaySystemError" and "planted" in text
    assert rig.leases(rig.submit(CPU=1))


@pytest.mark.parametrize("where", ["in a handler", "in a pass"])
async def test_any_other_exception_ends_the_runtime_and_every_caller_is_told(monkeypatch, where):
    head, heard = Head(), []
    for number, name in enumerate(("first", "second")):
        head.add_node(node_spec(name, CPU=1), lambda *delivery, name=name: heard.append((name, *delivery)))
        head.submit(name, DRIVER + number, messages.Join(job_spec(), ""))
    await asyncio.sleep(0)
    heard.clear()
    if where == "in a handler":
        monkeypatch.setitem(controller.FROM_CLIENTS, messages.Want, broken)
    else:
        monkeypatch.setattr(scheduler, "settle_pool", broken)

    head.submit("first", DRIVER, LANE)
    head.submit("first", DRIVER, messages.Want(1, 1, 0, "task"))
    await asyncio.sleep(0)
    monkeypatch.undo()
    head.submit("first", DRIVER, messages.Want(1, 1, 0, "task"))
    await asyncio.sleep(0)

    assert [(node, client, type(message)) for node, client, message in heard] == [
        ("first", DRIVER, messages.HeadFailed),
        ("second", DRIVER + 1, messages.HeadFailed),
        ("first", 0, messages.Dismiss),
        ("second", 0, messages.Dismiss),
    ]
    assert "planted" in heard[0][2].reason and "planted" in head.failure
