"""Ends calls that outrun their `timeout`.

The caller keeps the time, because the worker may be stuck in C code. It counts from when it hears that the
call has begun, so a call never gets less time than it asked for. Everything needs the lock.
"""

from __future__ import annotations

from functools import partial
from heapq import heappop, heappush
from itertools import count

from aliquot._client.state.ports import Ports
from aliquot._client.state.references import References
from aliquot._core import Call, Link, ObjectRef
from aliquot._wire.payloads import failure

CLEAN_UP_SECONDS = 1.0  # For an interrupted task's `finally` blocks, before its worker is killed.
_FIRST_SWEEP = 64

# One run of a call: its link, id, lease and turn. The call itself would keep its result and arguments alive.
Run = tuple[Link, int, int, int]


class Deadlines:
    def __init__(self, ports: Ports, references: References) -> None:
        self._ports, self._references = ports, references
        self._soonest: list[tuple[float, int, Run]] = []  # A heap. Runs that have ended stay until a sweep.
        self._order = count()
        self._alarms: list[float] = []  # A heap of the timers that are set, since none can be withdrawn.
        self._sweep_at = _FIRST_SWEEP

    def start(self, link: Link, call: Call) -> None:
        if len(self._soonest) >= self._sweep_at:
            self._soonest = sorted(entry for entry in self._soonest if _unfinished(entry[2]))
            self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._soonest))
        deadline = self._ports.now() + call.template.spec.timeout
        heappush(self._soonest, (deadline, next(self._order), (link, call.id, call.lease, call.turn)))
        self._set_alarm()

    def _set_alarm(self) -> None:
        if self._soonest and not (self._alarms and self._alarms[0] <= self._soonest[0][0]):
            heappush(self._alarms, due := self._soonest[0][0])
            self._ports.call_later(max(0.0, due - self._ports.now()), self._ring)

    def _ring(self) -> None:
        heappop(self._alarms)
        while self._soonest and self._soonest[0][0] <= self._ports.now():
            self._expire(heappop(self._soonest)[2])
        self._set_alarm()

    def _expire(self, run: Run) -> None:
        """The program hears at once. The call stays in flight, with its arguments, until it has stopped."""
        if (call := _unfinished(run)) is None:
            return
        spec, returns, new = call.template.spec, call.returns, self._references.new
        cause = failure("TaskTimeoutError", f"{spec.name} ran past its timeout of {spec.timeout:g} s.")
        call.returns = [new() for _ in returns] if isinstance(returns, list) else new()
        call.lane.cancel(call, False, True)
        if call.lane.can_force:
            self._ports.call_later(CLEAN_UP_SECONDS, partial(_force, run))
        self._ports.lock.keep(returns)
        if isinstance(returns, ObjectRef | list):
            for ref in returns if isinstance(returns, list) else [returns]:
                self._references.settle(ref, cause, None)
        elif returns is not None:
            returns.fail(cause, None)


def _force(run: Run) -> None:
    if call := _unfinished(run):
        call.lane.cancel(call, True, True)


def _unfinished(run: Run) -> Call | None:
    link, id, lease, turn = run
    call = link.in_flight.get(id)
    return call if call is not None and (call.lease, call.turn) == (lease, turn) else None
