"""Where the runtime runs code of the program's, which may block, raise or call the runtime."""

from __future__ import annotations

import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress


class SideThread:
    """Runs jobs in order. The thread starts with the first, so a program that has none pays nothing."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._finished = 0

    def submit(self, job: Callable[[], object]) -> None:
        """Call under the lock."""
        self._jobs.put(job)
        if self._thread is None:
            thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            with suppress(RuntimeError):  # Python is exiting, or has no room. A later call may do better.
                thread.start()
                self._thread = thread

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def close(self, patience: float) -> None:
        """Let the jobs finish, and wait for that unless one takes more than `patience` seconds."""
        self._jobs.put(None)
        thread, finished = self._thread, -1
        if thread is None:
            self._run()
        elif not self.is_current():
            while thread.is_alive() and finished < self._finished:
                finished = self._finished
                thread.join(patience)

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                job()
            except BaseException:
                sys.excepthook(*sys.exc_info())
            self._finished += 1
            del job
