"""The thread that reads, and runs timers and chores, while the program's own threads are busy elsewhere."""

import heapq
import itertools
import sys
import threading
import time
from collections.abc import Callable

from aliquot._core import Poller


class Background:
    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._thread = threading.Thread(target=self._run, name="aliquot-io", daemon=True)
        self.run_chores = poller.run_chores

    def start(self) -> None:
        self._poller.run_timers = self._run_what_is_due
        self._thread.start()

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> None:
        """Both this and the callback run under the lock."""
        timer = (time.monotonic() + seconds, next(self._order), callback)
        heapq.heappush(self._timers, timer)
        if self._timers[0] is timer:
            self._poller.wake_background()

    def _run(self) -> None:
        poller, timers = self._poller, self._timers
        while not poller.closed:
            try:
                poller.wait_in_background(max(0.0, timers[0][0] - time.monotonic()) if timers else -1)
                self._run_what_is_due()
            except Exception:  # Without this thread, calls would hang in silence.
                sys.excepthook(*sys.exc_info())
                poller.wake_background()

    def _run_what_is_due(self) -> None:
        poller, timers = self._poller, self._timers
        if poller.has_chores or (timers and timers[0][0] <= time.monotonic()):
            with poller.lock:
                poller.run_chores()
                while timers and timers[0][0] <= time.monotonic():
                    heapq.heappop(timers)[2]()
                poller.flush()
