"""What must hold for any bytes that a client sends. Both atheris and the default suite call `check`."""

import struct

from aliquot._control.controller import Controller
from aliquot._core import WHOLE, FrameDecoder, FrameError, encode_message
from aliquot._wire import messages, queries
from aliquot._wire.forms import check_form
from aliquot._wire.specs import ActorSpec, GroupSpec, JobSpec, Needs, NodeSpec, TaskSpec

DEVICES = (("0", None, None), ("1", None, None))
NODE = NodeSpec("n", "host", "", "host", {"CPU": 2 * WHOLE, "GPU": 2 * WHOLE}, {"zone": "a"}, DEVICES, True)
JOIN = messages.Join(JobSpec("", "", {}, (), "", (), b"", True, ""), "")
SENDER, BYSTANDER = 1 << 56, 2 << 56
ENVELOPE = (0, b"", (3,))
HALF_GPU = (("CPU", WHOLE), ("GPU", WHOLE // 2))


def framed(*sequence):
    bodies = (encode_message(messages.to_frame(message)) for message in sequence)
    return b"".join(struct.pack("<I", len(body)) + body for body in bodies)


def actor(needs):
    spec = ActorSpec(
        4, "A", needs, b"", None, ENVELOPE, ((0, 3),), "a", "", False, 1, False, 1, {}, False, ()
    )
    return messages.CreateActor(9, spec)


GROUP = messages.CreateGroup(8, GroupSpec(2, (HALF_GPU, HALF_GPU), "PACK", (), "g", False))
SHARE = messages.Share(3, True, (0, b"", ()))
STORIES = [
    (messages.OpenLane(1, TaskSpec(Needs(HALF_GPU, selector=(("zone", "a"),)), b"", 1, True)),
     messages.Want(1, 5, 0, "f"), messages.TakeBack(7), messages.KillLease(7), messages.ReturnLease(7)),
    (GROUP, messages.OpenLane(1, TaskSpec(Needs(HALF_GPU, True, 2, (1,)), b"", 0, True)),
     messages.Want(1, 3, 0, "f"), messages.Ask(5, queries.GroupTable(2)), messages.RemoveGroup(2)),
    (GROUP, SHARE, actor(Needs(HALF_GPU, False, 2, (0, 1))), messages.WatchActor(4),
     messages.KillActor(4, False)),
    (messages.Share(3, False, None), actor(Needs((), node="n", soft=True)), messages.Fetch((3,)),
     messages.Cancel(3, False, True), messages.Promise((3,)), messages.Resolve(3, 1.5),
     messages.Drop(((4, 1),))),
    (SHARE, messages.Share(6, True, ENVELOPE), messages.Hold((3, 6), SENDER), messages.Seal(5, 7, 100),
     messages.Ask(5, queries.Status({})), messages.Drop(((3, 1), (6, 2)))),
]  # fmt: skip
CORPUS = [framed(*story) for story in STORIES]


def check(data):
    frames = decode(data, len(data) or 1)
    assert repr(frames) == repr(decode(data, 1 + len(data) % 7)), "where a stream is cut changes its meaning"
    if frames is not None:
        serve(frames)


def decode(data, step):
    """The frames, or None if the stream is refused. FrameError is the only refusal."""
    decoder = FrameDecoder()
    try:
        return [frame for at in range(0, len(data), step) for frame in decoder.feed(data[at : at + step])]
    except FrameError:
        return None


def serve(frames):
    """A bad message may end its sender's connection. It must not disturb a pass, or outlast the sender."""
    controller = Controller()
    controller.handle(0, "n", 0, messages.NodeJoined(NODE))
    for client in (SENDER, BYSTANDER):
        controller.handle(0, "n", client, JOIN)
    for frame in frames:
        try:
            message = messages.from_frame(frame)
            check_form(message)
        except FrameError:
            break
        try:
            controller.handle(0, "n", SENDER, message)
        except FrameError:  # The agent closes the connection.
            break
        settle(controller, 0)
    settle(controller, 10)
    controller.handle(10, "n", 0, messages.DriverLeft(SENDER))
    end_what_was_detached(controller)
    controller.handle(10, "n", BYSTANDER, messages.OpenLane(1, TaskSpec(WHOLE_NODE, b"", 0, True)))
    controller.handle(10, "n", BYSTANDER, messages.Want(1, 1, 0, "f"))
    assert messages.Leased in settle(controller, 10), "the sender left something held"


WHOLE_NODE = Needs(tuple(NODE.amounts.items()))


def settle(controller, now):
    sent = [action.message for action in controller.settle(now)]
    framed(*sent)
    return set(map(type, sent))


def end_what_was_detached(controller):
    state = controller.state
    for id in list(state.actors):
        controller.handle(10, "n", BYSTANDER, messages.KillActor(id, True))
    for id in list(state.groups):
        controller.handle(10, "n", BYSTANDER, messages.RemoveGroup(id))
    settle(controller, 10)
    for id in list(state.workers):
        controller.handle(10, "n", 0, messages.WorkerExited(id, 1, 0, None, "", None, 0, b"", ()))
