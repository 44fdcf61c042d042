"""The Python stacks of a worker's threads: taken by the worker itself, or else from outside by its agent."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

from aliquot._client.client import Client
from aliquot._observe.observer import Observer
from aliquot._wire import messages, queries

MOST_FRAMES = 100  # The innermost ones.
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(threading.__file__) + os.sep

Row = dict[str, Any]
Frame = tuple[str, int | None, str, str | None]  # File, line number, function and the line's text.
Thread = tuple[str, list[Frame]]  # Its name, and its frames from the outermost in.


def answer(client: Client, inquiry: messages.Inquiry) -> None:
    """Call under the lock. Reading source files can block, so that is left to a thread."""

    def take_and_send() -> None:
        threads = _of_other_threads()
        with client.lock:
            client.send(messages.Finding(inquiry.asker, inquiry.reply, threads))

    with suppress(RuntimeError):  # Python is exiting, or has no room for a thread.
        threading.Thread(target=take_and_send, name="aliquot-stacks", daemon=True).start()


def of_worker(observer: Observer, worker: int) -> Row:
    """`threads`, without those that only the runtime uses; or `trouble`, which says why there are none."""
    question = queries.Stacks(worker)
    threads = observer.inquire({worker: question}).get(worker)
    if threads is None and (place := observer.ask(queries.DescribeWorker(worker))):
        threads = observer.inquire({place["node"]: question}).get(place["node"], "Its node does not answer.")
    if not isinstance(threads, tuple):
        return {"threads": [], "trouble": threads or "It has no process."}
    rows = [{"name": name, "frames": [_frame_row(*frame) for frame in frames]} for name, frames in threads]
    rows.sort(key=lambda row: row["name"] != "MainThread")
    used = [row for row in rows if any(frame["origin"] == "program" for frame in row["frames"])]
    return {"threads": used or rows[:1], "trouble": None}


def _of_other_threads() -> list[Thread]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return [
        (
            _encodable(names.get(ident, f"Thread {ident}")),
            [
                (_encodable(each.filename), each.lineno, each.name, each.line)
                for each in traceback.extract_stack(frame, MOST_FRAMES)
            ],
        )
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    ]


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _frame_row(file: str, line: int | None, function: str, text: str | None) -> Row:
    is_standard = file.startswith("<frozen") or (
        file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
    )
    is_ours = file.startswith(_PACKAGE_FOLDER) or f"site-packages{os.sep}aliquot{os.sep}" in file
    origin = "aliquot" if is_ours else "python" if is_standard else "program"
    return {"file": file, "line": line, "function": function, "text": text, "origin": origin}
