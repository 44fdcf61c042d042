"""This process's connection to the runtime, and the work that it is doing."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from aliquot import _runtime_env

if TYPE_CHECKING:
    from aliquot._client.client import Client
    from aliquot._client.session import Session, Settings
    from aliquot._core import ObjectRef


LAST_CALLS_SECONDS = 10.0


class Context(NamedTuple):
    """All that decides where a `.remote()` goes, besides its options. Cached routes compare identity."""

    client: Client
    captured_group: int = 0


context: Context | None = None
worker: Any = None  # In a worker process, its `Worker`.
running_call: ContextVar[Any] = ContextVar("running_call", default=None)
starting = threading.RLock()  # Held while `context` is being made or unmade.
after_begin: list[Callable[[], object]] = []  # Called each time that this process becomes a driver.
adapt_stream: Callable[[Iterable[object]], Iterable[object]] = iter  # A worker streams what this returns.

_session: Session | None = None  # In a driver.
inherited: list[tuple[Client, Session | None]] = []  # From the processes that this one was forked from.


def require() -> Context:
    """The context, after an `init()` if there has been none."""
    if context is None:
        with starting:
            if context is None:
                begin()
    assert context is not None
    return context


def client() -> Client:
    return (context or require()).client


def successor(stale: Client) -> Client:
    """A forked child's own client for the runtime of one that it inherited. Or raises `stale`'s failure."""
    own = client() if stale.inherited else stale
    if own is stale or own.address != stale.address:
        stale.requests.raise_if_failed()
    return own


def install(client: Client) -> None:
    """Make `client` the one through which this process calls, and unpickles references."""
    global context
    client.values.restore_reference, client.values.origin = _restore_reference, client.origin
    context = Context(client)


def begin(settings: Settings | None = None) -> None:
    """Become a driver. By default a forked child joins its parent's runtime. Call with `starting` held."""
    global _session
    from aliquot._client import session  # Workers have no use for it.

    if settings is None and inherited:  # A second runtime would share out the same GPUs again.
        settings = _as_child_of(*inherited[-1][0].origin)
    _session = session.begin(settings or session.Settings())
    install(_session.client)
    _runtime_env.watch_imports(_route_anew)
    atexit.unregister(end)
    atexit.register(end)
    if inherited or (
        settings and settings.parent
    ):  # A data loader's worker, say, which reports to an actor and returns at once.
        atexit.register(_finish_actor_calls)
        if util := sys.modules.get("multiprocessing.util"):  # Its children skip `atexit`.
            util.Finalize(None, _finish_actor_calls, exitpriority=0)
    for hook in after_begin:
        hook()


def end() -> None:
    """Stop being a driver. In any other process, this does nothing."""
    global context, _session
    with starting:
        ending = _session
        if ending is None:
            return
        try:
            ending.leave()
        finally:
            context = _session = None
            _runtime_env.leave_job()
            ending.close()


def set_for_workers(variables: Mapping[str, str]) -> None:
    """In a driver: give later calls' workers these variables, as if they had been set before `init`."""
    changed = {name: value for name, value in variables.items() if os.environ.get(name) != value}
    os.environ.update(changed)
    if changed and context is not None:
        _runtime_env.add_late_variables(changed)
        _route_anew()


def _route_anew() -> None:
    """The driver's code has changed. This runs inside an import, where waiting could deadlock."""
    global context
    if starting.acquire(blocking=False):
        try:
            context = context and context._replace()
        finally:
            starting.release()


def _finish_actor_calls() -> None:
    if context is not None:
        context.client.finish_actor_calls(LAST_CALLS_SECONDS)


def _as_child_of(address: str, namespace: str, client: int) -> Settings:
    from aliquot._client.session import Settings

    return Settings(address=address, namespace=namespace, parent=client)


def _restore_reference(id: int, *origin: Any) -> ObjectRef[Any]:
    if context is None and origin:  # In a spawned process, say. A new runtime would not know the id.
        from aliquot._wire import local

        with starting:
            if context is None and origin[0] in local.find_all():
                begin(_as_child_of(*origin))
    return client().references.adopt(id)


def _forget_in_child() -> None:
    """A forked child has no threads of ours, and must not speak on its parent's sockets."""
    global context, worker, starting, _session
    if context is not None:
        context.client.abandon()
        inherited.append((context.client, _session))
    context, worker, starting, _session = None, None, threading.RLock(), None


os.register_at_fork(after_in_child=_forget_in_child)
