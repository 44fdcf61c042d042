"""The event loop of an async actor.

By default it is asyncio's own, because libraries such as nest_asyncio accept no other. Its turns are slower
than uvloop's, so the main loop takes as few as it can: a call begins in the turn that reads it.
"""

from __future__ import annotations

import asyncio
import os
import selectors
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from aliquot._client.client import Client
from aliquot._client.shell.awaiting import SPIN_SECONDS
from aliquot._core import Poller


class _ReadingSelector(selectors.EpollSelector):
    """Reads the sockets as part of waiting. If calls come close together, it polls before it sleeps."""

    def __init__(self, poller: Poller) -> None:
        super().__init__()
        self._poller = poller
        self._key = self.register(os.dup(poller.fd), selectors.EVENT_READ)  # `await` may watch the original.
        self._expecting_since = 0.0
        self._waits_are_short = False

    def expect_message(self) -> None:
        self._expecting_since = time.monotonic()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        select, events = super().select, None
        if timeout != 0 and self._waits_are_short:
            deadline = self._expecting_since + SPIN_SECONDS
            while not events and time.monotonic() < deadline:
                os.sched_yield()  # The caller may be waiting for this very core.
                events = select(0)
        events = events or select(timeout)
        for position, (key, _) in enumerate(events):
            if key is self._key:
                del events[position]
                self._read()
                break
        return events

    def _read(self) -> None:
        self._waits_are_short = time.monotonic() - self._expecting_since < 2 * SPIN_SECONDS
        self._expecting_since = 0.0
        if self._poller.closed:
            self.unregister(self._key.fd)
        else:
            self._poller.poll()


def new_loop() -> asyncio.AbstractEventLoop:
    """A loop for a named concurrency group."""
    return _new_uvloop() if _wants_uvloop() else asyncio.SelectorEventLoop()


def new_main_loop(client: Client) -> tuple[asyncio.AbstractEventLoop, Callable[[], None]]:
    """A loop that reads the sockets, and the function to call when it has answered all its calls."""
    if _wants_uvloop():
        loop = _new_uvloop()
        return loop, partial(client.awaiting.read_on(loop).expect_message, loop)
    selector = _ReadingSelector(client.poller)
    return asyncio.SelectorEventLoop(selector), selector.expect_message


def run_forever(loop: Any, is_ending: Callable[[], bool]) -> None:
    try:
        loop.run_forever()
    except IndexError:
        # nest_asyncio was applied in the middle of a turn, and ran callbacks that the turn had counted on.
        # The patched loop has no such fault, and nothing was lost.
        if not hasattr(loop, "_nest_patched"):
            raise
        if not is_ending():
            loop.run_forever()


def _wants_uvloop() -> bool:
    return os.environ.get("RAY_USE_UVLOOP", "0").lower() not in ("", "0", "false")


def _new_uvloop() -> asyncio.AbstractEventLoop:
    import uvloop

    return uvloop.new_event_loop()
