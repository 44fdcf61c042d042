"""The reading end of a remote generator.

A stream is handed to another process as a chain of shared references. Each *cell* of the chain resolves
to the ids of an item and of the next cell, or to None at the end. So the controller carries it, counts
its items and reports its maker's death as it does for any object.
"""

from __future__ import annotations

from collections import deque

from aliquot._client.state.references import Contained, Ref, References
from aliquot._core import Call, Lock
from aliquot._wire import calls
from aliquot._wire.payloads import PLAIN, Payload, failure


class Stream:
    """Items come from a call of this process, or from a chain. The methods need the lock."""

    def __init__(self, lock: Lock, references: References, completed: Ref, is_paced: bool = False) -> None:
        self._lock, self._references = lock, references
        self.completed = completed
        self.is_paced = is_paced  # The generator waits for this reader.
        self.items: deque[Ref] = deque()
        self.ended = False  # No more items will be added.
        self._received = self._consumed = 0
        self._foretold: list[Ref] = []  # References that were given out for the items to come.
        self._signal: Ref | None = None
        self._source: Ref | None = None  # The next cell, if the items come from a chain.
        self._chain_ends: list[Ref] = []  # The unresolved cell of each chain that was handed on.

    @classmethod
    def of(cls, call: Call, references: References, completed: Ref) -> Stream:
        completed._call = call
        is_paced = call.template.spec.stream_ahead != calls.EVERYTHING
        return cls(call.lane.lock, references, completed, is_paced)

    def add(self, position: int, payload: Payload, contained: Contained) -> None:
        if position < self._received:  # A retry begins again from the first item.
            self._report_consumed()
            return
        self._received += 1
        if self._consumed == calls.EVERYTHING and not (self._chain_ends or self._foretold):
            self._report_consumed()
            return
        item = self._foretold.pop(0) if self._foretold else self._new_item()
        self._references.settle(item, payload, contained)
        self._append(item)

    def finish(self) -> None:
        self.completed._resolve(None)
        self._end()

    def fail(self, payload: Payload, contained: Contained) -> None:
        """The error is the last item."""
        self.completed._contained = contained
        self.completed._resolve(payload)
        self.add(self._received, payload, contained)
        self._end()

    def take(self) -> Ref:
        self._consumed += 1
        self._report_consumed()
        return self.items.popleft()

    def peek(self, count: int) -> list[Ref]:
        """References to the next items, which need not exist yet. One past the end holds an error."""
        while len(self.items) + len(self._foretold) < count:
            self._foretold.append(self._new_item())
        coming = [*self.items, *self._foretold][:count]
        if self.ended:
            self._end()
        return coming

    def put_back(self, item: Ref) -> None:
        self._consumed -= 1
        self.items.appendleft(item)

    def abandon(self) -> None:
        """Nobody here will read on, so the generator must not be kept waiting."""
        self._lock.keep(self.items)
        self.items = deque()
        self._consumed = calls.EVERYTHING
        self._report_consumed()
        self._wake()

    def is_finished(self) -> bool:
        return not self.items and (self.ended or self._consumed == calls.EVERYTHING)

    def signal(self) -> Ref:
        """A reference that is done when there is an item to take, or will be no more."""
        signal = self._signal = self._signal or self._references.new(self.completed._id)
        if self.items or self.is_finished():
            self._wake()
        return signal

    def hand_on(self) -> Ref:
        """The first cell of a chain of every item that has not been taken."""
        cell = self._source or self._references.new()
        self._references.register(cell)
        if self._source is None and (self.ended or self._consumed == calls.EVERYTHING):
            cell._resolve(None)
        elif self._source is None:
            self._chain_ends.append(cell)
        for item in reversed(self.items):
            cell, following = self._references.new(), cell
            self._fill(cell, item, following)
            self._references.register(cell)
        return cell

    def follow(self, cell: Ref) -> None:
        """Take the items from a chain."""
        references, self._source = self._references, None
        if self._consumed == calls.EVERYTHING:
            return
        while cell._done and not cell._failed and cell._payload is not None:
            item, cell = map(references.adopt, cell._payload[2])  # Their holds leave before its drop.
            item._task = self.completed._id
            references.fetch([item, cell])
            self._append(item)
        if not cell._done:
            self._source = cell
            references.when_done(cell, self.follow)
            return
        if cell._failed:
            self._append(cell)
        self._end()

    def _new_item(self) -> Ref:
        item = self._references.new()
        item._task = self.completed._id
        return item

    def _append(self, item: Ref) -> None:
        for position, cell in enumerate(self._chain_ends):
            following = self._chain_ends[position] = self._references.new()
            self._fill(cell, item, following)
        if self._consumed != calls.EVERYTHING:
            self.items.append(item)
            self._wake()

    def _end(self) -> None:
        self.ended = True
        while self._chain_ends:
            self._chain_ends.pop()._resolve(None)
        while self._foretold:
            self._foretold.pop()._resolve(failure("ObjectRefStreamEndOfStreamError", "The stream has ended."))
        self._wake()

    def _fill(self, cell: Ref, item: Ref, following: Ref) -> None:
        self._references.register(item)
        self._references.register(following)
        cell._resolve((PLAIN, None, (item._id, following._id)))

    def _wake(self) -> None:
        signal, self._signal = self._signal, None
        if signal is not None:
            signal._resolve(None)

    def _report_consumed(self) -> None:
        call = self.completed._call
        if self.is_paced and call is not None and call.link is not None:
            call.link.channel.send((calls.CONSUMED, call.id, self._consumed))
