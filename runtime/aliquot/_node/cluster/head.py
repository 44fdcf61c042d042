"""The controller's shell: it feeds events in, and performs the actions that come out."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable
from typing import Any

from aliquot._control.controller import Controller
from aliquot._wire import messages
from aliquot._wire.specs import NodeSpec

log = logging.getLogger("aliquot")

Deliver = Callable[[int, Any], None]  # Takes a client, or 0 for the agent, and a message.


class Head:
    def __init__(self) -> None:
        # Random, so that a reference pickled in one runtime does not name another object in the next.
        self.controller = Controller(1 + int.from_bytes(os.urandom(3), "big") * 32)
        self._loop = asyncio.get_running_loop()
        self._nodes: dict[str, Deliver] = {}
        self._settle_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at: float | None = None

    def add_node(self, spec: NodeSpec, deliver: Deliver) -> None:
        self._nodes[spec.id] = deliver
        self.submit(spec.id, 0, messages.NodeJoined(spec))

    def lose_node(self, node: str, reason: str) -> None:
        """Call only when the node's workers are known to be gone: their shares are granted again."""
        if self._nodes.pop(node, None) is not None:
            self.submit(node, 0, messages.NodeLost(reason))

    def submit(self, node: str, client: int, message: Any) -> None:
        if not self._settle_due:
            self._settle_due = True
            self._loop.call_soon(self._settle)
        self.controller.handle(self._loop.time(), node, client, message)

    def _settle(self, not_before: float = 0.0) -> None:
        self._settle_due = False
        for node, client, message in self.controller.settle(max(self._loop.time(), not_before)):
            try:
                if deliver := self._nodes.get(node):
                    deliver(client, message)
            except Exception:  # The other actions are other callers' answers.
                log.exception("aliquot: a %s could not be carried out", type(message).__name__)
        wake_at = self.controller.wake_at
        if wake_at != self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = wake_at
            # The loop's clock is coarse, and can read just short of the time that a timer was set for.
            self._timer = None if wake_at is None else self._loop.call_at(wake_at, self._settle, wake_at)
