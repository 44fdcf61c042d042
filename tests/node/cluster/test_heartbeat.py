import asyncio
import socket
import time

import pytest

from aliquot._node.cluster import heartbeat


@pytest.fixture(autouse=True)
def _short_times(monkeypatch):
    monkeypatch.setattr(heartbeat, "INTERVAL", 0.01)
    monkeypatch.setattr(heartbeat, "MARGIN", 0.0)


def watched(lease):
    pulses, silent = heartbeat.Pulses(), asyncio.Event()
    pulse = pulses.watch(lease, silent.set)
    ours, theirs = socket.socketpair()
    with ours:
        ours.setblocking(False)
        pulses.attach(pulse, ours)
    theirs.settimeout(30)
    return pulse, theirs, silent


async def test_beats_are_echoed_while_the_controllers_loop_is_busy():
    _, node, _ = watched(lease=60)
    with node:
        node.sendall(b"12345678")
        assert node.recv(8) == b"12345678"  # This blocks the loop.


async def test_a_head_does_not_count_its_own_stall_but_does_count_silence():
    _, node, silent = watched(lease=0.1)
    with node:
        time.sleep(0.2)
        for _ in range(3):  # The tick that was due runs.
            await asyncio.sleep(0)
        assert not silent.is_set()

        await asyncio.wait_for(silent.wait(), 30)
        assert node.recv(8) == b""
