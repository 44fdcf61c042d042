"""Spread calls over a fixed set of actors, one call at a time on each."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import aliquot
from aliquot.exceptions import ActorDiedError, RayError, RayTaskError

__all__ = ["ActorPool"]

_Call = Callable[[Any, Any], Any]


class ActorPool:
    """Gives each value to the next idle actor. A call is a function such as `lambda a, v: a.f.remote(v)`.

    The result of a method with several return values is their list. An actor that has died for good fails
    its call, and leaves the pool.
    """

    def __init__(self, actors: Iterable[Any]) -> None:
        self._idle = deque(actors)
        self._waiting: deque[tuple[_Call, Any]] = deque()
        # A call is known by its first reference.
        self._running: dict[aliquot.ObjectRef[Any], Any] = {}  # Each call's actor.
        self._unread: dict[
            aliquot.ObjectRef[Any], Any
        ] = {}  # All its references, in the order of submission.

    def map(self, fn: _Call, values: Iterable[Any]) -> Iterator[Any]:
        """Start the calls now, and yield their results in the order of `values`. Earlier ones are dropped."""
        self._start_afresh(fn, values)
        return self._results(self.get_next)

    def map_unordered(self, fn: _Call, values: Iterable[Any]) -> Iterator[Any]:
        """As `map`, but yield each result when it is ready."""
        self._start_afresh(fn, values)
        return self._results(self.get_next_unordered)

    def submit(self, fn: _Call, value: Any) -> None:
        """Call `fn(actor, value)` as soon as an actor is idle."""
        self._waiting.append((fn, value))
        self._dispatch()

    def has_next(self) -> bool:
        """Whether any submitted call's result is still to be read."""
        return bool(self._unread or self._waiting)

    def get_next(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """Return the oldest unread result. After a `TimeoutError`, `ignore_if_timedout` drops that call."""
        oldest = self._oldest()
        if timeout is None:
            # Actors that finish meanwhile get their next value, instead of idling behind a slow call.
            while self._waiting and oldest in self._running:
                self._free(aliquot.wait(list(self._running))[0][0])
        elif not aliquot.wait([oldest], timeout=timeout)[0]:
            raise self._timed_out(timeout, ignore_if_timedout)
        return self._read(oldest)

    def get_next_unordered(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """As `get_next`, but return any result that is ready."""
        self._oldest()
        ready, _ = aliquot.wait(list(self._unread), timeout=timeout)
        if not ready:
            raise self._timed_out(timeout, ignore_if_timedout)
        return self._read(ready[0])

    def has_free(self) -> bool:
        """Whether a submitted call would start at once."""
        return bool(self._idle)

    def pop_idle(self) -> Any:
        """Remove an idle actor from the pool and return it, or None if there is none."""
        return self._idle.pop() if self._idle else None

    def push(self, actor: Any) -> None:
        """Add an actor to the pool."""
        if actor in self._idle or actor in self._running.values():
            raise ValueError(f"{actor!r} is already in this pool.")
        self._idle.append(actor)
        self._dispatch()

    def _start_afresh(self, fn: _Call, values: Iterable[Any]) -> None:
        while self._unread:
            self._drop(self._oldest())
        for value in values:
            self.submit(fn, value)

    def _results(self, get_one: Callable[[], Any]) -> Iterator[Any]:
        while self.has_next():
            yield get_one()

    def _dispatch(self) -> None:
        while self._idle and self._waiting:
            fn, value = self._waiting.popleft()
            returned = fn(self._idle[0], value)
            ref = returned[0] if isinstance(returned, list | tuple) and returned else returned
            if not isinstance(ref, aliquot.ObjectRef):
                raise TypeError(
                    f"A pool's function must return a call's references, as `lambda a, v: a.f.remote(v)` "
                    f"does, not {returned!r}."
                )
            self._running[ref] = self._idle.popleft()
            self._unread[ref] = returned

    def _oldest(self) -> aliquot.ObjectRef[Any]:
        self._dispatch()
        if self._unread:
            return next(iter(self._unread))
        if self._waiting:
            raise RuntimeError(
                "Calls are waiting, but the pool has no actors that live. Add one with push()."
            )
        raise StopIteration("Every submitted call's result has been read.")

    def _free(self, ref: aliquot.ObjectRef[Any]) -> None:
        if ref in self._running:
            actor = self._running.pop(ref)
            if not _met_its_actors_death(ref):
                self._idle.append(actor)
            self._dispatch()

    def _drop(self, ref: aliquot.ObjectRef[Any]) -> None:
        del self._unread[ref]
        self._free(ref)

    def _read(self, ref: aliquot.ObjectRef[Any]) -> Any:
        aliquot.wait([ref])  # First, so that Ctrl-C loses no result.
        returned = self._unread[ref]
        self._drop(ref)
        return aliquot.get(returned)

    def _timed_out(self, timeout: float | None, drop: bool) -> TimeoutError:
        if drop:
            self._drop(self._oldest())
        return TimeoutError(f"No result within {timeout} s." + (" The call was dropped." if drop else ""))


def _met_its_actors_death(ref: aliquot.ObjectRef[Any]) -> bool:
    try:
        if ref._done and ref._failed:
            aliquot.get(ref)
    except RayError as error:  # A method that only met another actor's death raises both kinds at once.
        return isinstance(error, ActorDiedError) and not isinstance(error, RayTaskError)
    return False
