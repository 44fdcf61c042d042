"""Finds the waits that are in no queue of the controller: for an argument, for a busy actor, or in `get`.

Only callers know of these, and explaining one takes several questions. So each look asks a few callers and
explains a few waits, in turn, and its cost does not grow with the program.
"""

from __future__ import annotations

import heapq
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from aliquot._observe import explanations
from aliquot._observe.observer import Observer
from aliquot._wire import queries

CALLERS_PER_LOOK = 12
BATCHES_PER_CALLER = 20
EXPLANATIONS_PER_LOOK = 4
EXPLANATION_LIFE_SECONDS = 3.0
REST_SECONDS_PER_CALL = 50e-6  # A caller goes through its calls to answer, so one with many is asked seldom.

Row = dict[str, Any]


class _Suspect(NamedTuple):
    """An actor that waits for a value, or a batch of calls that may be waiting."""

    kind: str
    name: str
    job: int
    id: int  # The actor's, or the newest call's.
    oldest: int = 0  # While this call is the batch's oldest, the batch has not moved.
    size: int = 1
    caller: int = 0
    actor: int = 0
    worker: int = 0  # Where the calls were sent, if they were.


@dataclass(repr=False)
class _Caller:
    due_at: float = 0.0
    suspects: Sequence[_Suspect] = ()
    is_silent: bool = False


@dataclass(repr=False)
class _Wait:
    suspect: _Suspect
    since: float
    is_lasting: bool = False
    explained_at: float = float("-inf")
    reason: Row | None = None


class WaitFinder:
    """Call `look` again and again, from one thread at a time. Calls are listed once they have stood still."""

    def __init__(self) -> None:
        self._callers: dict[int, _Caller] = {}
        self._waits: dict[Hashable, _Wait] = {}

    def look(self, observer: Observer) -> Row:
        """`rows` are like the waiting rows of a status. `silent` counts the callers that did not answer."""
        found, now = observer.ask(queries.Suspects()), time.monotonic()
        asked = self._ask_callers(observer, found["callers"], now)
        actors = [_Suspect("actor", name, job, id, actor=id) for id, name, job in found["actors"]]
        calls = [suspect for caller in self._callers.values() for suspect in caller.suspects]
        self._waits = dict(self._follow([*actors, *calls], asked, now))
        due = (
            wait
            for wait in self._waits.values()
            if wait.is_lasting and now - wait.explained_at > EXPLANATION_LIFE_SECONDS
        )
        for wait in heapq.nsmallest(EXPLANATIONS_PER_LOOK, due, key=lambda wait: wait.explained_at):
            wait.reason, wait.explained_at = _explain(observer, wait.suspect), now
        return {
            "rows": [_row(wait, wait.reason, now) for wait in self._waits.values() if wait.reason],
            "silent": sum(caller.is_silent for caller in self._callers.values()),
        }

    def _ask_callers(self, observer: Observer, callers: Mapping[int, Any], now: float) -> list[int]:
        """Half of the questions are kept for drivers and for those that had waits the last time."""
        self._callers = known = {id: self._callers.get(id) or _Caller() for id in callers}
        due = sorted((id for id in known if known[id].due_at <= now), key=lambda id: known[id].due_at)
        likely = [id for id in due if callers[id][1] == "driver" or known[id].suspects]
        asked = list(dict.fromkeys([*likely[: CALLERS_PER_LOOK // 2], *due]))[:CALLERS_PER_LOOK]
        replies = observer.inquire(dict.fromkeys(asked, queries.HeldUpCalls(BATCHES_PER_CALLER)))
        for id in asked:
            calls, batches = replies.get(id) or (0, ())
            job, role = callers[id]
            is_told_already = role == "blocked actor" and calls == 1  # By that actor's own row.
            suspects = [] if is_told_already else [_batch(id, job, *batch) for batch in batches]
            known[id] = _Caller(now + calls * REST_SECONDS_PER_CALL, suspects, id not in replies)
        return asked

    def _follow(self, suspects: list[_Suspect], asked: list[int], now: float) -> Iterator[tuple[Any, _Wait]]:
        for suspect in suspects:
            key = suspect.caller, suspect.actor if suspect.worker or not suspect.caller else suspect.name
            wait = self._waits.get(key)
            if wait is None:
                wait = _Wait(suspect, now, is_lasting=suspect.kind == "actor")
            elif suspect.oldest != wait.suspect.oldest:
                wait.since, wait.is_lasting = now, wait.reason is not None
            elif suspect.size > wait.suspect.size and wait.reason is None:
                wait = _Wait(suspect, now, is_lasting=True)  # The calls before may have been running.
            elif suspect.caller in asked:
                wait.is_lasting = True
            wait.suspect = suspect
            yield key, wait


def _batch(caller: int, job: int, count: int, oldest: int, newest: Row) -> _Suspect:
    kind, worker = "call" if newest["actor"] else "task", 0 if newest["unready"] else newest["worker"]
    return _Suspect(kind, newest["name"], job, newest["id"], oldest, count, caller, newest["actor"], worker)


def _explain(observer: Observer, suspect: _Suspect) -> Row | None:
    """None if the calls turn out to be running."""
    running = 0
    if suspect.worker:
        place = observer.ask(queries.DescribeWorker(suspect.worker))
        calls = observer.running([(place["node"], suspect.worker)]).get(suspect.worker) if place else None
        running = sum(suspect.oldest <= id <= suspect.id for id, _, _ in calls or ())
        if not calls or running >= suspect.size:
            return None
    _, cause, fix = explanations.trace(observer, suspect.id, suspect.caller)
    return {"cause": cause, "fix": fix, "running": running, "is_deadlock": cause.endswith(": a deadlock")}


def _row(wait: _Wait, reason: Row, now: float) -> Row:
    suspect = wait.suspect
    return reason | {
        "kind": suspect.kind,
        "name": suspect.name,
        "job_id": f"{suspect.job:08x}",
        "members": [(f"{suspect.actor:016x}", suspect.name)] if suspect.actor else [],
        "count": max(suspect.size - reason["running"], 1),
        "seconds": now - wait.since,
    }
