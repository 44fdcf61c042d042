"""The `remote` decorator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from aliquot.actor import ActorClass
from aliquot.remote_function import RemoteFunction

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class _Decorator(Protocol):
    @overload
    def __call__(self, target: type[T], /) -> ActorClass[T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: Callable[P, R], /) -> RemoteFunction[P, R]: ...


@overload
def remote(target: type[T], /, **options: Any) -> ActorClass[T]: ...  # type: ignore[overload-overlap]
@overload
def remote(target: Callable[P, R], /, **options: Any) -> RemoteFunction[P, R]: ...
@overload
def remote(**options: Any) -> _Decorator: ...
def remote(*targets: Any, **options: Any) -> Any:
    """Make a function a remote function, or a class an actor class: `@remote`, or `@remote(num_gpus=0.5)`."""
    if not targets:
        return lambda target: remote(target, **options)
    target = targets[0]
    if isinstance(target, RemoteFunction | ActorClass):
        raise TypeError(f"{target!r} is remote already. To change its options, use .options(...).")
    if len(targets) > 1 or not callable(target):
        raise TypeError(
            f"remote() takes one function or class, or options by name as in @remote(num_gpus=1), not {targets!r}."
        )
    return ActorClass(target, options) if isinstance(target, type) else RemoteFunction(target, options)
