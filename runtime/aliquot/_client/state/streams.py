"""The caller's end of a remote generator."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from aliquot._core import Call, ObjectRef
from aliquot._wire import calls
from aliquot._wire.payloads import Payload

if TYPE_CHECKING:
    from aliquot._client.client import Client

T_co = TypeVar("T_co", covariant=True)


class Stream:
    """Its methods need the guard."""

    def __init__(self, client: Client, call: Call) -> None:
        self.client = client
        self.items: deque[ObjectRef[Any]] = deque()
        self.completed: ObjectRef[None] = ObjectRef(client.objects, call.id)
        self.completed._call = call
        self._is_paced = call.template.spec.stream_ahead != calls.EVERYTHING
        self._received = self._consumed = 0
        self._signal: ObjectRef[None] | None = None

    def add(self, position: int, payload: Payload, contained: Sequence[ObjectRef[Any]] | None) -> None:
        if position < self._received:  # A retry begins again from the first item.
            self._report_consumed()
            return
        self._received += 1
        if self._consumed == calls.EVERYTHING:
            self._report_consumed()
            return
        item: ObjectRef[Any] = ObjectRef(self.client.objects, self.client.ids.take_spare())
        self.client.objects.settle(item, payload, contained)
        self.items.append(item)
        self._wake()

    def finish(self) -> None:
        self.completed._resolve(None)
        self._wake()

    def fail(self, payload: Payload, contained: Sequence[ObjectRef[Any]] | None) -> None:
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
        signal = self._signal = self._signal or ObjectRef(self.client.objects, self.completed._id)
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


class ObjectRefGenerator(Generic[T_co]):
    """Yields a reference for each value that a remote generator yields, in `for` or `async for`.

    If the generator raises, the last reference carries the error.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> ObjectRefGenerator[T_co]:
        return self

    def __next__(self) -> ObjectRef[T_co]:
        while (item := self._take(StopIteration)) is None:
            self._stream.client.block([self._signal()], 1, -1, False)
        return item

    def __aiter__(self) -> ObjectRefGenerator[T_co]:
        return self

    async def __anext__(self) -> ObjectRef[T_co]:
        while (item := self._take(StopAsyncIteration)) is None:
            await self._signal()
        return item

    def completed(self) -> ObjectRef[None]:
        """A reference that resolves when the generator ends, with its error if it raised."""
        return self._stream.completed

    def next_ready(self) -> bool:
        """Whether an item can be taken without waiting."""
        return bool(self._stream.items)

    def is_finished(self) -> bool:
        """Whether the generator has ended and every item was taken."""
        with self._stream.client.guard:
            return self._stream.completed._done and not self._stream.items

    def __reduce__(self) -> NoReturn:
        raise TypeError("A stream is read only where it was started. Pass on the references that it yields.")

    def __del__(self) -> None:
        self._stream.client.background.defer(self._stream.abandon)

    def _signal(self) -> ObjectRef[None]:
        with self._stream.client.guard:
            return self._stream.signal()

    def _take(self, at_end: type[Exception]) -> ObjectRef[T_co] | None:
        stream = self._stream
        with stream.client.guard:
            if stream.items:
                return stream.take()
            if stream.completed._done:
                raise at_end
        return None
