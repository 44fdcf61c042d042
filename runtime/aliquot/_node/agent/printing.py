"""Passes workers' prints on to this node's drivers. A driver that does not read holds up only its own job."""

import asyncio
from collections.abc import Callable

from aliquot._node.agent.peer import Peer
from aliquot._wire import messages

MOST_UNSENT = 8 << 20  # Past this, the job's workers on this node wait for the driver to read.
WAIT_SECONDS = 3.0  # For no longer: the driver may be suspended, and a waiting task keeps its share.
MOST_KEPT = 128 << 20  # Past this, prints are dropped.

_DROPPED = messages.Output("", 2, ("aliquot: some of the workers' prints were dropped, unread.",))


class _Reader:
    def __init__(self, job: int, peer: Peer) -> None:
        self.job, self.peer = job, peer
        self.stdout_full = self.dropping = False
        self.wait: asyncio.TimerHandle | None = None  # While workers wait for the socket to drain.


class Printing:
    def __init__(self, hold_output: Callable[[int, bool], None]) -> None:
        self._hold_output = hold_output  # Takes a job, and whether its workers are to wait.
        self._readers: dict[int, _Reader] = {}

    def add_driver(self, client: int, job: int, peer: Peer) -> None:
        self._readers[client] = _Reader(job, peer)

    def forget(self, client: int) -> None:
        if reader := self._readers.pop(client, None):
            reader.stdout_full = False
            self._end_wait(reader)

    def on_backlog(self, client: int, message: messages.OutputBacklog) -> None:
        if reader := self._readers.get(client):
            reader.stdout_full = message.full
            self._apply(reader)

    def send(self, client: int, output: messages.Output) -> None:
        if (reader := self._readers.get(client)) is None:
            return
        peer = reader.peer
        if peer.unsent <= MOST_KEPT:
            peer.send(output)
        elif not reader.dropping:
            reader.dropping = True
            peer.send(_DROPPED)
        if peer.unsent > MOST_UNSENT and peer.on_drained is None:
            peer.on_drained = lambda: self._on_drained(reader)
            reader.wait = asyncio.get_running_loop().call_later(WAIT_SECONDS, self._end_wait, reader)
            self._apply(reader)

    def _on_drained(self, reader: _Reader) -> None:
        reader.peer.on_drained, reader.dropping = None, False
        self._end_wait(reader)

    def _end_wait(self, reader: _Reader) -> None:
        if reader.wait is not None:
            reader.wait.cancel()
        reader.wait = None
        self._apply(reader)

    def _apply(self, reader: _Reader) -> None:
        self._hold_output(reader.job, reader.wait is not None or reader.stdout_full)
