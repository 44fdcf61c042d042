"""Follows a wait to its cause: through arguments, actors and blocked workers, to a lack of resources."""

from __future__ import annotations

from typing import Any, NamedTuple

from aliquot._client.state.call_status import Status
from aliquot._core import ObjectRef
from aliquot._observe.observer import Observer, Running
from aliquot._wire import queries
from aliquot._wording import counted, duration, series
from aliquot.exceptions import RayError

MOST_STEPS = 8
POLL_SECONDS = 0.01  # A `get` with a shorter timeout is a poll, which must stay cheap.
AFTER_TIMEOUT_SECONDS = 2.0  # How long a `get` that has timed out waits for the controller.


class Explanation(NamedTuple):
    subject: str  # "the task f"
    cause: str  # "needs 1 GPU; ..."
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.subject[0].upper()}{self.subject[1:]} {self.cause.rstrip('.')}. {self.fix}".rstrip()

    def because_of(self, subject: str, link: str) -> Explanation:
        return Explanation(subject, f"{link} {self.subject}, which {self.cause}", self.fix)


def after_timeout(ref: ObjectRef[Any], timeout: float) -> str:
    if timeout < POLL_SECONDS:
        return "aliquot.explain(ref) says why."
    try:
        return of_reference(Observer(ref._client, AFTER_TIMEOUT_SECONDS, hurried=True), ref)
    except (TimeoutError, RayError) as error:
        return str(error)


def of_reference(observer: Observer, ref: ObjectRef[Any]) -> str:
    client = observer.client
    client.report_exactly()
    with client.lock:
        if ref._done:
            return f"{ref} has failed: get() raises its error." if ref._failed else f"{ref} is ready."
        found = client.status.of_reference(ref)
    return str(_WaitTracer(observer).follow(found))


def of_id(observer: Observer, id: int) -> str:
    """For an actor, a group, a task or an object."""
    return str(_WaitTracer(observer).follow({"elsewhere": id}))


def trace(observer: Observer, id: int, caller: int = 0) -> Explanation:
    """As `of_id`, but in parts. If a call's `caller` is given, no other process is asked for it."""
    return _WaitTracer(observer).follow({"elsewhere": id} | ({"caller": caller} if caller else {}))


