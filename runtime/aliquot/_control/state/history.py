"""What workers leave behind: their last calls and their output. Both are bounded; the oldest goes first."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from aliquot._control.state.records import Worker
from aliquot._core import Ledger, decode_message, encode_message
from aliquot._wire import messages
from aliquot._wire.specs import Printout, WorkerFacts

MOST_CALLS = 20_000
MOST_OUTPUT = 4 << 20  # Characters, with OVERHEAD for each line.
OVERHEAD = 64
LONGEST_LINE = 10_000


def facts_of(ledger: Ledger, worker: Worker) -> WorkerFacts:
    node = worker.node.spec
    shares: dict[str, int] = {}
    for grant in worker.grants:
        for device, share in ledger.grant_devices(grant):
            id = node.devices[device][0]
            shares[id] = shares.get(id, 0) + share
    gpus = tuple(shares.items())
    return WorkerFacts(
        worker.id, worker.pid, node.id, node.hostname, worker.job.public_id, _actor(worker), gpus
    )


class History:
    def __init__(self) -> None:
        # Each worker's calls and their number. Packed, they take a quarter of the memory.
        self._calls: deque[tuple[WorkerFacts, bytes, int]] = deque()
        self.output: deque[Printout] = deque()
        self.printouts = 0
        self._call_count = self._output_size = 0

    def add_calls(self, ledger: Ledger, worker: Worker, calls: Sequence[Any]) -> None:
        if not calls:
            return
        self._calls.append((facts_of(ledger, worker), encode_message(calls), len(calls)))
        self._call_count += len(calls)
        while self._call_count > MOST_CALLS:
            self._call_count -= self._calls.popleft()[2]

    def calls(self) -> list[tuple[WorkerFacts, Sequence[Any]]]:
        return [(facts, decode_message(packed)) for facts, packed, _ in self._calls]

    def add_output(self, worker: Worker, printed: messages.Printed) -> None:
        lines = printed.lines
        if max(map(len, lines), default=0) > LONGEST_LINE:
            lines = tuple(line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]}…" for line in lines)
        self.printouts += 1
        origin = worker.label, printed.pid, worker.node.spec.id, _actor(worker)
        self.output.append(Printout(self.printouts, *origin, printed.stream, lines))
        self._output_size += _size(lines)
        while self._output_size > MOST_OUTPUT and len(self.output) > 1:
            self._output_size -= _size(self.output.popleft().lines)


def _actor(worker: Worker) -> int:
    return worker.actor.spec.id if worker.actor else 0


def _size(lines: tuple[str, ...]) -> int:
    return sum(map(len, lines)) + OVERHEAD * len(lines)
