"""The rows of `aliquot list` and `util.state`, and the workers' output."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from aliquot._observe.calls import MOST_CALLS, task_rows
from aliquot._observe.observer import Observer, warn_of_silence
from aliquot._observe.status import as_lists
from aliquot._spelling import hint
from aliquot._wire import jobs, queries
from aliquot._wire.specs import Printout

MOST_ROWS = MOST_CALLS
FOLLOW_SECONDS = 0.2

Row = dict[str, Any]
Filter = tuple[str, str, object]


class Listing(NamedTuple):
    read: Callable[[Observer], Sequence[Row]]
    fields: str  # Those that a filter may name.


def _tasks(observer: Observer) -> list[Row]:
    rows, silent = task_rows(observer)
    warn_of_silence(silent)
    return rows


LISTINGS = {
    "actors": Listing(
        lambda observer: observer.ask(queries.ActorRows(dead_too=True)),
        "actor_id class_name name state namespace ray_namespace job_id is_detached num_restarts pid node_id "
        "placement_group_id",
    ),
    "tasks": Listing(
        _tasks, "task_id name func_or_class_name state type attempt_number actor_id job_id node_id worker_pid"
    ),
    "groups": Listing(
        lambda observer: observer.ask(queries.GroupRows(dead_too=True)),
        "placement_group_id name state strategy creator_job_id is_detached",
    ),
    "nodes": Listing(
        lambda observer: observer.ask(queries.NodeRows()), "node_id node_name node_ip is_head_node state"
    ),
    "objects": Listing(
        lambda observer: observer.ask(queries.ObjectRows(most=MOST_ROWS)),
        "object_id state object_size holders pins",
    ),
    "jobs": Listing(
        lambda observer: [job.model_dump() for job in jobs.read_all(observer.ask)],
        "job_id submission_id type status entrypoint driver_node_id",
    ),
    "workers": Listing(
        lambda observer: observer.ask(queries.WorkerRows()),
        "worker_id is_alive worker_type pid node_id ip job_id actor_id",
    ),
}


def list_rows(observer: Observer, kind: str, filters: Iterable[Filter], limit: int) -> tuple[list[Row], int]:
    """The first `limit` rows that pass every filter, and how many do."""
    if isinstance(limit, bool) or not isinstance(limit, int) or limit < 1:
        raise ValueError(f"limit is {limit!r}, but must be a whole number from 1 up.")
    tests = [_test_for(kind, each) for each in filters]
    rows = [row for row in LISTINGS[kind].read(observer) if all(test(row) for test in tests)]
    return as_lists(rows[:limit]), len(rows)


def output_lines(
    observer: Observer, is_wanted: Callable[[Printout], bool], tail: int, follow: bool
) -> Iterator[tuple[Printout, str]]:
    """The last `tail` lines that are kept, or all for -1; with `follow`, later ones too, without end."""
    for printouts in new_printouts(observer):
        lines = [(printout, line) for printout in printouts if is_wanted(printout) for line in printout.lines]
        yield from lines if tail < 0 else lines[max(len(lines) - tail, 0) :]
        if not follow:
            return
        tail = -1


def new_printouts(observer: Observer) -> Iterator[list[Printout]]:
    """All that is kept, and from then on what has been added, a few times a second."""
    seen = 0
    while True:
        printouts = [Printout(*fields) for fields in observer.ask(queries.OutputSince(after=seen))]
        seen = printouts[-1].number if printouts else seen
        yield printouts
        time.sleep(FOLLOW_SECONDS)


def parse_id(text: object, what: str) -> int:
    try:
        id = int(text, 16)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        id = -1
    if not 0 <= id < 1 << 64:
        raise ValueError(f"{what} is {text!r}, but an id is a string of 16 hexadecimal digits.")
    return id


def _test_for(kind: str, given: Filter) -> Callable[[Row], bool]:
    if not isinstance(given, tuple | list) or len(given) != 3 or given[1] not in ("=", "!="):
        raise ValueError(
            f"A filter is (field, '=' or '!=', value), as in ('state', '=', 'ALIVE'), not {given!r}."
        )
    (field, relation, value), fields = given, LISTINGS[kind].fields.split()
    if field not in fields:
        raise ValueError(f"{kind.capitalize()} cannot be filtered by {field!r}. {hint(str(field), fields)}")
    return lambda row: (str(row[field]).lower() == str(value).lower()) == (relation == "=")