class _WaitTracer:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._steps = 0
        self._visited: set[int] = set()  # Workers.
        self._blocked_for_ever: set[int] = set()

    def follow(self, found: Status) -> Explanation:
        self._steps += 1
        if "graph" in found:
            return self._graph(found["graph"])
        if "elsewhere" not in found:
            return self._call(found)
        id = found["elsewhere"]
        if self._steps > MOST_STEPS:
            return Explanation(f"{id:016x}", "waits too", f"`aliquot explain {id:016x}` goes on from there.")
        if "caller" in found:
            return self._ask_callers(id, [found["caller"]])
        known = self._observer.ask_naming_tasks(queries.Identify(id, running={}))
        if known is None:
            return self._ask_callers(id, list(self._observer.ask(queries.NodesAndCallers())["callers"]))
        if known["kind"] != "object":
            return self._actor(known) if known["kind"] == "actor" else _group(known)
        if known["producer"]:
            return self._ask_callers(id, [known["producer"]])
        return Explanation(f"the object {id:016x}", "is ready")

    def _ask_callers(self, id: int, callers: list[int]) -> Explanation:
        replies = self._observer.inquire(dict.fromkeys(callers, queries.FindCall(id)))
        if found := next(filter(None, replies.values()), None):
            return self.follow(found)
        if len(replies) < len(callers):
            fix = "It is stopped, or in a long call that holds the GIL, and submits nothing meanwhile."
            return Explanation(f"the call {id:016x}", "is with a caller that does not answer", fix)
        return Explanation(
            f"the id {id:016x}", "names nothing that waits: it has finished, or is not of this runtime"
        )

    def _call(self, call: Status) -> Explanation:
        subject = f"the call to {call['name']}" if call["actor"] else f"the task {call['name']}"
        if "source" in call:
            chain = f" through {counted(call['between'], 'more call')}" if call["between"] else ""
            link = f"waits for its argument {call['argument']!r}, which comes{chain} from"
            return self.follow(call["source"]).because_of(subject, link)
        if "behind" in call:
            return self.follow(call["behind"]).because_of(subject, "keeps its place in order behind")
        if call["actor"]:
            actor = self._observer.ask_naming_tasks(queries.Identify(call["actor"], running={}))
            if actor is not None and actor["state"] != "ALIVE":
                return self._actor(actor).because_of(subject, "waits for")
            if actor is not None:
                return self._on_worker(subject, call, actor["worker"], f"the actor {actor['name']}")
        elif call["worker"]:
            return self._on_worker(subject, call, call["worker"], "")
        elif queued := self._observer.ask_naming_tasks(
            queries.WhyQueued(call["caller"], call["lane"], running={})
        ):
            return Explanation(subject, *queued["reason"][:2])
        return Explanation(subject, "is about to fail")

    def _graph(self, actors: list[int]) -> Explanation:
        subject = "the compiled graph's run"
        for id in actors:
            actor = self._observer.ask_naming_tasks(queries.Identify(id, running={}))
            if actor and (actor["state"] != "ALIVE" or self._worker_and_calls(actor["worker"])[1]):
                return self._actor(actor).because_of(subject, "goes through")
        return Explanation(subject, "is on its way from one actor to the next")

    def _actor(self, actor: Status) -> Explanation:
        subject = f"the actor {actor['name']}"
        if actor["death"]:
            return Explanation(
                subject, f"is dead: {actor['death'].partition(' died: ')[2] or actor['death']}"
            )
        if actor["argument"]:
            place, id = actor["argument"]
            link = f"waits for its constructor's argument {place!r}, which comes from"
            return self.follow({"elsewhere": id}).because_of(subject, link)
        if actor["reason"]:
            cause, fix, _ = actor["reason"]
            return Explanation(
                subject, f"is restarting, and {cause}" if actor["state"] == "RESTARTING" else cause, fix
            )
        worker, running = self._worker_and_calls(actor["worker"])
        if worker is None or not (running or actor["state"] == "ALIVE"):
            return Explanation(subject, "has its resources, and its process is starting")
        if not running:
            return Explanation(subject, f"is alive and idle ({_where(worker)})")
        busy = Explanation(subject, f"is busy with {_calls(running)} ({_where(worker)})")
        return self._follow_blocked(busy, actor["worker"], worker, len(running) == 1)

    def _on_worker(self, subject: str, call: Status, worker_id: int, actor: str) -> Explanation:
        worker, running = self._worker_and_calls(worker_id)
        if worker is None:
            return Explanation(subject, "was on a worker that has just ended")
        if not worker["pid"]:
            return Explanation(subject, "has its resources, and its worker is starting")
        if not running:
            return Explanation(subject, f"is on its way to or from its worker ({_where(worker)})")
        if ages := [age for id, _, age in running if id == call["id"]]:
            limit = f", with a timeout of {call['timeout']:g} s" if call["timeout"] else ""
            explanation = Explanation(
                subject, f"has been running for {duration(ages[0])}{limit} ({_where(worker)})"
            )
        elif actor:
            fix = "To run more calls at once, raise its max_concurrency, or add actors."
            explanation = Explanation(
                subject, f"waits for {actor} ({_where(worker)}), which is busy with {_calls(running)}", fix
            )
        else:
            cause = f"is behind {_calls(running)} on one worker ({_where(worker)})"
            explanation = Explanation(subject, cause, "It moves as soon as another worker is free.")
        return self._follow_blocked(explanation, worker_id, worker, len(running) == 1)

    def _follow_blocked(
        self, explanation: Explanation, worker_id: int, worker: Status, only_call: bool
    ) -> Explanation:
        """If the worker is itself blocked in `get` or `wait`, go on to what it waits for."""
        if worker_id in self._blocked_for_ever:
            fix = "The calls wait for each other: return a reference instead of getting its value."
            return explanation._replace(cause=f"{explanation.cause}: a deadlock", fix=fix)
        if not (worker["blocked"] and only_call) or worker_id in self._visited or self._steps > MOST_STEPS:
            return explanation
        self._visited.add(worker_id)
        reply = self._observer.inquire({worker_id: queries.Awaited()}).get(worker_id)
        if reply is None:
            return explanation
        awaited, for_ever = reply
        # One wait that can end by itself breaks every circle that passes through it.
        self._blocked_for_ever = self._blocked_for_ever | {worker_id} if for_ever else set()
        return self.follow(awaited).because_of(explanation.subject, f"{explanation.cause}, blocked on")

    def _worker_and_calls(self, worker_id: int) -> tuple[Status | None, list[Running]]:
        worker = self._observer.ask(queries.DescribeWorker(worker_id))
        running = self._observer.running([(worker["node"], worker_id)]) if worker else {}
        return worker, running.get(worker_id, [])


def _group(group: Status) -> Explanation:
    subject = f"the placement group {group['name']}"
    if group["reason"]:
        return Explanation(subject, *group["reason"][:2])
    return Explanation(subject, "was removed" if group["state"] == "REMOVED" else "is reserved")


def _where(worker: Status) -> str:
    return f"pid {worker['pid']} on {worker['hostname']}" + ", being preempted" * worker["preempted"]


def _calls(running: list[Running]) -> str:
    return series([f"{name or 'a call'} for {duration(age)}" for _, name, age in running])
