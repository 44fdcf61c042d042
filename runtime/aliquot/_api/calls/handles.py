"""Handles to actors, and their methods."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, NoReturn, TypeVar

from aliquot._api.calls import methods
from aliquot._api.calls.method_lookup import MethodLookup
from aliquot._api.calls.methods import Interface
from aliquot._api.calls.signatures import Signature
from aliquot._api.options import specs
from aliquot._api.options.checks import check_method_options
from aliquot._client import submit
from aliquot._client.state.actor_lane import ActorLane
from aliquot._core import Invoker, ObjectRef
from aliquot._ids import ActorID
from aliquot._spelling import hint
from aliquot._wire.payloads import failure

T = TypeVar("T", covariant=True)


class ActorMethod:
    """`handle.name`. Call it with `.remote(...)`. Like its handle, it keeps the actor alive."""

    def __init__(
        self, ref: ObjectRef[Any], interface: Interface, name: str, options: Mapping[str, Any]
    ) -> None:
        self._ref, self._interface, self._name, self._options = ref, interface, name, options
        self._invoker: Invoker | None = None

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method, and return at once with a reference to its result; for a generator, a stream.

        A reference among the arguments arrives as its value.

        Raises:
            TypeError: The arguments do not fit the method's parameters, or cannot be pickled.
            PendingCallsLimitExceeded: This process already has the actor's `max_pending_calls` waiting.
        """
        return (self._invoker or self._find_route()).invoke(args, kwargs)

    def options(self, **options: Any) -> ActorMethod:
        """The same method with other options, such as `num_returns`. Those not given stay as they are."""
        return ActorMethod(
            self._ref, self._interface, self._name, {**self._options, **check_method_options(options)}
        )

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """Add this call to a graph, and return its node; with several results, a node for each."""
        from aliquot._api.graphs.nodes import ClassMethodNode, ResultNode  # Most programs build no graph.

        method, signature = self._declared()
        signature.check(args, kwargs)
        node = ClassMethodNode(self, args, kwargs)
        count = {**method.options, **self._options}.get("num_returns", 1)
        is_several = isinstance(count, int) and count > 1
        return tuple(ResultNode(node, index) for index in range(count)) if is_several else node

    def _remote(self, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        return self.options(**options).remote(*args or (), **kwargs or {})

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self._name} is an actor's method. Call it as handle.{self._name}.remote(...).")

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMethod, (self._ref, self._interface, self._name, self._options)

    def _declared(self) -> tuple[methods.Method, Signature]:
        return methods.decode(self._interface.class_name, self._interface.methods)[self._name]

    def _kill_actor(self) -> None:
        kill(ActorHandle(self._ref, self._interface))

    def _find_route(self) -> Invoker:
        client, interface = self._ref._client, self._interface
        method, signature = self._declared()
        options = {"enable_task_events": interface.recorded, **method.options, **self._options}
        name = f"{interface.class_name}.{self._name}"
        spec = specs.call_spec(name, options, method.is_generator, client)._replace(method=self._name)
        check_concurrency_group(name, spec.concurrency_group, interface.concurrency_groups)
        retries = options.get("max_task_retries", interface.max_task_retries)
        lane = lane_of(self._ref, interface)
        self._invoker = submit.invoker(client, lane, spec, retries, (self._ref,), signature)
        return self._invoker


class ActorHandle(MethodLookup[ActorMethod], Generic[T]):
    """A way to call one actor. It can be passed and pickled; the actor ends when the last one goes."""

    def __init__(self, ref: ObjectRef[Any], interface: Interface) -> None:
        self._aliquot_ref, self._aliquot_interface = ref, interface

    @property
    def _actor_id(self) -> ActorID:
        return ActorID(self._aliquot_ref._id)

    _ray_actor_id = _actor_id

    def _aliquot_method(self, name: str) -> ActorMethod:
        interface = self._aliquot_interface
        known = methods.decode(interface.class_name, interface.methods)
        if name not in known:
            public = [each for each in known if not each.startswith("__")]
            raise AttributeError(
                f"The actor {interface.class_name} has no method {name!r}. {hint(name, public)}"
            )
        return ActorMethod(self._aliquot_ref, interface, name, {})

    def __dir__(self) -> list[str]:
        return [
            "__init__",
            *methods.decode(self._aliquot_interface.class_name, self._aliquot_interface.methods),
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_handle, (self._aliquot_ref, tuple(self._aliquot_interface))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and self._aliquot_ref == other._aliquot_ref

    def __hash__(self) -> int:
        return hash(self._aliquot_ref)

    def __repr__(self) -> str:
        return f"Actor({self._aliquot_interface.class_name}, {self._aliquot_ref.hex()})"


ActorProxy = ActorHandle  # Ray's name for a handle in annotations: `ActorProxy[Counter]`.


def kill(actor: ActorHandle[Any], *, no_restart: bool = True) -> None:
    """Kill an actor and its child processes now, and fail its unfinished calls. No exit hook runs.

    Args:
        actor: Its handle.
        no_restart: With False, the actor is restarted if its `max_restarts` allows.

    Raises:
        ValueError: `actor` is not a handle.
    """
    ref = reference_of(actor, "kill")
    client = ref._client
    if client.inherited:
        client.requests.raise_if_failed()
    if client.failure is not None:
        return
    death = failure("ActorDiedError", f"{actor!r} died: kill() was called on it.", actor_id=ref.hex())
    with client.lock:
        client.poller.flush()
        client.routes.kill_actor(ref._id, death if no_restart else None)


def restore_handle(ref: ObjectRef[Any], interface: tuple[Any, ...]) -> ActorHandle[Any]:
    return ActorHandle(ref, Interface(*interface))


def lane_of(ref: ObjectRef[Any], interface: Interface, watch: bool = True) -> ActorLane:
    return ref._client.routes.actor_lane(ref._id, interface.ordered, interface.max_pending_calls, watch)


def reference_of(handle: object, function: str) -> ObjectRef[Any]:
    if not isinstance(handle, ActorHandle):
        fix = " To stop a task, use cancel()." if isinstance(handle, ObjectRef) else ""
        raise ValueError(f"{function}() takes an actor's handle, not {type(handle).__name__}.{fix}")
    return handle._aliquot_ref


def check_concurrency_group(method: str, group: str, groups: tuple[str, ...]) -> None:
    if group and group not in groups:
        raise ValueError(
            f"{method} names the concurrency group {group!r}, but its actor has {list(groups) or 'none'}. "
            f"Declare it: @remote(concurrency_groups={{{group!r}: 1}})."
        )
