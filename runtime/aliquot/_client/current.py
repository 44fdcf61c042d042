"""This process's connection to the runtime, and the work that it is doing."""

from __future__ import annotations

import os
import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from aliquot._client.client import Client


class Context(NamedTuple):
    """All that decides where a `.remote()` goes, besides its options. Cached routes compare identity."""

    client: Client
    captured_group: int = 0


context: Context | None = None
worker: Any = None  # In a worker process, its `Worker`.
running_call: ContextVar[Any] = ContextVar("running_call", default=None)
starting = threading.RLock()  # Held while `context` is being made or unmade.

_inherited: list[Context] = []


def require() -> Context:
    """The context, after an `init()` if there has been none."""
    if context is None:
        from aliquot._client import session

        with starting:
            if context is None:
                session.begin(session.Settings())
    assert context is not None
    return context


def client() -> Client:
    return (context or require()).client


def _forget_in_child() -> None:
    """A forked child has no threads of ours, and must not speak on its parent's sockets."""
    global context, worker, starting
    if context is not None:
        context.client.abandon()
        _inherited.append(context)
    context, worker, starting = None, None, threading.RLock()


os.register_at_fork(after_in_child=_forget_in_child)
