"""A trial's function, with what `with_parameters` and `with_resources` attach to it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from aliquot.tune.execution.placement_groups import PlacementGroupFactory

Resources = Mapping[str, Any] | PlacementGroupFactory


@dataclass(frozen=True)
class Trainable:
    function: Callable[..., Any]
    name: str
    resources: PlacementGroupFactory | Callable[[dict[str, Any]], Resources] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def resources_for(self, config: dict[str, Any]) -> PlacementGroupFactory:
        return _as_factory(
            self.resources(config) if callable(self.resources) else self.resources or {"CPU": 1}
        )

    def check_signature(self) -> None:
        try:
            inspect.signature(self.function).bind({})
        except TypeError as error:
            raise TypeError(
                f"{self.name} cannot be called with just a config ({error}). "
                f"Write it as {self.name}(config), and pass more with tune.with_parameters."
            ) from None


def as_trainable(function: Any) -> Trainable:
    if isinstance(function, Trainable):
        return function
    if isinstance(function, type) or not callable(function) or hasattr(function, "remote"):
        raise TypeError(f"A trainable must be a plain function that takes a config, not {function!r}.")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{function!r} is async. Wrap it: lambda config: asyncio.run(train(config)).")
    named = function.func if isinstance(function, functools.partial) else function
    return Trainable(function, getattr(named, "__name__", type(named).__name__).strip("<>"))


def _as_factory(resources: Any) -> PlacementGroupFactory:
    if isinstance(resources, PlacementGroupFactory):
        return resources
    if not isinstance(resources, Mapping):
        raise TypeError(
            f"A trial's resources are a dict such as {{'cpu': 2, 'gpu': 0.5}} or a PlacementGroupFactory, "
            f"not {resources!r}."
        )
    bundle = dict(resources)
    custom = bundle.pop("custom_resources", None) or {}
    return PlacementGroupFactory([{**bundle, **custom}])


def with_parameters(trainable: Callable[..., Any], **parameters: Any) -> Callable[..., Any]:
    """Pass keyword arguments to every trial. They are stored once, and large arrays are shared, read-only."""
    inner = as_trainable(trainable)
    return replace(inner, function=functools.partial(inner.function, **parameters))


def with_resources(
    trainable: Callable[..., Any], resources: Resources | Callable[[dict[str, Any]], Resources]
) -> Callable[..., Any]:
    """Say what each trial reserves: a dict, a `PlacementGroupFactory`, or a function of the config."""
    return replace(
        as_trainable(trainable), resources=resources if callable(resources) else _as_factory(resources)
    )
