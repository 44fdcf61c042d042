"""Actors: what `@remote` makes of a class, and the functions that act on one."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, TypeVar, overload

from aliquot._api.calls import handles, methods
from aliquot._api.calls.code import Code
from aliquot._api.calls.handles import ActorHandle
from aliquot._api.calls.signatures import Signature, parameters_of
from aliquot._api.options import specs
from aliquot._api.options.checks import check_actor_options, check_method_options, option_names
from aliquot._client import current, submit
from aliquot._core import ObjectRef
from aliquot._wire import messages, queries
from aliquot._wire.specs import ActorSpec
from aliquot.exceptions import ActorAlreadyExistsError, AsyncioActorExit

if TYPE_CHECKING:
    from aliquot._api.graphs.nodes import ClassNode

_T = TypeVar("_T")
_P = ParamSpec("_P")
_F = TypeVar("_F", bound=Callable[..., Any])
_DEFAULT_ASYNC_CONCURRENCY = 1000


class _Class(Code):
    """A class, with what is learnt of it at its first use: programs add methods after decorating."""

    @functools.cached_property
    def methods(self) -> dict[str, methods.Method]:
        return methods.methods_of(self.target)

    @functools.cached_property
    def encoded_methods(self) -> bytes:
        return methods.encode(self.methods)

    @functools.cached_property
    def is_async(self) -> bool:
        has_async_method = any(each.is_async for each in self.methods.values())
        return has_async_method or inspect.iscoroutinefunction(self.target.__init__)

    @functools.cached_property
    def signature(self) -> Signature:
        cls = self.target
        is_bare = cls.__init__ is object.__init__ and cls.__new__ is object.__new__
        return Signature(cls.__name__, () if is_bare else parameters_of(cls.__init__, bound=True))


class ActorClassInheritanceException(TypeError):
    """A class tried to inherit from an actor class."""


class ActorClass(Generic[_T]):
    """`.remote(...)` starts an instance in a process of its own, and returns a handle at once."""

    def __init__(self, cls: type[_T], options: Mapping[str, Any]) -> None:
        self.__ray_actor_class__ = cls
        self.__name__, self.__module__, self.__doc__ = cls.__name__, cls.__module__, cls.__doc__
        self._aliquot_class = _Class(cls)
        self._aliquot_options = specs.overlay({}, options, check_actor_options(options))

    def remote(self, /, *args: Any, **kwargs: Any) -> ActorHandle[_T]:
        """Create the actor, and return its handle before the constructor has run.

        A reference among the arguments arrives as its value.

        Raises:
            TypeError: The arguments do not fit the constructor's parameters, or cannot be pickled.
            ValueError: The options ask for more than any bundle of the placement group holds.
            ActorAlreadyExistsError: A living actor of the namespace has this `name`.
        """
        options = self._aliquot_options
        if not options.get("get_if_exists"):
            return _create(self._aliquot_class, options, args, kwargs)
        if "name" not in options:
            raise ValueError("get_if_exists=True looks an actor up by name. Give name= too.")
        while True:  # Another process can create it, or it can die, between the two steps.
            if (found := _find(options["name"], options.get("namespace"))) is not None:
                return found
            with contextlib.suppress(ActorAlreadyExistsError):
                return _create(self._aliquot_class, options, args, dict(kwargs))

    def options(self, **options: Any) -> ActorClass[_T]:
        """The same class with other options, such as `num_gpus` or `name`. None restores a default."""
        copy: ActorClass[_T] = object.__new__(type(self))
        vars(copy).update(vars(self))
        copy._aliquot_options = specs.overlay(self._aliquot_options, options, check_actor_options(options))
        return copy

    def bind(self, /, *args: Any, **kwargs: Any) -> ClassNode:
        """Add the creation of this actor to a graph, and return its node."""
        from aliquot._api.graphs.nodes import ClassNode  # Most programs build no graph.

        self._aliquot_class.signature.check(args, kwargs)
        return ClassNode(self, args, kwargs)

    def _remote(self, args: Any = None, kwargs: Any = None, **options: Any) -> ActorHandle[_T]:
        return self.options(**options).remote(*args or (), **kwargs or {})

    @property
    def _default_options(self) -> dict[str, Any]:
        return self._aliquot_options  # Not a copy: frameworks update it in place.

    @property
    def __ray_metadata__(self) -> SimpleNamespace:
        """The plain class and its options, where frameworks look for them."""
        options = {name: self._aliquot_options.get(name) for name in option_names("actors")}
        return SimpleNamespace(modified_class=self.__ray_actor_class__, class_name=self.__name__, **options)

    def __dir__(self) -> list[str]:
        inherited = (name for name in dir(self.__ray_actor_class__) if not name.startswith("__"))
        return sorted({*super().__dir__(), *inherited})

    def __getattr__(self, name: str) -> Any:
        """The class's constants, static methods and class methods."""
        if name.startswith(("__", "_aliquot_")):
            raise AttributeError(name)
        return getattr(self.__ray_actor_class__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.__name__} is an actor class. Create one with {self.__name__}.remote(...).")

    def __mro_entries__(self, bases: tuple[Any, ...]) -> NoReturn:
        raise ActorClassInheritanceException(
            f"{self.__name__} is an actor class, and cannot be inherited from. "
            f"Inherit from a plain class, and put @remote on the subclass."
        )

    def __repr__(self) -> str:
        return f"<actor class {self.__name__}>"


