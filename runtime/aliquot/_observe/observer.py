"""Questions with a deadline. A caller can be stuck in a C call, and a node can be out of reach."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from aliquot._client import current, session
from aliquot._client.client import Client
from aliquot._core import ObjectRef
from aliquot._wire import queries

CONTROLLER_SECONDS = 30.0
PEER_SECONDS = 2.0  # How long to wait for a client or an agent.
HURRIED_SECONDS = 0.5

Target = TypeVar("Target", int, str)  # A client or a node.
Running = tuple[int, str, float]  # A call's id, name and age.


class Observer:
    """Asks the controller, and through it clients and agents. `hurried` gives those less time."""

    def __init__(self, client: Client, timeout: float = CONTROLLER_SECONDS, hurried: bool = False) -> None:
        self.client, self._timeout = client, timeout
        self.unanswered = 0  # How many questions to clients and agents have timed out.
        self._peer_timeout = min(timeout, HURRIED_SECONDS if hurried else PEER_SECONDS)

    def ask(self, query: queries.Query) -> Any:
        answer = self.client.ask_later(query)
        self._await([answer], self._timeout)
        if not answer._done:
            raise TimeoutError(f"The runtime did not answer within {self._timeout:g} seconds.")
        return self.client.values.load(answer)

    def inquire(self, questions: Mapping[Target, queries.Question]) -> dict[Target, Any]:
        """Ask them all at once. Those that are gone give None, and those that stay silent are left out."""
        asked = {
            target: self.client.ask_later(queries.Inquire(target, question))
            for target, question in questions.items()
        }
        self._await(list(asked.values()), self._peer_timeout)
        answers = {target: self.client.values.load(ref) for target, ref in asked.items() if ref._done}
        self.unanswered += len(asked) - len(answers)
        return answers

    def running(self, workers: Iterable[tuple[str, int]]) -> dict[int, list[Running]]:
        """The calls that these workers, each given with its node, are in."""
        by_node: dict[str, list[int]] = defaultdict(list)
        for node, worker in workers:
            by_node[node].append(worker)
        found = self.inquire({node: queries.RunningCalls(tuple(ids)) for node, ids in by_node.items()})
        return {worker: calls for reply in found.values() if reply for worker, calls in reply.items()}

    def ask_naming_tasks(self, query: queries.Status | queries.WhyQueued | queries.Identify) -> Any:
        """For a query that gives reasons. Only a worker's board knows which task it is running."""
        answer = self.ask(query)
        if answer and answer["tasks_named"]:
            names = {id: calls[-1][1] for id, calls in self.running(answer["tasks_named"]).items() if calls}
            answer = self.ask(query._replace(running=names))
        return answer

    def _await(self, answers: list[ObjectRef[Any]], seconds: float) -> None:
        if answers and not self.client.waiting.until_done(answers, seconds):
            with self.client.lock:
                for answer in answers:
                    self.client.requests.expected.pop(answer._id, None)


@contextmanager
def observing(address: str | None = None, timeout: float = CONTROLLER_SECONDS) -> Iterator[Observer]:
    """Observe this process's runtime; if it has none, or an address is given, through a new connection."""
    if address is None and current.context is not None:
        current.context.client.report_exactly()
        yield Observer(current.context.client, timeout)
        return
    with session.observe(address, timeout) as client:
        yield Observer(client, timeout)


def warn_of_silence(count: int) -> None:
    if count:
        warnings.warn(
            f"{count} process(es) did not answer in time, so their calls are missing. One that is stopped, "
            f"or in a long call that holds the GIL, cannot answer.",
            stacklevel=3,
        )
