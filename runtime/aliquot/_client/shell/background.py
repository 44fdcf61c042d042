"""The thread that reads, and runs timers, while the program's own threads are busy elsewhere."""

import heapq
import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from aliquot._core import Poller


class Background:
    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._chores: deque[Callable[[], object]] = deque()
        self._rung = False
        self._thread = threading.Thread(target=self._run, name="aliquot-io", daemon=True)
        self.stopped = False

    def start(self) -> None:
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

    def defer(self, chore: Callable[[], object]) -> None:
        """Run a chore soon, under the lock. Safe in `__del__`: this takes no lock."""
        if self.stopped:
            return
        self._chores.append(chore)
        if not self._rung:
            self._rung = True
            self._poller.wake_background()

    def run_chores(self) -> None:
        """Call under the lock."""
        self._rung = False
        while self._chores:
            self._chores.popleft()()

    def _run(self) -> None:
        poller, timers = self._poller, self._timers
        while not poller.closed:
            try:
                poller.wait_in_background(max(0.0, timers[0][0] - time.monotonic()) if timers else -1)
                if self._rung or (timers and timers[0][0] <= time.monotonic()):
                    with poller.lock:
                        self.run_chores()
                        while timers and timers[0][0] <= time.monotonic():
                            heapq.heappop(timers)[2]()
                    poller.flush()
            except Exception:  # Without this thread, calls would hang in silence.
                sys.excepthook(*sys.exc_info())
