"""Remote functions: what `@remote` makes of a function."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, TypeVar, overload

from aliquot._api.calls.code import Code
from aliquot._api.calls.signatures import Signature, parameters_of
from aliquot._api.options import specs
from aliquot._api.options.checks import check_task_options
from aliquot._client import current, submit
from aliquot._wire.specs import TaskSpec

if TYPE_CHECKING:
    from aliquot._api.calls.typed_calls import Takes1, Takes2, Takes3, Takes4
    from aliquot._api.graphs.nodes import FunctionNode
    from aliquot._core import Invoker, ObjectRef


_P = ParamSpec("_P")
_R = TypeVar("_R")  # What `.remote()` returns: a reference, or a stream.
_Rest = ParamSpec("_Rest")
_A = TypeVar("_A")
_B = TypeVar("_B")
_C = TypeVar("_C")
_D = TypeVar("_D")
_DEFAULT_RETRIES = 3
_UNROUTED: tuple[Any, Any] = (object(), None)


class _AsyncFunctionError(TypeError, ValueError):
    """Programs that were written for Ray expect a ValueError."""


class RemoteFunction(Generic[_P, _R]):
    """Call it with `.remote(...)`, which returns at once with a reference to the result."""

    _route: tuple[current.Context, Invoker] = _UNROUTED

    def __init__(self, function: Callable[_P, Any], options: Mapping[str, Any]) -> None:
        self._name = getattr(function, "__name__", None) or type(function).__name__
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise _AsyncFunctionError(
                f"{self._name} is `async def`, which only an actor's method can be. "
                f"Make it one, or wrap it in a plain function that calls asyncio.run()."
            )
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._code = Code(function)
        self._signature = Signature(self._name, parameters_of(function))
        self._is_generator = inspect.isgeneratorfunction(function)
        self._options = specs.overlay({}, options, check_task_options(options))

    if TYPE_CHECKING:

        def _called_as(self, *args: _P.args, **kwargs: _P.kwargs) -> Any: ...

    @overload
    def remote(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...
    @overload
    def remote(
        self: Takes1[_A, _Rest], a: _A | ObjectRef[_A], /, *args: _Rest.args, **kwargs: _Rest.kwargs
    ) -> _R: ...
    @overload
    def remote(
        self: Takes2[_A, _B, _Rest],
        a: _A | ObjectRef[_A],
        b: _B | ObjectRef[_B],
        /,
        *args: _Rest.args,
        **kwargs: _Rest.kwargs,
    ) -> _R: ...
    @overload
    def remote(
        self: Takes3[_A, _B, _C, _Rest],
        a: _A | ObjectRef[_A],
        b: _B | ObjectRef[_B],
        c: _C | ObjectRef[_C],
        /,
        *args: _Rest.args,
        **kwargs: _Rest.kwargs,
    ) -> _R: ...
    @overload
    def remote(
        self: Takes4[_A, _B, _C, _D, _Rest],
        a: _A | ObjectRef[_A],
        b: _B | ObjectRef[_B],
        c: _C | ObjectRef[_C],
        d: _D | ObjectRef[_D],
        /,
        *args: _Rest.args,
        **kwargs: _Rest.kwargs,
    ) -> _R: ...
    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function in a worker, and return at once with a reference to its result.

        A generator gives a stream, and `num_returns` above 1 a list of references. A reference among the
        arguments arrives as its value.

        Raises:
            TypeError: The arguments do not fit the function's parameters, or cannot be pickled.
            ValueError: The options ask for more than any bundle of the placement group holds.
        """
        context, invoker = self._route
        if context is not current.context:
            invoker = self._find_route()
        return invoker.invoke(args, kwargs)

    @overload
    def options(self, *, num_returns: int | str, **options: Any) -> RemoteFunction[_P, Any]: ...
    @overload
    def options(self, **options: Any) -> RemoteFunction[_P, _R]: ...
    def options(self, **options: Any) -> Any:
        """The same function with other options, such as `num_gpus`. None restores a default."""
        copy: RemoteFunction[_P, _R] = object.__new__(type(self))
        vars(copy).update(self.__getstate__())
        copy._options = specs.overlay(self._options, options, check_task_options(options))
        return copy

    def bind(self, /, *args: Any, **kwargs: Any) -> FunctionNode:
        """Add this call to a graph, and return its node. Nothing runs until the graph's `execute`."""
        from aliquot._api.graphs.nodes import FunctionNode  # Most programs build no graph.

        self._signature.check(args, kwargs)
        return FunctionNode(self, args, kwargs)

    def _remote(self, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        return self.options(**options).remote(*args or (), **kwargs or {})

    @property
    def _default_options(self) -> dict[str, Any]:
        self._route = _UNROUTED  # Frameworks update the options in place.
        return self._options

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self._name} is a remote function. Call it as {self._name}.remote(...).")

    def __repr__(self) -> str:
        return f"<remote function {self._name}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_route"}

    def _find_route(self) -> Invoker:
        context, options = current.require(), self._options
        client = context.client
        request = specs.request_for(self._name, options, context, is_actor=False)
        function, pins = self._code.packed(client)
        # Only a process's exit is sure to free a GPU's memory.
        max_calls = options.get("max_calls", int("GPU" in dict(request.needs.amounts)))
        retries = options["max_retries"] if "max_retries" in options else _default_retries()
        spec = specs.call_spec(self._name, options, self._is_generator, client)._replace(
            function=function,
            function_id=self._code.id,
            max_calls=max_calls,
            captures_children=request.captures_children,
        )
        lane = client.routes.task_lane(TaskSpec(request.needs, request.runtime_env, max_calls, retries != 0))
        invoker = submit.invoker(client, lane, spec, retries, pins, self._signature)
        self._route = context, invoker
        return invoker


def _default_retries() -> int:
    setting = os.environ.get("RAY_TASK_MAX_RETRIES")
    if not setting:
        return _DEFAULT_RETRIES
    if not (setting.isdecimal() or setting == "-1"):
        raise ValueError(f"RAY_TASK_MAX_RETRIES is {setting!r}. Set a whole number, or -1 for no limit.")
    return int(setting)
