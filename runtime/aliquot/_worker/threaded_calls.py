"""One concurrency group of a threaded actor."""

from __future__ import annotations

import queue
import threading

from aliquot._client import current
from aliquot._core import Received
from aliquot._worker.worker import Worker


class ThreadGroup:
    """Starts a thread only when a call finds all the others busy."""

    def __init__(self, worker: Worker, name: str, size: int) -> None:
        self._worker, self._name = worker, f"aliquot-{name or 'default'}"
        self._calls: queue.SimpleQueue[Received] = queue.SimpleQueue()
        self._unstarted = size
        self._free = threading.Semaphore(0)

    def accept(self, call: Received) -> None:
        self._calls.put(call)
        if self._unstarted and not self._free.acquire(blocking=False):
            self._unstarted -= 1
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def _serve(self) -> None:
        while True:
            call = self._calls.get()
            current.running_call.set(call)
            try:
                self._worker.run(call)
            except SystemExit as request:
                self._worker.exit_from_thread(request)
                return
            current.running_call.set(None)
            del call
            if self._unstarted:
                self._free.release()
