"""Recent and unfinished calls, from the workers' boards, the controller's history and the callers."""

from __future__ import annotations

import heapq
from collections import Counter
from typing import Any, NamedTuple

from aliquot._client.state.call_status import Status
from aliquot._core import from_units
from aliquot._observe import recording
from aliquot._observe.observer import Observer
from aliquot._wire import queries
from aliquot._wire.calls import CallRecord
from aliquot._wire.specs import WorkerFacts

MOST_CALLS = 20_000
Row = dict[str, Any]


class Run(NamedTuple):
    """One attempt at a call."""

    call: CallRecord
    worker: WorkerFacts

    @property
    def state(self) -> str:
        return "RUNNING" if self.call.end is None else "FAILED" if self.call.failed else "FINISHED"


class History(NamedTuple):
    runs: list[Run]  # The newest, oldest first.
    spans: list[tuple[WorkerFacts, recording.Span]]
    silent_nodes: list[str]  # Those that did not answer, whose living workers' runs are missing.


def read_history(observer: Observer) -> History:
    recording.flush()
    nodes = observer.ask(queries.NodesAndCallers())["nodes"]
    # Agents first: a worker that one of them tells of is then sure to be known to the controller.
    boards = observer.inquire(dict.fromkeys(nodes, queries.RecentCalls(max(MOST_CALLS // len(nodes), 1000))))
    history = observer.ask(queries.CallHistory())
    living = {facts[0]: WorkerFacts(*facts) for facts in history["living"]}
    runs = [
        Run(CallRecord(*call), living[worker])
        for board in boards.values()
        for worker, call in board or ()
        if worker in living
    ]
    for facts, calls in history["ended"]:
        worker = WorkerFacts(*facts)
        runs += [Run(CallRecord(*call), worker) for call in calls]
    newest = heapq.nlargest(MOST_CALLS, runs, key=lambda run: run.call.end or float("inf"))
    return History(
        sorted(newest, key=lambda run: run.call.start),
        [(WorkerFacts(*facts), span) for facts, span in history["spans"]],
        [node for node in nodes if node not in boards],
    )


def task_rows(observer: Observer) -> tuple[list[Row], int]:
    """Running calls, waiting ones, then the newest finished; and how many sources were silent."""
    callers = observer.ask(queries.NodesAndCallers())["callers"]
    # Callers first: a call that ends meanwhile is then on a board, and not missing from both.
    unfinished = observer.inquire(dict.fromkeys(callers, queries.UnfinishedCalls(MOST_CALLS)))
    runs, _, silent_nodes = read_history(observer)
    attempts: Counter[int] = Counter()
    rows = []
    for run in runs:
        rows.append(_run_row(run, attempts[run.call.id]))
        attempts[run.call.id] += 1
    begun = {run.call.id for run in runs if run.state != "FAILED"}
    waiting = [
        _waiting_row(call, callers[caller], attempts[call["id"]])
        for caller, calls in unfinished.items()
        for call in calls or ()
        if call["id"] not in begun
    ]
    running = [row for row in rows if row["state"] == "RUNNING"]
    ended = [row for row in reversed(rows) if row["state"] != "RUNNING"]
    return running + waiting + ended, len(callers) - len(unfinished) + len(silent_nodes)


def _run_row(run: Run, attempt: int) -> Row:
    call, worker = run
    return _row(call.id, call.name, run.state, worker.actor, worker.job, attempt) | {
        "node_id": worker.node,
        "worker_pid": worker.pid,
        "gpus": {id: from_units(share) for id, share in worker.gpus},
        "start_time_ms": call.start * 1000,
        "end_time_ms": call.end and call.end * 1000,
    }


def _waiting_row(call: Status, job: int, attempt: int) -> Row:
    state = "SUBMITTED_TO_WORKER" if call["worker"] else "PENDING_NODE_ASSIGNMENT"
    row = _row(
        call["id"],
        call["name"],
        "PENDING_ARGS_AVAIL" if call["unready"] else state,
        call["actor"],
        job,
        attempt,
    )
    return row | {"node_id": None, "worker_pid": None, "gpus": {}, "start_time_ms": None, "end_time_ms": None}


def _row(id: int, name: str, state: str, actor: int, job: int, attempt: int) -> Row:
    return {
        "task_id": f"{id:016x}",
        "name": name,
        "func_or_class_name": name,
        "state": state,
        "type": "NORMAL_TASK" if not actor else "ACTOR_CREATION_TASK" if id == actor else "ACTOR_TASK",
        "attempt_number": attempt,
        "actor_id": f"{actor:016x}" if actor else None,
        "job_id": f"{job:08x}",
    }
