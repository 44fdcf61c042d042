from aliquot._control.work import objects
from aliquot._wire import messages, queries
from tests.control.harness import Rig


def test_agents_keep_small_values_from_when_the_head_is_full_until_it_is_half_empty(monkeypatch):
    monkeypatch.setattr(objects, "MOST_INLINE_BYTES", 1000)
    rig = Rig(CPU=1)

    def orders():
        return [message.keep for message in rig.all(messages.KeepSmallValues)]

    for id in (1, 2, 3):
        assert not orders()
        rig.tell(messages.Share(id, True, bytes(400)))
    rig.add_node("newcomer", CPU=1)
    rig.tell(messages.Drop(((1, 1),)))
    assert orders() == [True, True]

    rig.tell(messages.Drop(((2, 1),)))
    assert orders() == [True, True, False, False]


def test_a_blobs_locations_follow_its_copies_and_the_loss_of_nodes():
    rig = Rig(CPU=1)
    rig.add_node("far", CPU=1)
    rig.tell(messages.Seal(0, 7, 1000))
    rig.report("far", messages.BlobCopied(7))
    assert rig.ask(queries.BlobLocations((7, 8))) == [["home", "far"], []]

    rig.report("far", messages.NodeLost("it was unplugged"))

    assert rig.ask(queries.BlobLocations((7,))) == [["home"]]
