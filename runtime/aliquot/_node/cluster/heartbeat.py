"""How a node and its head each find out that the other is gone, and why the node always knows first.

The node sends its own clock, and the head echoes it. An echo lets the node run until `LEASE` after that
beat was *sent*; the head gives the node's shares away no sooner than `LOST_AFTER` from when the beat
*arrived*. Beats have a connection to themselves, so no backlog of other messages can delay them.
"""

from __future__ import annotations

import asyncio
import ctypes
import os
import signal
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from aliquot._wire.security import read_exactly

INTERVAL = 0.5
LEASE = 6.5
KILLED_AFTER = 7.5  # By the kernel, should the agent be frozen or slow to leave.
LOST_AFTER = 9.0

_BEAT = struct.Struct("<d")


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # It runs on while the machine sleeps, as the head's does.


async def echo(sock: socket.socket, on_beat: Callable[[], None]) -> None:
    """The head's side. Returns when the connection ends."""
    with sock, suppress(OSError):
        while True:
            beat = await read_exactly(sock, _BEAT.size)
            on_beat()
            await asyncio.get_running_loop().sock_sendall(sock, beat)


async def keep_lease(sock: socket.socket, granted: float, watchdog: Watchdog | None) -> str:
    """The node's side. Returns, with the reason, when the node must end its workers."""
    loop = asyncio.get_running_loop()
    while True:
        if watchdog is not None:
            watchdog.kill_at(granted + KILLED_AFTER)
        try:
            await loop.sock_sendall(sock, _BEAT.pack(now()))
            reply = await asyncio.wait_for(read_exactly(sock, _BEAT.size), granted + LEASE - now())
        except asyncio.TimeoutError:
            return f"its head has not answered for {LEASE:g} s"
        except OSError:
            return "its head is gone"
        (granted,) = _BEAT.unpack(reply)
        await asyncio.sleep(INTERVAL)


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),  # 0 is SIGEV_SIGNAL.
        ("padding", ctypes.c_char * 48),
    )


class Watchdog:
    """A kernel timer that SIGKILLs this process, even a stopped one. The keepers then end the workers."""

    _TIMER_ABSTIME = 1

    def __init__(self) -> None:
        self._library = ctypes.CDLL("librt.so.1", use_errno=True)
        self._timer = ctypes.c_void_p()
        event = _SignalEvent(signal=signal.SIGKILL)
        if self._library.timer_create(time.CLOCK_BOOTTIME, ctypes.byref(event), ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def kill_at(self, moment: float) -> None:
        """0 disarms it."""
        interval_and_expiry = (ctypes.c_long * 4)(0, 0, int(moment), int(moment % 1 * 1e9))
        self._library.timer_settime(self._timer, self._TIMER_ABSTIME, interval_and_expiry, None)
