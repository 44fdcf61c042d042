"""The controller's shell: it feeds events in, and performs the actions that come out."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable
from typing import Any

from aliquot._control.controller import Controller
from aliquot._control.state.records import Send
from aliquot._control.state.state import FIRST_ID_BLOCKS
from aliquot._core import FrameError
from aliquot._wire import messages
from aliquot._wire.specs import NodeSpec

log = logging.getLogger("aliquot")

Deliver = Callable[[int, Any], None]  # Takes a client, or 0 for the agent, and a message.


class Head:
    def __init__(self, make_controller: Callable[[int, float], Controller] = Controller) -> None:
        # Random, so that a reference pickled in one runtime does not name another object in the next.
        first_block = 1 + int.from_bytes(os.urandom(8), "big") % FIRST_ID_BLOCKS
        self._loop = asyncio.get_running_loop()
        self.controller = make_controller(first_block, time.time() - self._loop.time())
        self.controller.state.history.began_at = time.time()
        self.failure = ""  # Why the runtime is ending, if the controller has raised.
        self._nodes: dict[str, Deliver] = {}
        self._settle_due = False
        self.has_stopped = False  # It decides nothing more.
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at: float | None = None

    def add_node(self, spec: NodeSpec, deliver: Deliver) -> None:
        self.submit(spec.id, 0, messages.NodeJoined(spec))
        self._nodes[spec.id] = deliver

    def lose_node(self, node: str, reason: str) -> None:
        """Call only when the node's workers are known to be gone: their shares are granted again."""
        if self._nodes.pop(node, None) is not None:
            self.submit(node, 0, messages.NodeLost(reason))

    def submit(self, node: str, client: int, message: Any) -> None:
        """Raises FrameError if the message is refused: close its sender's connection."""
        self._attempt(self.controller.handle, node, client, message)

    def _attempt(self, event: Callable[..., None], *arguments: Any) -> None:
        if self.has_stopped:
            return
        if not self._settle_due:
            self._settle_due = True
            self._loop.call_soon(self._settle)
        try:
            event(self._loop.time(), *arguments)
        except FrameError:
            raise
        except Exception as error:
            self._fail(error)

    def _settle(self, not_before: float = 0.0) -> None:
        self._settle_due = False
        if self.has_stopped:
            return
        try:
            actions = self._decide(max(self._loop.time(), not_before))
        except Exception as error:
            self._fail(error)
            return
        self._perform(actions)
        wake_at = self.controller.wake_at
        if wake_at != self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = wake_at
            # The loop's clock is coarse, and can read just short of the time that a timer was set for.
            self._timer = None if wake_at is None else self._loop.call_at(wake_at, self._settle, wake_at)

    def _decide(self, now: float) -> list[Send]:
        return self.controller.settle(now)

    def _perform(self, actions: list[Send]) -> None:
        for node, client, message in actions:
            try:
                if deliver := self._nodes.get(node):
                    deliver(client, message)
            except Exception:  # The other actions are other callers' answers.
                log.exception("aliquot: a %s could not be carried out", type(message).__name__)

    def _fail(self, error: Exception) -> None:
        """A ledger that is half changed could grant a GPU twice, so nothing more is decided from it."""
        log.error("aliquot: the controller has failed, and the runtime is ending", exc_info=error)
        self.failure, self.has_stopped = f"its controller failed with {error!r}", True
        notice = messages.HeadFailed(
            f"The runtime has ended, because {self.failure}. This is a bug in aliquot: please report it, "
            f"with the traceback that the head printed. Call shutdown(), then init(), to start again."
        )
        clients = self.controller.state.clients.values()
        self._perform([Send(client.node.spec.id, client.id, notice) for client in clients])
        self._perform([Send(node, 0, messages.Dismiss()) for node in self._nodes])
