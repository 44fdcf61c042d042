"""The agent's side of one keeper, and of the worker that it keeps."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from aliquot._core import memfd_create
from aliquot._node.forking import channel
from aliquot._node.machine import linux
from aliquot._node.processes.orphans import Orphans
from aliquot._node.processes.output import Outputs, Stream
from aliquot._node.processes.server_link import ServerLink
from aliquot._wire.tuples import NamedTuple


class Exit(NamedTuple):
    """How a worker ended: with an exit code or by a signal, or else it could not start."""

    pid: int  # 0 if it never had a process.
    code: int | None
    signal: int | None
    stderr_tail: str
    start_error: str | None


@dataclass(eq=False)
class Worker:
    """One spawn, from the request to the report of its exit."""

    id: int
    request: bytes
    fds: Sequence[int]  # Ours until the process has them.
    on_output: Callable[[int, int, int, list[str]], None]
    pid: int = 0
    keeper: KeeperLink | None = None
    streams: list[Stream] = field(default_factory=list)

    def release_request(self) -> None:
        for fd in self.fds:
            with suppress(OSError):
                os.close(fd)
        self.request, self.fds = b"", ()


class KeeperEvents(Protocol):
    def spare_ready(self, keeper: KeeperLink) -> None: ...
    def spare_lost(self, keeper: KeeperLink, failure: str | None) -> None: ...
    def worker_ended(self, keeper: KeeperLink, worker: Worker, exit: Exit) -> None: ...
    def keeper_gone(self, keeper: KeeperLink) -> None: ...


class KeeperLink:
    """A keeper forks a spare, holds it, keeps it as a worker, and then forks again or is dismissed."""

    def __init__(self, server: ServerLink, outputs: Outputs, orphans: Orphans, events: KeeperEvents) -> None:
        self.server = server
        self.pid = 0
        self.usable = True
        self._outputs = outputs
        self._orphans = orphans
        self._events = events
        self._loop = asyncio.get_running_loop()
        self._spare: tuple[int, socket.socket] | None = None
        self._worker: Worker | None = None
        self._failure: str | None = None
        self._ending: asyncio.Future[None] | None = None
        self._channel = server.fork_keeper()
        self._channel.setblocking(False)
        self._loop.add_reader(self._channel.fileno(), self._read)

    def start(self, worker: Worker) -> bool:
        """Make the spare this worker. Return False if it has died; after an OSError it is still a spare."""
        assert self._spare is not None
        pid, requests = self._spare
        readers: list[int] = []
        theirs = [_request_file(worker.request)]
        try:
            for _ in ("stdout", "stderr"):
                reader, writer = os.pipe()
                readers.append(reader)
                theirs.append(writer)
            if not channel.send(requests, (channel.START,), [*theirs, *worker.fds]):
                return False
            self._attach(worker, pid, readers)
            readers = []
        finally:
            channel.close_all(theirs + readers)
        self._drop_spare()
        return True

    def kill_worker(self) -> None:
        if self._worker and self.usable:
            with suppress(BlockingIOError):  # Then it has many such orders to read already.
                channel.send(self._channel, (channel.KILL, self._worker.pid))

    def fork_again(self) -> None:
        channel.send(self._channel, (channel.FORK,))

    def dismiss(self) -> None:
        if self.usable:
            self.usable = False
            # A keeper that has not spoken may never exist: its order can lie in a dead server's socket.
            self._channel.shutdown(socket.SHUT_WR if self.pid else socket.SHUT_RDWR)
            self._drop_spare()

    def _attach(self, worker: Worker, pid: int, readers: list[int]) -> None:
        def deliver(number: int) -> Callable[[list[str]], None]:
            return lambda lines: on_output(id, pid, number, lines)

        id, on_output = worker.id, worker.on_output
        self._worker = worker
        worker.pid, worker.keeper = pid, self
        worker.streams = [self._outputs.open(fd, deliver(number)) for number, fd in enumerate(readers, 1)]
        worker.release_request()

    def _drop_spare(self) -> None:
        if self._spare:
            self._spare[1].close()
            self._spare = None

    def _read(self) -> None:
        try:
            packet, fds = channel.receive(self._channel)
        except BlockingIOError:
            return
        except OSError as error:  # No room for a spare's socket.
            self._lose_spare(linux.explain(error))
            return
        if packet is None:
            self._closed()
        elif packet[0] == channel.SPARE:
            self._spare_forked(packet[1], packet[2], socket.socket(fileno=fds[0]))
        elif packet[0] == channel.EXITED and self._worker:
            self._end_worker(packet[1])
        elif packet[0] == channel.FAILED and self._worker:
            self._failure = packet[1]
        else:
            self._lose_spare(packet[1] if packet[0] == channel.FAILED else None)

    def _spare_forked(self, keeper: int, pid: int, requests: socket.socket) -> None:
        self.pid = keeper
        self._spare = pid, requests
        if self.usable:
            self._events.spare_ready(self)
        else:
            self._drop_spare()

    def _lose_spare(self, failure: str | None) -> None:
        if self.usable:
            self.dismiss()
            self._events.spare_lost(self, failure)

    def _end_worker(self, status: int) -> None:
        worker, failure = self._worker, self._failure
        assert worker is not None
        self._worker = self._failure = worker.keeper = None
        for stream in worker.streams:
            self._outputs.finish(stream)
        code = os.WEXITSTATUS(status) if os.WIFEXITED(status) and not failure else None
        number = os.WTERMSIG(status) if os.WIFSIGNALED(status) and not failure else None
        exit = Exit(worker.pid, code, number, worker.streams[1].tail(), failure)
        self._events.worker_ended(self, worker, exit)

    def _closed(self) -> None:
        self.server.poll()
        if not self._worker:
            self._lose_spare(None)
        self.usable = False
        self._loop.remove_reader(self._channel.fileno())
        self._channel.close()
        if self._worker or not self.server.serving:
            self._ending = asyncio.ensure_future(self._outlive())
        else:  # It had no tree, and its server reaps it.
            self._gone()

    async def _outlive(self) -> None:
        try:
            if self.pid:
                await self._orphans.outlive(self.pid, self._worker.pid if self._worker else 0)
            if self._worker:
                self._end_worker(signal.SIGKILL)
        finally:
            self._gone()

    def _gone(self) -> None:
        self.server.keeper_gone()
        self._events.keeper_gone(self)


def _request_file(request: bytes) -> int:
    """A request of any size crosses in one packet, as a file in memory."""
    fd = memfd_create("aliquot-request")
    try:
        written = 0
        while written < len(request):
            written += os.pwrite(fd, memoryview(request)[written:], written)
    except OSError:
        os.close(fd)
        raise
    return fd
