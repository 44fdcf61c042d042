"""One concurrency group of a threaded actor."""

from __future__ import annotations

import queue
import threading

from aliquot._client import current
from aliquot._core import Received
from aliquot._wire.payloads import failure
from aliquot._worker.worker import Worker


class ThreadGroup:
    """Starts a thread only when a call finds all the others busy."""

    def __init__(self, worker: Worker, name: str, size: int) -> None:
        self._worker, self._name = worker, f"aliquot-{name or 'default'}"
        self._calls: queue.SimpleQueue[Received] = queue.SimpleQueue()
        self._unstarted = size
        self._free = threading.Semaphore(0)

    def accept(self, arrived: list[Received]) -> None:
        for call in arrived:
            self._enqueue(call)

    def _enqueue(self, call: Received) -> None:
        if self._unstarted and not self._free.acquire(blocking=False):
            try:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            except RuntimeError as error:
                text = f"The call did not run: {error}. Lower max_concurrency, or raise `ulimit -u`."
                self._worker.refuse(call, failure("RaySystemError", text))
                return
            self._unstarted -= 1
        self._calls.put(call)

    def _serve(self) -> None:
        while True:
            call = self._calls.get()
            if self._worker.preemption_deadline is not None:
                return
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
