"""Recent calls and spans in the Trace Event Format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from aliquot._core import from_units
from aliquot._observe.calls import History, Run
from aliquot._wire.specs import WorkerFacts
from aliquot._wording import node_names

Event = dict[str, Any]

_GPU, _CPU, _SPANS = range(3)  # The kinds of track, in the order that a node shows them.


class _Track(NamedTuple):
    node: str
    kind: int
    gpu: tuple[int, str] = (0, "")  # The length of its id comes first, to put GPU 2 before GPU 10.


class _Slice(NamedTuple):
    name: str
    category: str
    start: int  # In microseconds, as is `end`.
    end: int
    worker: WorkerFacts
    details: dict[str, Any]


def trace_events(history: History) -> list[Event]:
    """Each GPU is a process of the trace, and so are the rest of each node's calls, and its spans."""
    tracks = _tracks(history)
    events, threads = [], len(tracks)
    for pid, track in enumerate(sorted(tracks), start=1):
        gpu = track.gpu[1]
        # Perfetto appends the pid, so a title must not end in a number.
        title = {_GPU: f"GPU {gpu}", _CPU: "CPU", _SPANS: "Spans"}[track.kind] + f" ({track.node})"
        events.append(_label("process_name", pid, pid, name=title))
        events.append(_label("process_sort_index", pid, pid, sort_index=pid))
        for name, row in _rows(tracks[track], by_worker=not gpu):
            threads += 1
            events.append(_label("thread_name", pid, threads, name=name))
            events += [_event(each, pid, threads) for each in row]
    return events


def _tracks(history: History) -> dict[_Track, list[_Slice]]:
    workers = [*(run.worker for run in history.runs), *(worker for worker, _ in history.spans)]
    names, now = node_names({worker.node: worker.hostname for worker in workers}), time.time()
    tracks: dict[_Track, list[_Slice]] = defaultdict(list)
    for run in history.runs:
        node, gpus = names[run.worker.node], [(len(id), id) for id, _ in run.worker.gpus]
        for track in [_Track(node, _GPU, gpu) for gpu in gpus] or [_Track(node, _CPU)]:
            tracks[track].append(_slice_of(run, now))
    for worker, (name, start, end, details) in history.spans:
        track = _Track(names[worker.node], _SPANS)
        tracks[track].append(_Slice(name, "span", *_microseconds(start, end), worker, details))
    return tracks


def _rows(slices: list[_Slice], by_worker: bool) -> Iterator[tuple[str, list[_Slice]]]:
    """Slices on one row must not overlap, while a GPU's holders, and an async actor's calls, do."""
    rows: dict[int, list[list[_Slice]]] = defaultdict(list)
    for each in sorted(slices, key=lambda each: each.start):
        choices = rows[each.worker.id if by_worker else 0]
        free = next((row for row in choices if row[-1].end <= each.start), None)
        if free is None:
            choices.append([each])
        else:
            free.append(each)
    for choices in rows.values():
        for number, row in enumerate(choices, start=1):
            process = f"worker (pid {pid})" if (pid := row[0].worker.pid) else "driver"
            yield process if by_worker else f"calls (row {number})", row


def _microseconds(start: float, end: float) -> tuple[int, int]:
    return int(start * 1e6), int(max(start, end) * 1e6)


def _slice_of(run: Run, now: float) -> _Slice:
    call, worker = run
    details = {
        "task_id": f"{call.id:016x}",
        "state": run.state,
        "worker_pid": worker.pid,
        "gpus": {id: from_units(share) for id, share in worker.gpus},
    }
    category = "actor" if worker.actor else "task"
    return _Slice(call.name, category, *_microseconds(call.start, call.end or now), worker, details)


def _event(each: _Slice, pid: int, tid: int) -> Event:
    when = {"ts": each.start, "dur": each.end - each.start}
    return {
        "ph": "X",
        "name": each.name,
        "cat": each.category,
        **when,
        "args": each.details,
        "pid": pid,
        "tid": tid,
    }


def _label(what: str, pid: int, tid: int, **details: object) -> Event:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": details}
