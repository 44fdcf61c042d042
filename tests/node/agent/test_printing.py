import socket

from aliquot._node.agent import printing
from aliquot._node.agent.peer import Peer
from aliquot._wire.messages import Output, OutputBacklog
from tests.node.harness import eventually

FLOOD = Output("noisy", 1, ("x" * 1_000_000,))


async def test_a_driver_that_does_not_read_holds_only_its_own_job_until_it_has_caught_up(monkeypatch):
    monkeypatch.setattr(printing, "MOST_UNSENT", 1000)
    held = {}
    prints = printing.Printing(held.__setitem__)
    ours, drivers = socket.socketpair()
    drivers.setblocking(False)
    peer = Peer(ours.detach(), print, lambda: None)
    prints.add_driver(1, 70, peer)
    prints.add_driver(2, 80, None)

    prints.send(1, FLOOD)
    prints.on_backlog(1, OutputBacklog(True))
    assert held == {70: True}

    def has_read_all():
        peer.flush()
        drivers.recv(1 << 20)
        return not peer.unsent

    await eventually(has_read_all)
    assert held == {70: True}  # Its stdout is still behind.
    prints.on_backlog(1, OutputBacklog(False))
    assert held == {70: False}

    prints.on_backlog(2, OutputBacklog(True))
    prints.forget(2)
    assert held == {70: False, 80: False}
    peer.close()
    drivers.close()


async def test_the_tasks_of_a_suspended_driver_run_on_and_their_prints_are_kept(monkeypatch):
    monkeypatch.setattr(printing, "MOST_UNSENT", 1000)
    monkeypatch.setattr(printing, "WAIT_SECONDS", 0.01)
    held = {}
    prints = printing.Printing(held.__setitem__)
    ours, drivers = socket.socketpair()
    peer = Peer(ours.detach(), print, lambda: None)
    prints.add_driver(1, 70, peer)

    prints.send(1, FLOOD)
    assert held == {70: True}
    await eventually(lambda: held == {70: False})
    unsent = peer.unsent
    prints.send(1, FLOOD)

    assert held == {70: False}
    assert peer.unsent > unsent + 1_000_000
    peer.close()
    drivers.close()
