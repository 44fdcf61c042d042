"""Tells an event loop when a process has ended.

A closed socket cannot tell it, because a child that the process forked may keep the socket open.
"""

import os
import select
import threading

from aliquot._core import pidfd_open
from aliquot._node.machine import linux

_POLL_MILLISECONDS = 50


def watch_exit(pid: int) -> int:
    """Return a descriptor that is readable once `pid` has ended. Close it to stop watching."""
    try:
        return pidfd_open(pid)
    except OSError:  # The process is gone, the kernel is older than 5.3, or a sandbox forbids the call.
        pass
    started = linux.start_time(pid)
    reader, writer = os.pipe()
    threading.Thread(target=_close_at_exit, args=(pid, started, writer), daemon=True).start()
    return reader


def _close_at_exit(pid: int, started: int | None, writer: int) -> None:
    reader_closed = select.poll()
    reader_closed.register(writer, select.POLLERR)
    while _still_runs(pid, started) and not reader_closed.poll(_POLL_MILLISECONDS):
        pass
    os.close(writer)


def _still_runs(pid: int, started: int | None) -> bool:
    try:
        return started is not None and linux.start_time(pid) == started  # Pids are used again.
    except OSError:  # Being out of descriptors says nothing about the process.
        return True