@overload
def method(function: _F, /) -> _F: ...
@overload
def method(*, num_returns: Any, **options: Any) -> Callable[[Callable[_P, Any]], Callable[_P, Any]]: ...
@overload
def method(**options: Any) -> Callable[[_F], _F]: ...
def method(*functions: Any, **options: Any) -> Any:
    """Give an actor's method its own options: `@method(num_returns=2)`. A bare `@method` changes nothing.

    Raises:
        ValueError: An option is unknown, or its value is out of range.
        TypeError: An option has the wrong type, or was not given by name.
    """
    if len(functions) > 1 or not all(callable(getattr(each, "__func__", each)) for each in functions):
        raise TypeError(f"method() takes options by name, as in @method(num_returns=2), not {functions!r}.")
    checked = check_method_options(options)

    def annotate(function: _F) -> _F:
        plain = getattr(function, "__func__", function)
        setattr(plain, methods.OPTIONS_ATTRIBUTE, getattr(plain, methods.OPTIONS_ATTRIBUTE, {}) | checked)
        return function

    return annotate(functions[0]) if functions else annotate


def get_actor(name: str, namespace: str | None = None) -> ActorHandle[Any]:
    """Return a handle to the living actor that was created with this `name`.

    Args:
        name: Its `name` option.
        namespace: Where to look. By default, this program's namespace.

    Raises:
        ValueError: There is no such actor.
    """
    found = _find(name, namespace)
    if found is None:
        where = namespace or current.client().identity.namespace
        raise ValueError(
            f"No actor is named {name!r} in the namespace {where!r}. It may not exist yet, have died "
            f"with its last handle, or be elsewhere: see util.list_named_actors(all_namespaces=True)."
        )
    return found


def exit_actor() -> NoReturn:
    """End the actor that calls this. Its unfinished calls fail, its exit hooks run, and it is not restarted.

    Raises:
        TypeError: The caller is not an actor.
    """
    worker = current.worker
    if worker is None or worker.actor is None:
        raise TypeError("exit_actor() was called outside an actor. To end another actor, use kill().")
    worker.exit("it called exit_actor()")
    raise AsyncioActorExit("exit_actor() was called.") if worker.actor.is_async else SystemExit(0)


