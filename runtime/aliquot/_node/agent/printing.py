"""Passes workers' prints on to this node's drivers. A driver that does not read holds up only its own job."""

from collections.abc import Callable

from aliquot._node.agent.peer import Peer
from aliquot._wire import messages

MOST_UNSENT = 8 << 20  # Past this, the job's workers on this node wait for the driver to read.
MOST_KEPT = 128 << 20  # Its other workers do not wait, so past this their prints are dropped.

_DROPPED = messages.Output("", 2, ("aliquot: some of the workers' prints were dropped, unread.",))


class _Reader:
    def __init__(self, job: int, peer: Peer) -> None:
        self.job, self.peer = job, peer
        self.socket_full = self.stdout_full = self.dropping = False


class Printing:
    def __init__(self, hold_output: Callable[[int, bool], None]) -> None:
        self._hold_output = hold_output  # Takes a job, and whether its workers are to wait.
        self._readers: dict[int, _Reader] = {}

    def add_driver(self, client: int, job: int, peer: Peer) -> None:
        self._readers[client] = _Reader(job, peer)

    def forget(self, client: int) -> None:
        if reader := self._readers.pop(client, None):
            self._hold_output(reader.job, False)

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
        if peer.unsent > MOST_UNSENT and not reader.socket_full:
            reader.socket_full, peer.on_drained = True, lambda: self._on_drained(reader)
            self._apply(reader)

    def _on_drained(self, reader: _Reader) -> None:
        reader.peer.on_drained = None
        reader.socket_full = reader.dropping = False
        self._apply(reader)

    def _apply(self, reader: _Reader) -> None:
        self._hold_output(reader.job, reader.socket_full or reader.stdout_full)
