"""Python's debugger inside a task or an actor. There, `breakpoint()` calls this module's `set_trace`.

The call pauses, and keeps its resources, until someone runs `aliquot debug` and lets it go on.
"""

from __future__ import annotations

import asyncio
import inspect
import io
import pdb
import secrets
import shlex
import socket
import sys
from contextlib import suppress
from os import getpid
from types import FrameType, TracebackType
from typing import Any

from aliquot._client import current
from aliquot._client.queries import ask
from aliquot._observe.debugger import Mailbox, Pause

__all__ = ["post_mortem", "set_trace"]

_MAY_RESUME = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def set_trace(*, header: str | None = None) -> None:
    """Pause at the calling line, showing `header` first. Outside a worker this is `pdb.set_trace`."""
    debugger = _debugger()
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1))


def post_mortem(traceback: TracebackType | None = None) -> None:
    """Pause to inspect the frames of `traceback`, or of the exception that is being handled."""
    traceback = traceback or sys.exc_info()[2]
    if traceback is None:
        raise ValueError("No exception is being handled. Call post_mortem() in an `except` block.")
    debugger = _debugger()
    debugger.reset()
    debugger.interaction(None, traceback)


def _debugger() -> pdb.Pdb:
    return pdb.Pdb() if current.worker is None else _WorkerDebugger()


class _RemoteTerminal(io.StringIO):
    """pdb's stdin and stdout. What is written here is shown when the next command is read."""

    def __init__(self) -> None:
        super().__init__()
        self._mailbox = Mailbox(ask)
        self._id, self._turn = secrets.token_hex(3), 0
        self._place = ""
        self.is_listed = False

    def stop_at(self, frame: FrameType, line: int) -> None:
        code = frame.f_code
        self._place = (
            f"{code.co_name} at {code.co_filename}:{line} (pid {getpid()} on {socket.gethostname()})"
        )

    def leave(self) -> None:
        self.is_listed = False
        self._mailbox.withdraw(self._id)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        pause = Pause(self._id, self._place, self._turn, self.getvalue())
        self._turn += 1
        self.seek(0)
        self.truncate()
        try:
            self._mailbox.show(pause)
            if not self.is_listed:
                self.is_listed = True
                command = f"aliquot debug {pause.id} --address {shlex.quote(current.client().address)}"
                print(f"Paused in {pause.place}. To attach, run: {command}", file=sys.stderr, flush=True)
            return f"{self._mailbox.await_command(pause)}\n"
        except KeyboardInterrupt:  # The call was cancelled. pdb would only prompt again.
            return "quit\n"


class _WorkerDebugger(pdb.Pdb):
    def __init__(self) -> None:
        self._terminal = _RemoteTerminal()
        super().__init__(stdin=self._terminal, stdout=self._terminal, nosigint=True, readrc=False)
        with suppress(RuntimeError):  # There is no event loop.
            if task := asyncio.current_task():  # A coroutine's return looks to a tracer like an `await`.
                task.add_done_callback(lambda _: self._end_with_the_call())

    def dispatch_return(self, frame: FrameType, arg: Any) -> Any:
        tracer = super().dispatch_return(frame, arg)
        if _is_workers_own(frame.f_back) and not frame.f_code.co_flags & _MAY_RESUME:
            self._end_with_the_call()
        return tracer

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        if _is_workers_own(frame):
            self.set_continue()
            return
        super().interaction(frame, traceback)
        if frame is None:  # After a post mortem, nothing is traced.
            self._terminal.leave()

    def _end_with_the_call(self) -> None:
        """The worker's next call is not to be traced."""
        if self._terminal.is_listed:
            self.clear_all_breaks()
            self.set_continue()

    def preloop(self) -> None:
        self._terminal.stop_at(*self.stack[self.curindex])
        super().preloop()

    def set_continue(self) -> None:
        if not self.breaks:  # Otherwise the terminal waits for the next stop.
            self._terminal.leave()
        super().set_continue()

    def do_quit(self, arg: str) -> bool:
        """q(uit) | exit

        Fail the call with BdbQuit."""
        self._terminal.leave()
        self.set_quit()  # From Python 3.14, pdb's own would ask on stdin, and then end the process.
        return True

    do_q = do_exit = do_quit


def _is_workers_own(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__", "").startswith("aliquot._worker.")
