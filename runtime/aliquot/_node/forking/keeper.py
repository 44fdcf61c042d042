"""The parent of one worker at a time. It adopts the worker's orphans, and ends them when the worker ends.

A keeper runs no user code, so once a tree is gone it can fork the next worker. That makes a worker
cost one fork and one exit, not two of each.
"""

from __future__ import annotations

import _socket
import os
import select
import signal
import sys
from typing import NoReturn

from aliquot._node.forking import channel
from aliquot._node.forking.worker_start import Program, become_worker
from aliquot._node.machine import linux


class Keeper:
    def __init__(self, agent: _socket.socket, program: Program) -> None:
        self._agent = agent
        self._program = program
        self._worker = 0
        self._wakeups: tuple[int, ...] = ()

    def run(self) -> NoReturn:
        """Keep workers until the agent closes the channel or dies."""
        try:
            self._keep()
        except OSError as error:
            channel.send_failure(self._agent, linux.explain(error))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            try:
                linux.end_descendants()
            finally:
                os._exit(0)

    def _keep(self) -> None:
        os.setpgid(0, 0)
        linux.set_name(b"aliquot-keeper")
        linux.adopt_orphans()
        woken, wake = self._wakeups = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        events = select.poll()
        events.register(woken, select.POLLIN)
        events.register(self._agent, select.POLLIN)
        self._fork_worker()
        while True:
            for fd, _ in events.poll():
                if fd == woken:
                    os.read(woken, 4096)
                    self._reap()
                elif not self._obey():
                    return

    def _obey(self) -> bool:
        packet, _ = channel.receive(self._agent)
        if packet is None:
            return False
        if packet[0] == channel.FORK:
            self._fork_worker()
        elif packet[1] == self._worker:  # Otherwise the order crossed our report of that worker's end.
            self._program.hot_pages.learn_from(self._worker)
            linux.kill(-self._worker)
            linux.kill(self._worker)
        return True

    def _fork_worker(self) -> None:
        keeper = os.getpid()
        ours, theirs = channel.bare_pair()
        pid = os.fork()
        if pid == 0:
            ours.close()
            signal.set_wakeup_fd(-1)
            channel.close_all(self._wakeups)
            become_worker(self._program, keeper, self._agent, theirs)
        self._worker = pid
        theirs.close()
        channel.send(self._agent, (channel.SPARE, keeper, pid), [ours.fileno()])
        ours.close()

    def _reap(self) -> None:
        while self._worker:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if pid == self._worker:
                self._worker = 0
                linux.end_descendants(group=pid)
                channel.send(self._agent, (channel.EXITED, status))
