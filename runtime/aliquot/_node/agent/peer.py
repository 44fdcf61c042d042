"""A connection on the agent's loop."""

from __future__ import annotations

import asyncio
import logging
import select
from collections.abc import Callable
from typing import Any

from aliquot._core import Channel
from aliquot._wire.messages import Message, from_frame, to_frame

log = logging.getLogger("aliquot")


class Peer:
    """Messages sent in one turn of the loop share a write. A bad frame closes this connection alone."""

    def __init__(self, fd: int, on_message: Callable[[Any], None], on_end: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._channel = Channel(fd)
        self.on_message, self.on_end = on_message, on_end
        self.on_drained: Callable[[], None] | None = None
        self.refusal_for: Callable[[Any], Any] | None = None  # Sees each frame before it is decoded.
        self._flush_due = self._blocked = self.closed = False
        self._loop.add_reader(fd, self._read)

    @property
    def unsent(self) -> int:
        return self._channel.unsent

    def send(self, message: Message, descriptor: int = -1) -> None:
        """The peer gets a copy of `descriptor`, and this process's is closed."""
        self._channel.post(to_frame(message), descriptor)
        if not self._flush_due and not self._blocked:
            self._flush_due = True
            self._loop.call_soon(self.flush)

    def take_descriptor(self) -> int:
        """The one that came with the message being handled, or -1 if this process had no room for it."""
        return self._channel.take_descriptor()

    def flush(self) -> None:
        self._flush_due = False
        if self.closed:
            return
        blocked = not self._channel.flush()
        if blocked and not self._blocked:
            self._loop.add_writer(self._channel.fd, self.flush)
        elif self._blocked and not blocked:
            self._loop.remove_writer(self._channel.fd)
        self._blocked = blocked
        if not blocked and self.on_drained is not None:
            self.on_drained()

    def close_after_reading(self) -> None:
        """Handle whatever a process that has ended had sent, then close."""
        poller = select.poll()
        if not self.closed:
            poller.register(self._channel.fd, select.POLLIN)
        while not self.closed and poller.poll(0):
            self._read()
        self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._channel.fd)
        if self._blocked:
            self._loop.remove_writer(self._channel.fd)
        self._channel.flush()
        self._channel.close()
        if self.on_drained is not None:
            self.on_drained()
        self.on_end()

    def _read(self) -> None:
        try:
            for frame in self._channel.receive():
                if self.closed:
                    break
                if self.refusal_for is not None and (refusal := self.refusal_for(frame)):
                    self._channel.post(refusal, -1)
                    self.close()
                else:
                    self.on_message(from_frame(frame))
        except Exception:
            log.exception("aliquot: closing a connection whose message could not be handled")
            self.close()
        if self._channel.fault:
            log.warning("aliquot: closing a connection: %s", self._channel.fault)
        if self._channel.ended:
            self.close()
