"""The shell of a controller that keeps a journal."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

from aliquot._control.restart.journalled import JournalledController
from aliquot._control.state.records import Send
from aliquot._node.cluster.head import Deliver, Head
from aliquot._node.cluster.journal import Journal
from aliquot._node.cluster.reporter import Part

CHECKPOINT_SECONDS = 1.0

log = logging.getLogger("aliquot")


class RestartableHead(Head):
    controller: JournalledController

    def __init__(self, journal: Journal) -> None:
        """Raises ValueError if the journal's rows cannot be restored."""
        self.journal = journal
        self.on_stop: list[Callable[[], None]] = []
        try:
            super().__init__(lambda *start: JournalledController(journal.epoch, journal.rows, *start))
        except Exception as error:
            raise ValueError(
                f"The cluster in the journal at {journal.folder} cannot be restored: {error!r}. To begin a "
                f"new cluster, delete journal.sqlite3 there."
            ) from error
        journal.rows = {}
        journal.write(self.controller.take_writes())
        journal.sync()  # The ids that this head will use.
        self._nodes |= {id: lambda client, message: None for id in self.controller.state.awaited_nodes}

    def submit_numbered(self, node: str, client: int, message: Any, serial: int) -> None:
        self._attempt(self.controller.handle, node, client, message, serial)

    def take_report(self, node: str, report: Sequence[Part], deliver: Deliver) -> None:
        self._nodes[node] = deliver
        self._attempt(self.controller.take_report, node, report)

    def stop(self, failure: str = "") -> None:
        """Leave the cluster as it is, for the next head."""
        self.failure, self.has_stopped = failure, True
        for callback in self.on_stop:
            callback()

    async def keep_journal(self) -> None:
        """Returns if another head has taken the journal over."""
        while True:
            await asyncio.sleep(CHECKPOINT_SECONDS)
            if not await asyncio.to_thread(self.journal.sync):
                self.stop(f"another head has taken over its journal in {self.journal.folder}")
                return
            self._attempt(lambda now: self.controller.checkpoint())

    def _decide(self, now: float) -> list[Send]:
        actions = self.controller.settle(now)
        self.journal.write(self.controller.take_writes())
        return actions

    def _fail(self, error: Exception) -> None:
        """The journal shows the state before the fault, so the nodes are left to wait for the next head."""
        if self.journal.folder is None:
            super()._fail(error)
            return
        log.error("aliquot: the controller has failed. Start the head again to carry on", exc_info=error)
        self.stop(f"its controller failed with {error!r}")
