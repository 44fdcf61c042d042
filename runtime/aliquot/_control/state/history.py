"""What processes leave behind: their last calls, output and rows. All are bounded; the oldest goes first."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from aliquot._control.state.deaths import Deaths
from aliquot._control.state.gpu_history import GpuHistory
from aliquot._control.state.records import Client, Worker
from aliquot._core import Ledger, decode_message, encode_message
from aliquot._wire import messages
from aliquot._wire.specs import Printout, WorkerFacts

MOST_CALLS = 20_000
MOST_SPANS = 20_000
MOST_ENDED = 1000  # Of processes, and of jobs.
MOST_OUTPUT = 4 << 20  # Characters, with OVERHEAD for each line.
OVERHEAD = 64
LONGEST_LINE = 10_000

Row = dict[str, Any]


def facts_of(ledger: Ledger, client: Client) -> WorkerFacts:
    node = client.node.spec
    shares: dict[str, int] = {}
    for grant in client.grants if isinstance(client, Worker) else ():
        for device, share in ledger.grant_devices(grant):
            id = node.devices[device][0]
            shares[id] = shares.get(id, 0) + share
    gpus = tuple(shares.items())
    return WorkerFacts(
        client.id, client.pid, node.id, node.hostname, client.job.public_id, _actor(client), gpus
    )


def is_listed(client: Client) -> bool:
    return not client.job.spec.observer


def is_listed_driver(client: Client) -> bool:
    return is_listed(client) and not isinstance(client, Worker)


def process_row(client: Client) -> Row:
    actor = _actor(client)
    return {
        "worker_id": f"{client.id:016x}",
        "is_alive": not client.gone,
        "worker_type": "WORKER" if isinstance(client, Worker) else "DRIVER",
        "pid": client.pid,
        "node_id": client.node.spec.id,
        "ip": client.node.spec.host,
        "job_id": f"{client.job.public_id:08x}",
        "actor_id": f"{actor:016x}" if actor else None,
        "exit_detail": None,
        "start_time_ms": int(client.started_at * 1000),
        "end_time_ms": None,
    }


def job_row(driver: Client) -> Row:
    spec = driver.job.spec
    return {
        "job_id": f"{driver.job.public_id:08x}",
        "status": "SUCCEEDED" if driver.gone else "RUNNING",  # As in Ray: a driver's exit code is not known.
        "namespace": spec.namespace,
        "entrypoint": spec.entrypoint,
        "metadata": dict(spec.metadata),
        "node_id": driver.node.spec.id,
        "ip": driver.node.spec.host,
        "driver_pid": driver.pid or None,
        "start_time_ms": int(driver.started_at * 1000),
        "end_time_ms": None,
    }


class History:
    def __init__(self) -> None:
        # Each worker's calls and their number. Packed, they take a quarter of the memory.
        self._calls: deque[tuple[WorkerFacts, bytes, int]] = deque()
        self.output: deque[Printout] = deque()
        self.spans: deque[tuple[WorkerFacts, Any]] = deque(maxlen=MOST_SPANS)
        self.processes: deque[Row] = deque(maxlen=MOST_ENDED)
        self.jobs: deque[Row] = deque(maxlen=MOST_ENDED)
        self.deaths, self.gpus = Deaths(), GpuHistory()
        self.began_at = 0.0  # The time of day at which this head started.
        self.printouts = 0
        self._call_count = self._output_size = 0

    def add_ended(self, client: Client, time_of_day: float, fate: str) -> None:
        end = {"end_time_ms": int(time_of_day * 1000)}
        if is_listed(client):
            self.processes.append(process_row(client) | end | {"exit_detail": f"The process {fate}."})
        if is_listed_driver(client):
            self.jobs.append(job_row(client) | end)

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
        self.output.append(Printout(self.printouts, *origin, printed.stream, lines, worker.job.public_id))
        self.deaths.note_output(worker.id, printed.stream, lines)
        self._output_size += _size(lines)
        while self._output_size > MOST_OUTPUT and len(self.output) > 1:
            self._output_size -= _size(self.output.popleft().lines)


def _actor(client: Client) -> int:
    return client.actor.spec.id if isinstance(client, Worker) and client.actor else 0


def _size(lines: tuple[str, ...]) -> int:
    return sum(map(len, lines)) + OVERHEAD * len(lines)
