"""Recent calls in the Trace Event Format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aliquot._core import from_units
from aliquot._observe.calls import Run
from aliquot._wording import node_names

Event = dict[str, Any]


class _Track(NamedTuple):
    node: str
    without_gpu: bool
    position: tuple[int, str]  # Puts GPU 2 before GPU 10.


def trace_events(runs: Sequence[Run]) -> list[Event]:
    """Each GPU is a process of the trace, and so is the rest of each node's work. `runs` are oldest first."""
    names = node_names({run.worker.node: run.worker.hostname for run in runs})
    tracks: dict[_Track, list[Run]] = defaultdict(list)
    for run in runs:
        for gpu in [id for id, _ in run.worker.gpus] or [""]:
            tracks[_Track(names[run.worker.node], not gpu, (len(gpu), gpu))].append(run)
    events, now, threads = [], time.time(), len(tracks)
    for pid, (track, its_runs) in enumerate(sorted(tracks.items()), start=1):
        gpu = track.position[1]
        # Perfetto appends the pid, so a title must not end in a number.
        title = f"GPU {gpu} ({track.node})" if gpu else f"CPU ({track.node})"
        events.append(_label("process_name", pid, pid, name=title))
        events.append(_label("process_sort_index", pid, pid, sort_index=pid))
        for name, row in _rows(its_runs, now, by_worker=not gpu):
            threads += 1
            events.append(_label("thread_name", pid, threads, name=name))
            events += [_slice(run, now) | {"pid": pid, "tid": threads} for run in row]
    return events


def _rows(runs: list[Run], now: float, by_worker: bool) -> Iterator[tuple[str, list[Run]]]:
    """Slices on one row must not overlap, while a GPU's holders, and an async actor's calls, do."""
    rows: dict[int, list[list[Run]]] = defaultdict(list)
    for run in runs:
        choices, start = rows[run.worker.id if by_worker else 0], _span(run, now)[0]
        free = next((row for row in choices if _span(row[-1], now)[1] <= start), None)
        if free is None:
            choices.append([run])
        else:
            free.append(run)
    for choices in rows.values():
        for number, row in enumerate(choices, start=1):
            yield f"worker (pid {row[0].worker.pid})" if by_worker else f"calls (row {number})", row


def _span(run: Run, now: float) -> tuple[int, int]:
    """In microseconds."""
    start = int(run.call.start * 1e6)
    return start, max(start, int((run.call.end or now) * 1e6))


def _slice(run: Run, now: float) -> Event:
    (call, worker), (start, end) = run, _span(run, now)
    details = {
        "task_id": f"{call.id:016x}",
        "state": run.state,
        "worker_pid": worker.pid,
        "gpus": {id: from_units(share) for id, share in worker.gpus},
    }
    category = "actor" if worker.actor else "task"
    return {"ph": "X", "name": call.name, "cat": category, "ts": start, "dur": end - start, "args": details}


def _label(what: str, pid: int, tid: int, **details: object) -> Event:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": details}
