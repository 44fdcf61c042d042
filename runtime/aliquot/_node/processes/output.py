"""Turns what workers write to stdout and stderr into whole lines, with bounded memory."""

from __future__ import annotations

import asyncio
import codecs
import fcntl
import os
import select
import time
from collections.abc import Callable

LONGEST_LINE = 8 << 20  # Characters. A longer line is delivered in pieces.
_TAIL_BYTES = 4096
_TAIL_LINES = 20
_READ_SIZE = 65536
_REDRAW_PAUSE = 1.0
UNFINISHED_SECONDS = 1.0  # A line that has had no end for this long is shown as it is.
_LONG_LINE = 4096  # While a line of this length still grows, it is taken to be on its way.

_Decoder = codecs.getincrementaldecoder("utf-8")


class LineSplitter:
    """Splits a byte stream into lines. Of a line redrawn with \\r it keeps what a terminal would show."""

    def __init__(self) -> None:
        self._decoder = _Decoder("backslashreplace")
        self._pieces: list[str] = []
        self._length = 0
        self._next_redraw = 0.0
        self._shown_early = False
        self.waiting_since: float | None = None  # When the unfinished line began, if there is one.

    def feed(self, data: bytes, now: float) -> list[str]:
        text = self._decoder.decode(data)
        *lines, rest = text.split("\n")
        if lines:
            lines[0] = self._take() + lines[0]
            if "\r" in text or "\r" in lines[0]:
                lines = [_last_drawn(line) for line in lines]
            if self._shown_early and not lines[0]:  # Only the end of a line that has been shown.
                del lines[0]
            self._shown_early = False
        if rest:
            redrawn = "\r" in rest or (bool(self._pieces) and self._pieces[-1].endswith("\r"))
            self._keep(rest)
            if redrawn:
                lines += self._drop_overdrawn(now)
            if self._length > LONGEST_LINE:
                lines.append(self._take())
        if not self._length:
            self.waiting_since = None
        elif self.waiting_since is None or "\n" in text or lines or self._length > _LONG_LINE:
            self.waiting_since = now
        return lines

    def show_unfinished(self, now: float) -> list[str]:
        shown = _last_drawn(self._take())
        self._shown_early = self._shown_early or bool(shown)
        self.waiting_since, self._next_redraw = None, now + _REDRAW_PAUSE
        return [shown] if shown else []

    def finish(self) -> list[str]:
        rest = _last_drawn(self._take() + self._decoder.decode(b"", final=True))
        return [rest] if rest else []

    def _drop_overdrawn(self, now: float) -> list[str]:
        """Keep a progress bar's newest state, and show the one before it once in a while."""
        text = self._take()
        earlier, _, newest = text.rstrip("\r").rpartition("\r")
        self._keep(newest + "\r" if text.endswith("\r") else newest)
        if now < self._next_redraw or not (shown := _last_drawn(earlier)):
            return []
        self._next_redraw = now + _REDRAW_PAUSE
        return [shown]

    def _keep(self, text: str) -> None:
        if self._pieces and len(self._pieces[-1]) < 1024:  # Or a dot at a time would cost a string each.
            self._pieces[-1] += text
        else:
            self._pieces.append(text)
        self._length += len(text)

    def _take(self) -> str:
        text = "".join(self._pieces)
        self._pieces.clear()
        self._length = 0
        return text


def _last_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


class Stream:
    """The reading end of one pipe."""

    def __init__(self, fd: int, deliver: Callable[[list[str]], None]) -> None:
        self.fd = fd
        self._deliver = deliver
        self._splitter: LineSplitter | None = None  # Most workers never print.
        self._tail = b""
        self._timer: asyncio.TimerHandle | None = None

    def read(self, size: int) -> bool:
        """Deliver up to `size` bytes that are already there. Return False at the end of the stream."""
        try:
            data = os.read(self.fd, size)
        except BlockingIOError:
            return True
        if data:
            self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            self._splitter = self._splitter or LineSplitter()
            if lines := self._splitter.feed(data, time.monotonic()):
                self._deliver(lines)
            if self._timer is None:
                self._attend_to_unfinished()
        return bool(data)

    def read_all(self) -> bool:
        """One read empties a pipe, and unlike a loop it ends even if the writer does not."""
        return self.read(fcntl.fcntl(self.fd, fcntl.F_GETPIPE_SZ))

    def finish(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._splitter and (lines := self._splitter.finish()):
            self._deliver(lines)

    def tail(self) -> str:
        lines = self._tail.decode(errors="backslashreplace").rstrip().split("\n")
        return "\n".join(map(_last_drawn, lines[-_TAIL_LINES:]))

    def _attend_to_unfinished(self) -> None:
        self._timer, now = None, time.monotonic()
        if self._splitter is None or self._splitter.waiting_since is None:
            return
        left = self._splitter.waiting_since + UNFINISHED_SECONDS - now
        if left > 0 or self._has_unread():  # While reading is paused, the line's end may be in the pipe.
            pause = left if left > 0 else UNFINISHED_SECONDS
            self._timer = asyncio.get_running_loop().call_later(pause, self._attend_to_unfinished)
        elif lines := self._splitter.show_unfinished(now):
            self._deliver(lines)

    def _has_unread(self) -> bool:
        poller = select.poll()
        poller.register(self.fd, select.POLLIN)
        return any(events & select.POLLIN for _, events in poller.poll(0))


class Outputs:
    """All the pipes, behind one epoll set, so that pausing does not visit the quiet ones."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._epoll = select.epoll()
        self._watched: dict[int, Stream] = {}
        self._held: set[Stream] = set()
        self.resume()

    def open(self, fd: int, deliver: Callable[[list[str]], None]) -> Stream:
        os.set_blocking(fd, False)
        self._watch(stream := Stream(fd, deliver))
        return stream

    def finish(self, stream: Stream) -> None:
        """Deliver the rest, a partial line too, and close the pipe."""
        try:
            self._held.discard(stream)
            self._unwatch(stream)
            stream.read_all()
            stream.finish()
        except Exception as error:  # A failing listener must not cost a worker its exit report.
            self._loop.call_exception_handler({"message": "Delivering output failed", "exception": error})
        finally:
            os.close(stream.fd)

    def pause(self) -> None:
        if not self._epoll.closed:
            self._loop.remove_reader(self._epoll.fileno())

    def resume(self) -> None:
        if not self._epoll.closed:
            self._loop.add_reader(self._epoll.fileno(), self._read_some)

    def hold(self, stream: Stream, held: bool) -> None:
        """Pause or resume one pipe."""
        if held and self._watched.get(stream.fd) is stream:
            self._unwatch(stream)
            self._held.add(stream)
        elif not held and stream in self._held:
            self._held.remove(stream)
            self._watch(stream)

    def close(self) -> None:
        self.pause()
        self._epoll.close()

    def _read_some(self) -> None:
        # A few at a time, which epoll rotates: a flood then delays neither the loop nor a pause.
        for fd, _ in self._epoll.poll(0, 4):
            if (stream := self._watched.get(fd)) and not stream.read(_READ_SIZE):
                self._unwatch(stream)

    def _watch(self, stream: Stream) -> None:
        self._epoll.register(stream.fd, select.EPOLLIN)
        self._watched[stream.fd] = stream

    def _unwatch(self, stream: Stream) -> None:
        if self._watched.pop(stream.fd, None):
            self._epoll.unregister(stream.fd)
