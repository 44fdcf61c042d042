"""The agent's side of one fork server."""

from __future__ import annotations

import asyncio
import shlex
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from aliquot._node.forking import channel
from aliquot._node.forking.launch import Booting, Launch
from aliquot._node.machine.exits import watch_exit
from aliquot._node.processes.orphans import Orphans, until
from aliquot._node.processes.output import Outputs

_GRACE = 1.0  # Seconds for a wrapper, such as a profiler, to finish after its interpreter has.


class ServerLink:
    """Calls `on_change` when the server begins to serve, and when it has ended."""

    def __init__(
        self,
        launch: Launch,
        booting: Booting,
        outputs: Outputs,
        orphans: Orphans,
        on_change: Callable[[], None],
    ) -> None:
        self.serving = False
        self.ended = False
        self.failure: str | None = None  # Why starting another like it would be of no use.
        self._launch = launch
        self._process = booting.process
        self._control = booting.control
        self._outputs = outputs
        self._orphans = orphans
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._output = outputs.open(booting.output, _relay)
        self._pid = 0  # Behind a wrapper, not that of the process that we started.
        self._sessions = {self._process.pid}
        self._exit_watches: list[int] = []
        self._keepers = 0
        self._no_keepers = asyncio.Event()
        self._no_keepers.set()
        self._hung_up = asyncio.Event()
        orphans.sessions |= self._sessions
        self._loop.add_reader(self._control.fileno(), self._read)
        self._watch(self._process.pid)
        self.lifetime = asyncio.ensure_future(self._clean_up_after())

    def fork_keeper(self) -> socket.socket:
        """Return the channel of a new keeper. It closes at once if the server has died."""
        ours, theirs = channel.pair()
        with theirs:
            try:
                channel.send(self._control, (channel.FORK,), [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        self._keepers += 1
        self._no_keepers.clear()
        return ours

    def keeper_gone(self) -> None:
        self._keepers -= 1
        if not self._keepers:
            self._no_keepers.set()

    def hang_up(self) -> None:
        """Tell a live server to end with everything under it, or take note that it is dead."""
        if self._hung_up.is_set():
            return
        self._hung_up.set()
        self.serving = False
        for fd in (self._control.fileno(), *self._exit_watches):
            self._loop.remove_reader(fd)
        self._control.close()
        channel.close_all(self._exit_watches)

    def poll(self) -> None:
        """Notice now, not on the loop's next turn, if the server has died."""
        if not self._hung_up.is_set():
            self._read()

    def _watch(self, pid: int) -> None:
        """A wrapper, or a child of a preload, may hold the socket open after the server's death."""
        with suppress(OSError):  # Out of descriptors, the socket is the only sign.
            watch = watch_exit(pid)
            self._exit_watches.append(watch)
            self._loop.add_reader(watch, self._exited, watch)

    def _exited(self, watch: int) -> None:
        self._loop.remove_reader(watch)
        self.poll()  # For its last words.
        if watch == self._exit_watches[-1]:  # Otherwise only the wrapper has gone.
            self.hang_up()

    def _read(self) -> None:
        try:
            packet, _ = channel.receive(self._control)
        except BlockingIOError:
            return
        if packet is None:
            self.hang_up()
        elif packet[0] == channel.FAILED:
            self.failure = packet[1]
            self.hang_up()
        else:
            _, self._pid, session = packet
            self._sessions.add(session)
            self._orphans.sessions.add(session)
            self._orphans.servers.add(self._pid)
            if self._pid != self._process.pid:
                self._watch(self._pid)
            self.serving = True
            self._on_change()

    async def _clean_up_after(self) -> None:
        await self._hung_up.wait()
        if not self._pid:
            await self._end_process()
            self.failure = self.failure or self._explain_early_exit()
        self.ended = True
        self._on_change()
        if self._pid:
            if self._pid == self._process.pid:  # Reap it now, though its keepers may run for days.
                await self._wait_for_process(_GRACE)
            await self._no_keepers.wait()
            await self._end_process()
        await self._orphans.end_server(self._pid, self._sessions)

    async def _wait_for_process(self, seconds: float) -> None:
        deadline = self._loop.time() + seconds
        await until(lambda: self._process.poll() is not None or self._loop.time() > deadline)

    async def _end_process(self) -> None:
        await self._wait_for_process(_GRACE)
        self._process.kill()
        await self._wait_for_process(float("inf"))
        self._outputs.finish(self._output)

    def _explain_early_exit(self) -> str | None:
        code = self._process.returncode
        if code == -signal.SIGKILL:
            return None  # Someone else's doing, so another try may well succeed.
        how = f"exited with code {code}" if code >= 0 else f"died of signal {-code}"
        advice = "It must run a script in Python, and pass stdin on."
        command = shlex.join(self._launch.python)
        return f"`{command}` {how} before it could run a worker.\n{self._output.tail() or advice}"


def _relay(lines: list[str]) -> None:
    """What a wrapper or a preload prints belongs to no worker, so it goes where the agent's errors go."""
    with suppress(OSError, ValueError):
        print(*lines, sep="\n", file=sys.stderr, flush=True)
