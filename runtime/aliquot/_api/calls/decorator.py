"""The `remote` decorator."""

# The overloads go from the particular to the general, and the first that matches is meant.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from aliquot._api.calls.actors import ActorClass
from aliquot._api.calls.functions import RemoteFunction
from aliquot._client.shell.generator import ObjectRefGenerator
from aliquot._core import ObjectRef

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class _Unknown:
    """Only a function with no known return type matches this, which keeps it from passing for a generator."""


class _Decorator(Protocol):
    @overload
    def __call__(self, target: type[T], /) -> ActorClass[T]: ...
    @overload
    def __call__(self, target: Callable[P, _Unknown], /) -> RemoteFunction[P, Any]: ...
    @overload
    def __call__(self, target: Callable[P, Iterator[R]], /) -> RemoteFunction[P, ObjectRefGenerator[R]]: ...
    @overload
    def __call__(self, target: Callable[P, R], /) -> RemoteFunction[P, ObjectRef[R]]: ...


@overload
def remote(target: type[T], /, **options: Any) -> ActorClass[T]: ...
@overload
def remote(target: Callable[P, Any], /, *, num_returns: Any, **options: Any) -> RemoteFunction[P, Any]: ...
@overload
def remote(target: Callable[P, _Unknown], /, **options: Any) -> RemoteFunction[P, Any]: ...
@overload
def remote(
    target: Callable[P, Iterator[R]], /, **options: Any
) -> RemoteFunction[P, ObjectRefGenerator[R]]: ...
@overload
def remote(target: Callable[P, R], /, **options: Any) -> RemoteFunction[P, ObjectRef[R]]: ...
@overload
def remote(*, num_returns: Any, **options: Any) -> Callable[[Callable[P, Any]], RemoteFunction[P, Any]]: ...
@overload
def remote(**options: Any) -> _Decorator: ...
def remote(*targets: Any, **options: Any) -> Any:
    """Make a function a remote function, or a class an actor class.

    Write `@remote`, or give options by name, as in `@remote(num_gpus=0.5)`.

    Raises:
        ValueError: An option is unknown or unsupported, or its value is out of range.
        TypeError: An option has the wrong type, or the target is `async def`, remote already or not callable.
    """
    if not targets:
        return lambda target: remote(target, **options)
    target = targets[0]
    if isinstance(target, RemoteFunction | ActorClass):
        raise TypeError(f"{target!r} is remote already. To change its options, use .options(...).")
    if len(targets) > 1 or not callable(target):
        raise TypeError(
            f"remote() takes one function or class, or options by name as in @remote(num_gpus=1), "
            f"not {targets!r}."
        )
    return ActorClass(target, options) if isinstance(target, type) else RemoteFunction(target, options)
