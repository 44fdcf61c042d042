"""What task lanes and actor lanes share: how a call waits, ends, is retried or is cancelled.

Every method needs the lock.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from aliquot._client.state.references import Contained, References
from aliquot._core import Call, Lane, Link, Lock, ObjectRef
from aliquot._wire import calls
from aliquot._wire.payloads import Payload, cancellation


class CallLane(Lane):
    can_force = False

    def __init__(
        self, lock: Lock, references: References, window: int, widest_window: int, ordered: bool
    ) -> None:
        super().__init__(lock, window, widest_window)
        self._references = references
        self.ordered = ordered  # Later calls stay behind one whose arguments are not ready.
        self.failure: Payload = None  # Once set, every call gets it.
        self.set_aside: dict[int, Call] = {}  # Not ready, and in nobody's way.

    def accept(self, call: Call) -> None:
        """Take a new call, or raise why not."""
        self.enqueue(call)

    def enqueue(self, call: Call) -> None:
        if self.failure is not None:
            self.fail(call, self.failure)
        elif not call.unresolved:
            self.submit(call)
        elif self.ordered:
            self.queue.append(call)
            self.on_backlog()
        else:
            self.set_aside[call.id] = call

    def unsent(self) -> Iterator[Call]:
        yield from (call for call in self.queue if not call.cancelled)
        yield from self.set_aside.values()

    def pump(self) -> None:
        for link in list(self.open_links):
            if not self.queue:
                break
            self.refill(link)

    def spend_retry(self, call: Call) -> bool:
        if call.retries == 0 or call.cancelled:
            return False
        call.retries -= call.retries > 0
        return True

    def requeue(self, returned: list[Call]) -> None:
        """Put calls back in front of the queue, in their order."""
        for call in reversed(returned):
            call.link = None
            if call.cancelled:
                self.fail(call, cancellation(call.template.spec.name))
            elif self.failure is not None:
                self.fail(call, self.failure)
            else:
                self.queue.appendleft(call)
        self.pump()
        self.on_backlog()

    def succeed(self, call: Call, outcomes: list[tuple[Payload, Contained]]) -> None:
        returns = call.returns
        if isinstance(returns, ObjectRef | list):
            refs = returns if isinstance(returns, list) else [returns]
            for ref, (payload, contained) in zip(refs, outcomes, strict=True):
                self._references.settle(ref, payload, contained)
        elif returns is not None:
            returns.finish()
        self._let_go(call)

    def fail(self, call: Call, payload: Payload, contained: Contained = None) -> None:
        returns = call.returns
        call.cancelled = True  # Whatever still knows of it will pass it over.
        self._let_go(call)
        if isinstance(returns, ObjectRef | list):
            for ref in returns if isinstance(returns, list) else [returns]:
                self._references.settle(ref, payload, contained)
        elif returns is not None:
            returns.fail(payload, contained)

    def fail_unsent(self, call: Call, payload: Payload, contained: Contained = None) -> None:
        """A call in the queue stays there, marked, so that cancelling many costs no search."""
        if self.set_aside.pop(call.id, None) is None:
            self.cancelled_in_queue += 1
            if self.cancelled_in_queue == len(self.queue):
                self.queue.clear()
                self.cancelled_in_queue = 0
        self.fail(call, payload, contained)
        self.pump()

    def cancel(self, call: Call, force: bool, recursive: bool) -> None:
        if force and not self.can_force:
            raise ValueError(
                "An actor's call cannot be cancelled with force=True. To end the actor, use kill()."
            )
        if call.link is not None:
            call.cancelled = True
            call.link.channel.send((calls.CANCEL, call.id, recursive))
        elif not call.cancelled:
            self.fail_unsent(call, cancellation(call.template.spec.name))

    def refuse(self, cause: Payload) -> None:
        """Fail every call that has not been sent, and every later one."""
        self.failure, self.direct = cause, False
        for call in self.give_up_unsent():
            self.fail(call, cause)

    def give_up_unsent(self) -> list[Call]:
        unsent = list(self.unsent())
        self.queue.clear()
        self.set_aside.clear()
        self.cancelled_in_queue = 0
        for call in unsent:
            call.cancelled = True  # So that an argument that arrives later does not revive it.
        return unsent

    def on_backlog(self) -> None:
        """A call had to wait, and `patience` has run out."""

    def on_detached(self, link: Link) -> None:
        """The link takes no more calls."""

    def on_link_finished(self) -> None:
        """A link that this lane owns has closed, and its calls have been dealt with."""

    def _let_go(self, call: Call) -> None:
        self.lock.keep((call.returns, call.pins, call.parent))
        call.returns = call.pins = call.arguments = call.packed = call.inputs = call.parent = None


def completion_of(call: Call) -> ObjectRef[Any]:
    """A reference that is done when the unfinished call has ended."""
    returns = call.returns
    assert returns is not None
    if isinstance(returns, list):
        return returns[0]
    return returns if isinstance(returns, ObjectRef) else returns.completed
