"""Ids, and the messages to the controller that have an answer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aliquot._client.state.ports import Ports
from aliquot._core import Ids, ObjectRef, new_reference
from aliquot._store import errors
from aliquot._wire import messages, queries
from aliquot._wire.messages import Message
from aliquot._wire.payloads import PLAIN, Payload


class Requests:
    """An answer arrives as the value of a reference, so that there is one way to wait for anything.

    A *promise* is a message that other processes will rely on the controller having. A *barrier* is a
    round trip, which confirms every promise made before it.
    """

    def __init__(self, ports: Ports, owner: object, id_block: int) -> None:
        self._ports = ports
        self.owner = owner  # What every reference names as its `_client`.
        self.ids = Ids(id_block, self._ask_for_ids)
        self.next_ids: ObjectRef[int] | None = None  # The latest request for a block of them.
        self.expected: dict[int, ObjectRef[Any]] = {}
        self.promises = self.promises_confirmed = 0
        self.failure: Payload = None  # Set once the runtime is out of reach.

    def new_reference(self, id: int = 0) -> ObjectRef[Any]:
        """An unresolved reference, with a fresh id unless one is given."""
        return new_reference(self.owner, id or self.ids.take())

    def request(self, make: Callable[[int], Message]) -> ObjectRef[Any]:
        """Send the message that `make` builds around a reply id, and return a reference to the answer."""
        with self._ports.lock:
            ref = self.new_reference()
            if self.failure is not None:
                ref._resolve(self.failure)
            else:
                self._ports.send(make(ref._id))
                self.expected[ref._id] = ref
        return ref

    def ask(self, query: queries.Query) -> ObjectRef[Any]:
        return self.request(lambda reply: messages.Ask(reply, query))

    def confirm(self, promises: int) -> None:
        """An answer has come to something that was sent after this many promises."""
        self.promises_confirmed = max(promises, self.promises_confirmed)

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            raise errors.from_runtime(*self.failure[1])

    def on_answer(self, message: messages.Answer) -> None:
        if (ref := self.expected.pop(message.id, None)) is not None:
            self._ports.lock.keep(ref)
            ref._resolve(message.payload)

    def fail_unanswered(self) -> None:
        for id in list(self.expected):
            self.on_answer(messages.Answer(id, self.failure))

    def _ask_for_ids(self) -> None:
        with self._ports.lock:
            self.next_ids = self.ask(queries.IdBlock())
            self.next_ids._listen(self._on_ids)

    def _on_ids(self, answer: ObjectRef[int]) -> None:
        if not answer._failed:
            self.ids.supply(answer_in(answer._payload))


def answer_in(payload: Payload) -> Any:
    """What the controller or the agent answered, unless that is an error, which is raised."""
    if type(payload) is not tuple:
        return payload
    if payload[0] == PLAIN:
        return payload[1]
    raise errors.from_runtime(*payload[1])
