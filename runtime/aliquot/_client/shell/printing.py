"""Writes to the program's stdout and stderr. A stream that blocks or raises stops no call."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TextIO

from aliquot._client.shell.side_thread import SideThread
from aliquot._store import errors
from aliquot._store.serialization import loads
from aliquot._wire import messages
from aliquot._wire.messages import Message
from aliquot._wire.payloads import PICKLED, Payload

FULL = 8 << 20  # Characters. Past this many unwritten, workers' prints wait until half are gone.
MOST_UNWRITTEN = 128 << 20  # Workers on other nodes do not wait, so past this their prints are dropped.
STALL_SECONDS = 5.0  # How long a shutdown waits for a stream that takes nothing.


class Printer:
    """Call the `print_` methods under the lock."""

    def __init__(
        self, send: Callable[[Message], None], defer: Callable[[Callable[[], object]], None]
    ) -> None:
        self._send, self._defer = send, defer
        self._thread = SideThread("aliquot-prints")
        self._queued = self._written = 0  # Each has one writer.
        self._is_full = self._is_dropping = False

    def print_output(self, message: messages.Output) -> None:
        was_dropping, self._is_dropping = self._is_dropping, self._queued - self._written > MOST_UNWRITTEN
        if self._is_dropping:
            if was_dropping:
                return
            message = messages.Output("", 2, ("aliquot: some of the workers' prints were dropped, unread.",))
        prefix = f"({message.label}) " if message.label else ""
        text = "".join(f"{prefix}{line}\n" for line in message.lines)
        self._queued += len(text)
        self._report_backlog()
        self._thread.submit(partial(self._print, text, message.stream))

    def print_unseen(self, error: Payload) -> None:
        inner = error[1]
        if inner[0] == PICKLED and not inner[2]:  # The objects that it names may be gone by now.
            self._thread.submit(partial(_print_error, inner[1]))

    def close(self) -> None:
        self._thread.close(STALL_SECONDS)

    def _print(self, text: str, stream: int) -> None:
        _write(text, sys.stdout if stream == 1 else sys.stderr)
        self._written += len(text)
        if self._is_full:
            self._defer(self._report_backlog)

    def _report_backlog(self) -> None:
        is_full = self._queued - self._written > (FULL // 2 if self._is_full else FULL)
        if is_full != self._is_full:
            self._is_full = is_full
            self._send(messages.OutputBacklog(is_full))


def _print_error(pickled: bytes) -> None:
    error = errors.restore(loads(pickled))
    _write(f"Unhandled error (RAY_IGNORE_UNHANDLED_ERRORS=1 hides these): {error}\n", sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    with suppress(Exception):  # The program may have closed the stream, or put anything in its place.
        if stream is sys.__stdout__ or stream is sys.__stderr__:
            # A thread that is stuck inside one of these keeps its lock, and Python then aborts at exit.
            stream.flush()
            with open(stream.fileno(), "wb", closefd=False) as own:
                own.write(text.encode(stream.encoding, "backslashreplace"))
            return
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(text.encode("ascii", "backslashreplace").decode())
        stream.flush()
