"""The caller's end of a remote generator."""

from __future__ import annotations

from collections import deque
from typing import Any

from aliquot._client.state.references import Contained, References
from aliquot._core import Call, ObjectRef
from aliquot._wire import calls
from aliquot._wire.payloads import Payload


class Stream:
    """Its methods need the lock."""

    def __init__(self, references: References, call: Call, completed: ObjectRef[None]) -> None:
        self._references = references
        self.items: deque[ObjectRef[Any]] = deque()
        self.completed = completed
        self.completed._call = call
        self._is_paced = call.template.spec.stream_ahead != calls.EVERYTHING
        self._received = self._consumed = 0
        self._signal: ObjectRef[None] | None = None

    def add(self, position: int, payload: Payload, contained: Contained) -> None:
        if position < self._received:  # A retry begins again from the first item.
            self._report_consumed()
            return
        self._received += 1
        if self._consumed == calls.EVERYTHING:
            self._report_consumed()
            return
        item = self._references.new()
        self._references.settle(item, payload, contained)
        self.items.append(item)
        self._wake()

    def finish(self) -> None:
        self.completed._resolve(None)
        self._wake()

    def fail(self, payload: Payload, contained: Contained) -> None:
        """The error is the last item."""
        self.completed._contained = contained
        self.completed._resolve(payload)
        self.add(self._received, payload, contained)

    def take(self) -> ObjectRef[Any]:
        self._consumed += 1
        self._report_consumed()
        return self.items.popleft()

    def abandon(self) -> None:
        """Nobody will read on, so the generator must not be kept waiting."""
        self.items.clear()
        self._consumed = calls.EVERYTHING
        self._report_consumed()

    def signal(self) -> ObjectRef[None]:
        """A reference that is done when there is an item to take, or will be no more."""
        signal = self._signal = self._signal or self._references.new(self.completed._id)
        if self.items or self.completed._done:
            self._wake()
        return signal

    def _wake(self) -> None:
        signal, self._signal = self._signal, None
        if signal is not None:
            signal._resolve(None)

    def _report_consumed(self) -> None:
        call = self.completed._call
        if self._is_paced and call is not None and call.link is not None:
            call.link.channel.send((calls.CONSUMED, call.id, self._consumed))
