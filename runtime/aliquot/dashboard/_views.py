"""What the page can ask for. Each view takes an observer and a request's parameters, and returns JSON."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aliquot._jobs.manager import JobManager, UnknownJob
from aliquot._observe import explanations, stacks
from aliquot._observe.listings import parse_id
from aliquot._observe.observer import Observer
from aliquot._observe.status import read_status
from aliquot._observe.waits import WaitFinder
from aliquot._wire import queries
from aliquot._wire.specs import Printout
from aliquot.dashboard import _jobs

MOST_ROWS = 200
MOST_LINES = 1000

Row = dict[str, Any]
Parameters = Mapping[str, str]


class View(NamedTuple):
    read: Callable[[Observer, Parameters], object]  # Raises ValueError for a parameter that is wrong.
    fresh_seconds: float = 1.0  # The least time between two readings.
    hurried: bool = False


def all_views(manager: JobManager | None) -> dict[str, View]:
    """`manager` has the logs of submitted jobs, which only the head's own server can read."""
    waits, one_at_a_time = WaitFinder(), threading.Lock()

    def look_for_waits(observer: Observer, given: Parameters) -> Row:
        with one_at_a_time:
            return waits.look(observer)

    def output(observer: Observer, given: Parameters) -> Row:
        if manager is None or "submission" not in given:
            return _workers_output(observer, given)
        try:
            return _jobs.log_since(manager, given["submission"], _number(given, "after"))
        except UnknownJob as error:
            raise ValueError(str(error)) from None

    return {
        "status": View(lambda observer, given: read_status(observer)),
        "waits": View(look_for_waits, hurried=True),
        "jobs": View(lambda observer, given: _jobs.job_rows(observer)),
        **{kind: View(_search_for(kind)) for kind in ("actors", "groups", "failures", "metrics")},
        "explanation": View(_explanation, hurried=True),
        "stacks": View(_stacks),
        "output": View(output),
        "gpus": View(_gpu_history, fresh_seconds=5.0),
    }


def _search_for(kind: str) -> Callable[[Observer, Parameters], Row]:
    def search(observer: Observer, given: Parameters) -> Row:
        query = queries.Search(
            kind,
            given.get("text", ""),
            skip=_number(given, "skip"),
            most=min(_number(given, "most") or MOST_ROWS, MOST_ROWS),
            jobs=_job_ids(given),
            node=given.get("node", ""),
            group=_id(given, "group"),
            id=_id(given, "id"),
        )
        return observer.ask(query)

    return search


def _explanation(observer: Observer, given: Parameters) -> Row:
    return explanations.trace(observer, _id(given, "id"))._asdict()


def _stacks(observer: Observer, given: Parameters) -> Row:
    found = observer.ask(queries.Identify(_id(given, "id"), running={})) or {}
    taken_at = observer.ask(queries.Vitals())["now"]
    return stacks.of_worker(observer, found.get("worker", 0)) | {"taken_at": taken_at}


def _workers_output(observer: Observer, given: Parameters) -> Row:
    bounds = _job_ids(given), given.get("node", ""), _id(given, "actor")
    found = observer.ask(queries.FindOutput(_number(given, "after"), MOST_LINES, *bounds))
    lines = [
        {
            "key": f"{each.number}.{position}",
            "text": text,
            "source": f"{each.label} pid={each.pid}",
            "is_error": each.stream == 2,
        }
        for each in (Printout(*fields) for fields in found["printouts"])
        for position, text in enumerate(each.lines)
    ]
    return {"lines": lines, "cursor": found["cursor"], "is_cut": found["is_cut"]}


def _gpu_history(observer: Observer, given: Parameters) -> object:
    return observer.ask(queries.GpuHistory(given.get("node", ""), 0.0))


def _id(given: Parameters, name: str) -> int:
    return parse_id(given.get(name, "0"), name)


def _job_ids(given: Parameters) -> tuple[int, ...]:
    return tuple(parse_id(id, "a job's id") for id in given.get("jobs", "").split(",") if id)


def _number(given: Parameters, name: str) -> int:
    text = given.get(name, "0")
    if not (text.isdecimal() and len(text) < 18):
        raise ValueError(f"{name} is {text!r}, but must be a whole number from 0 up.")
    return int(text)
