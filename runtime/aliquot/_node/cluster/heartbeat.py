"""How a node and its head each find out that the other is gone, and why the node always knows first.

The node sends its own clock, and the head echoes it. An echo lets the node run for one *lease* from when that
beat was *sent*. The head gives the node's shares away no sooner than a lease and `MARGIN` from when the beat
*arrived*. Beats have a connection to themselves, so no backlog of other messages can delay them.
"""

from __future__ import annotations

import asyncio
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from aliquot._wire.security import read_exactly

INTERVAL = 0.5
DEFAULT_LEASE = 45.0  # Longer than a stall of 30 s, with the time that it takes to connect again.
MARGIN = 2.5  # For a node whose lease has ended to kill its workers.
PATIENCE = 3.0  # With no echo for this long, a node tries a new connection: the head may have moved.

_BEAT = struct.Struct("<d")


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # It runs on while the machine sleeps, as the head's does.


async def beat(sock: socket.socket, on_echo: Callable[[float], None]) -> None:
    """The node's side. `on_echo` gets the time of the beat. Returns when the connection is of no more use."""
    with suppress(OSError, asyncio.TimeoutError):
        while True:
            await asyncio.get_running_loop().sock_sendall(sock, _BEAT.pack(now()))
            on_echo(*_BEAT.unpack(await asyncio.wait_for(read_exactly(sock, _BEAT.size), PATIENCE)))
            await asyncio.sleep(INTERVAL)


@dataclass(eq=False)
class Pulse:
    """One node's beats, as its head hears them."""

    lease: float
    heard_at: float
    on_silence: Callable[[], None]
    renews: bool = True
    closed_in_order: bool = False  # The node's kernel ended the latest connection, and not a firewall.
    sock: socket.socket | None = None


class Pulses:
    """The head's side. A thread echoes the beats, so a busy controller costs no node its lease.

    Silence is measured on a clock that stops while the head's loop does, since beats may be waiting unread.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()  # No beat is echoed after its node has been given up.
        self._pulses: set[Pulse] = set()
        self._selector = selectors.EpollSelector()
        self._clock, self._ticked_at = 0.0, now()
        self._loop.call_later(INTERVAL, self._tick)
        threading.Thread(target=self._echo, name="aliquot-heartbeats", daemon=True).start()

    def watch(self, lease: float, on_silence: Callable[[], None]) -> Pulse:
        pulse = Pulse(lease, self._clock, on_silence)
        self._pulses.add(pulse)
        return pulse

    def attach(self, pulse: Pulse, sock: socket.socket) -> None:
        """Echo this connection, in place of the node's last."""
        with self._lock:
            self._detach(pulse)
            if pulse in self._pulses:
                pulse.sock, pulse.closed_in_order = sock.dup(), False
                self._selector.register(pulse.sock, selectors.EVENT_READ, pulse)

    def forget(self, pulse: Pulse) -> None:
        with self._lock:
            self._pulses.discard(pulse)
            self._detach(pulse)

    def stop_renewing(self) -> None:
        for pulse in list(self._pulses):
            self.forget(pulse)

    def _tick(self) -> None:
        self._loop.call_later(INTERVAL, self._tick)
        self._clock += min(now() - self._ticked_at, INTERVAL)
        self._ticked_at = now()
        with self._lock:
            silent = [each for each in self._pulses if self._clock - each.heard_at > each.lease + MARGIN]
            for pulse in silent:
                pulse.renews = False
        for pulse in silent:
            self.forget(pulse)
            pulse.on_silence()

    def _echo(self) -> None:
        while True:
            for key, _ in self._selector.select():
                with self._lock:
                    self._answer(key.data)

    def _answer(self, pulse: Pulse) -> None:
        if pulse.sock is None:
            return
        try:
            beats = pulse.sock.recv(4096)
            if not beats:
                pulse.closed_in_order = True
                self._detach(pulse)
            elif pulse.renews:
                pulse.heard_at = self._clock
                pulse.sock.sendall(beats)
        except BlockingIOError:
            pass
        except OSError:
            self._detach(pulse)

    def _detach(self, pulse: Pulse) -> None:
        if pulse.sock is not None:
            self._selector.unregister(pulse.sock)
            pulse.sock.close()
            pulse.sock = None