def _find(name: str, namespace: str | None) -> ActorHandle[Any] | None:
    if not name or namespace == "":
        raise ValueError(f"An actor's name and namespace cannot be empty, as in {name!r} and {namespace!r}.")
    if not isinstance(name, str) or not isinstance(namespace, str | None):
        raise TypeError(f"An actor's name and namespace must be strings, not {name!r} and {namespace!r}.")
    client = current.client()
    with client.lock:
        client.background.run_chores()  # A handle that was just dropped takes its name along.
    found = client.ask(queries.NamedActor(name, namespace or client.identity.namespace))
    if found is None:
        return None
    with client.lock:
        return handles.restore_handle(client.references.inherit(found[0]), found[1])


def _create(code: _Class, options: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    context = current.require()
    client, name = context.client, code.target.__name__
    client.requests.raise_if_failed()
    code.signature.check(args, kwargs)
    request = specs.request_for(name, options, context, is_actor=True)
    is_async = code.is_async
    concurrency = options.get("max_concurrency", _DEFAULT_ASYNC_CONCURRENCY if is_async else 1)
    interface = _interface(code, options, concurrent=is_async or concurrency > 1)
    arguments, inputs = submit.split_inputs(client, args, kwargs)
    for _, input in inputs:
        client.references.share(input)
    packed, _pins = client.values.pack(arguments)  # They must last until the controller has been told.
    ref = client.references.new()
    spec = ActorSpec(
        id=ref._id,
        class_name=name,
        needs=request.needs,
        runtime_env=request.runtime_env,
        cls=code.packed(client)[0],
        arguments=packed,
        inputs=tuple((place, input._id) for place, input in inputs),
        name=options.get("name", ""),
        namespace=options.get("namespace", client.identity.namespace),
        detached=options.get("lifetime") == "detached",
        max_restarts=options.get("max_restarts", 0),
        is_async=is_async,
        max_concurrency=concurrency,
        concurrency_groups=options.get("concurrency_groups", {}),
        captures_children=request.captures_children,
        interface=interface,
        labels=tuple(options.get("_labels", {}).items()),
    )
    _register(ref, spec, interface)
    return ActorHandle(ref, interface)


def _interface(code: _Class, options: Mapping[str, Any], concurrent: bool) -> methods.Interface:
    name, groups = code.target.__name__, tuple(options.get("concurrency_groups", ()))
    for method_name, each in code.methods.items():
        handles.check_concurrency_group(
            f"{name}.{method_name}", each.options.get("concurrency_group", ""), groups
        )
        if each.options.get("tensor_transport") and options.get("enable_tensor_transport") is False:
            raise ValueError(
                f"{name}.{method_name} has a tensor_transport, but the actor has "
                f"enable_tensor_transport=False. Remove one."
            )
    out_of_order = options.get("allow_out_of_order_execution", concurrent or bool(groups))
    if concurrent and not out_of_order:
        raise ValueError(
            f"{name} is async or threaded, so allow_out_of_order_execution cannot be False. Leave it out."
        )
    return methods.Interface(
        name,
        code.encoded_methods,
        not out_of_order,
        options.get("max_pending_calls") or -1,
        options.get("max_task_retries", 0),
        groups,
        options.get("enable_task_events", True),
    )


def _register(ref: ObjectRef[Any], spec: ActorSpec, interface: methods.Interface) -> None:
    client = ref._client
    with client.lock:
        client.background.run_chores()  # An actor whose handle was just dropped gives up its name and GPU.
        client.references.note_held(ref)
        handles.lane_of(ref, interface, watch=False)
        if not spec.name:
            client.send(messages.CreateActor(0, spec))
            return
        created = client.requests.request(lambda reply: messages.CreateActor(reply, spec))
    if not client.waiting.answer(created):
        with client.lock:
            client.routes.actor_lanes.pop(spec.id, None)
        raise ActorAlreadyExistsError(
            f"The name {spec.name!r} is taken in the namespace {spec.namespace!r}. "
            f"Use get_actor(), pass get_if_exists=True, or choose another name."
        )
