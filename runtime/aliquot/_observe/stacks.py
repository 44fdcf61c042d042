"""The Python stacks of a worker's threads: taken by the worker itself, or else from outside by its agent."""

from __future__ import annotations

import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any

from aliquot._client.client import Client
from aliquot._observe.observer import Observer
from aliquot._wire import messages, queries

MOST_FRAMES = 100  # The innermost ones.
MOST_COROUTINES = 1000
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ALIQUOT_FILE = r"-packages/(aliquot|uvloop)/|^_core/|^uvloop/"
_PYTHON_FILE = r"/lib(64)?/python3[.\d]*t?/(?!(site|dist)-packages/)|^<frozen |^<string>$"
_READ_FROM_OUTSIDE = (
    "Its process does not answer: it is stopped, or in a long call that holds the GIL. "
    "It was read from outside, which shows no coroutine that awaits something."
)

Row = dict[str, Any]
Frame = tuple[str, int | None, str, str | None]  # File, line number, function and the line's text.
Thread = tuple[str, list[Frame]]  # Its name, and its frames from the outermost in.


def answer(client: Client, inquiry: messages.Inquiry, event_loops: Sequence[Any]) -> None:
    """Call under the lock. Reading source files can block, so that is left to a thread."""

    def take_and_send() -> None:
        threads = [*_of_other_threads(), *_of_coroutines(event_loops)]
        with client.lock:
            client.send(messages.Finding(inquiry.asker, inquiry.reply, threads))

    with suppress(RuntimeError):  # Python is exiting, or has no room for a thread.
        threading.Thread(target=take_and_send, name="aliquot-stacks", daemon=True).start()


def of_worker(observer: Observer, worker: int) -> Row:
    """`threads` are those in the program's code, each stack once. `trouble` says why some may be missing."""
    question = queries.Stacks(worker)
    threads = observer.inquire({worker: question}).get(worker)
    trouble = _READ_FROM_OUTSIDE if threads is None else None
    if threads is None and (place := observer.ask(queries.DescribeWorker(worker))):
        threads = observer.inquire({place["node"]: question}).get(place["node"], "Its node does not answer.")
    if not isinstance(threads, tuple):
        return {"threads": [], "trouble": threads or "It has no process."}
    alike: dict[tuple[Frame, ...], list[str]] = {}
    for name, frames in sorted(threads, key=lambda thread: thread[0] != "MainThread"):
        if shown := _of_the_program(frames):
            alike.setdefault(shown, []).append(name)
    rows = [
        {"name": names[0], "count": len(names), "frames": [_frame_row(*frame) for frame in frames]}
        for frames, names in alike.items()
    ]
    return {"threads": rows, "trouble": trouble}


def _of_the_program(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """From where the runtime called the program, to where the program called the runtime, if it did."""
    origins = [_origin(frame[0]) for frame in frames]
    own = [position for position, origin in enumerate(origins) if origin == "program"]
    if not own:
        return ()
    return frames[own[0] : [*origins, "aliquot"].index("aliquot", own[-1]) + 1]


def _of_other_threads() -> Iterator[Thread]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        if ident != threading.get_ident():
            inner_first = list(islice(traceback.walk_stack(frame), MOST_FRAMES))
            yield _thread(names.get(ident, f"Thread {ident}"), reversed(inner_first))


def _of_coroutines(event_loops: Sequence[Any]) -> Iterator[Thread]:
    """One that awaits something is on no thread's stack."""
    for loop in event_loops:
        for task in islice(sys.modules["asyncio"].all_tasks(loop), MOST_COROUTINES):
            frames, awaiting = [], task.get_coro()
            while (frame := getattr(awaiting, "cr_frame", None)) and not awaiting.cr_running:
                frames.append((frame, frame.f_lineno))
                awaiting = awaiting.cr_await
            yield _thread("Coroutine", frames[-MOST_FRAMES:])


def _thread(name: str, frames: Iterable[tuple[FrameType, int]]) -> Thread:
    summaries = traceback.StackSummary.extract(frames)
    return _encodable(name), [(_encodable(s.filename), s.lineno, s.name, s.line) for s in summaries]


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _frame_row(file: str, line: int | None, function: str, text: str | None) -> Row:
    return {"file": file, "line": line, "function": function, "text": text, "origin": _origin(file)}


def _origin(file: str) -> str:
    """The worker may have another Python, and another copy of aliquot, than this process."""
    if re.search(_ALIQUOT_FILE, file) or file.startswith(_PACKAGE_FOLDER):
        return "aliquot"
    return "python" if re.search(_PYTHON_FILE, file) else "program"
