"""SIGTERM is how an engine takes a machine back. A node then has its head drain it, before it exits."""

from __future__ import annotations

import asyncio
import math
import os
import signal

from aliquot._node.agent.agent import Agent
from aliquot._wire import messages
from aliquot._wire.drains import LAST_COPIES_SECONDS

VARIABLE = "ALIQUOT_DRAIN_SECONDS"
DEFAULT_SECONDS = 20.0  # With the last copies, that is within the 30 s that Slurm and Kubernetes allow.


class Departure:
    def __init__(self) -> None:
        self.has_begun = False  # The node then never joins again, even if it has just lost its lease.
        self._has_deadline = False
        setting = os.environ.get(VARIABLE) or str(DEFAULT_SECONDS)
        try:
            self._seconds = float(setting)
        except ValueError:
            self._seconds = math.nan
        if not 0 <= self._seconds < math.inf:
            raise ValueError(f"{VARIABLE} is {setting!r}. Set a number of seconds from 0 up.")

    def begin_when_drained(self, agent: Agent) -> None:
        def begin(order: messages.Draining) -> None:
            self.has_begun = True

        agent.from_controller[messages.Draining] = begin

    def begin_at_sigterm(self, agent: Agent) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._begin, agent)

    def stop_at_once(self, agent: Agent) -> None:
        self.has_begun = True
        agent.finished.set()

    def _begin(self, agent: Agent) -> None:
        if not self._has_deadline:
            self.has_begun = self._has_deadline = True
            agent.report(messages.Stopping(self._seconds))
            # The head dismisses it sooner, unless the head is away.
            asyncio.get_running_loop().call_later(self._seconds + LAST_COPIES_SECONDS + 1, agent.finished.set)
