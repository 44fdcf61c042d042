"""The ports of a real process: its socket to the agent, its sockets to workers, and the clock."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from aliquot._client.shell.background import Background
from aliquot._client.shell.printing import Printer
from aliquot._core import Channel, Poller
from aliquot._wire.messages import Message, to_frame
from aliquot._wire.payloads import Payload


class Connection:
    """`Ports` describes the methods."""

    def __init__(self) -> None:
        self.poller = Poller()
        self.lock = self.poller.lock
        self.background = Background(self.poller)
        self.defer: Callable[[Callable[[], object]], None] = self.poller.defer
        self.printer = Printer(self.send, self.defer)
        self.channel = Channel()  # To the agent.
        self.cpus = len(os.sched_getaffinity(0))

    def send(self, message: Message) -> None:
        self.channel.send(to_frame(message))

    def post(self, message: Message) -> None:
        self.channel.post(to_frame(message))

    def attach(
        self, channel: Channel, on_frames: Callable[[list[Any]], None], on_end: Callable[[], None]
    ) -> bool:
        fd = self.channel.take_descriptor()
        if fd >= 0:
            self.poller.add(channel, fd, on_frames, on_end)
        return fd >= 0

    def discard_socket(self) -> None:
        if (fd := self.channel.take_descriptor()) >= 0:
            os.close(fd)

    def close(self, channel: Channel) -> None:
        self.poller.remove(channel)

    def now(self) -> float:
        return time.monotonic()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> None:
        self.background.call_later(seconds, callback)

    def report_unseen(self, error: Payload) -> None:
        if os.environ.get("RAY_IGNORE_UNHANDLED_ERRORS") != "1":
            self.printer.print_unseen(error)
