"""A trial's function or class, with what `with_parameters` and `with_resources` attach to it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from aliquot._signature import signature_of
from aliquot.tune._trial.trainable import Trainable, overrides, with_setup_arguments
from aliquot.tune.execution.placement_groups import PlacementGroupFactory

Resources = Mapping[str, Any] | PlacementGroupFactory


@dataclass(frozen=True)
class TrainableSpec:
    function: Any  # Or a subclass of Trainable.
    name: str
    resources: PlacementGroupFactory | Callable[[dict[str, Any]], Resources] | None = None
    setup_arguments: Mapping[str, Any] | None = field(default=None, repr=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return with_setup_arguments(self.function, self.setup_arguments)(*args, **kwargs)

    @property
    def is_class(self) -> bool:
        return isinstance(self.function, type)

    @property
    def can_save(self) -> bool:
        """Whether it makes a checkpoint when asked. A function makes them when it chooses."""
        return self.is_class and overrides(self.function, "save_checkpoint")

    @property
    def resources_vary(self) -> bool:
        if self.resources is None:
            return self.is_class and overrides(self.function, "default_resource_request")
        return callable(self.resources)

    def resources_for(self, config: dict[str, Any]) -> PlacementGroupFactory:
        if callable(self.resources):
            return _as_factory(self.resources(config))
        asked = self.resources or (self.is_class and self.function.default_resource_request(config))
        return _as_factory(asked or {"CPU": 1})

    def check_signature(self) -> None:
        if self.is_class and not overrides(self.function, "step"):
            raise TypeError(f"{self.name} needs a step() that trains a little and returns a dict of metrics.")
        try:
            signature_of(self.function).bind({})
        except TypeError as error:
            raise TypeError(
                f"{self.name} cannot be called with just a config ({error}). "
                f"Write it as {self.name}(config), and pass more with tune.with_parameters."
            ) from None


def as_spec(function: Any) -> TrainableSpec:
    if isinstance(function, TrainableSpec):
        return function
    if isinstance(function, type) and issubclass(function, Trainable):
        return TrainableSpec(function, function.__name__)
    if isinstance(function, type) or not callable(function) or hasattr(function, "remote"):
        raise TypeError(
            "A trainable must be a plain function that takes a config, or a subclass of tune.Trainable, "
            f"not {function!r}."
        )
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{function!r} is async. Wrap it: lambda config: asyncio.run(train(config)).")
    named = function.func if isinstance(function, functools.partial) else function
    return TrainableSpec(function, getattr(named, "__name__", type(named).__name__).strip("<>"))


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
    """Pass keyword arguments to every trial. They are stored once, and large arrays are shared, read-only.

    Args:
        trainable: A function, which gets them after its config, or a `Trainable`, whose `setup` does.
        parameters: Values too large for the search space, such as a data set.
    """
    inner = as_spec(trainable)
    if not inner.is_class:
        return replace(inner, function=functools.partial(inner.function, **parameters))
    return replace(inner, setup_arguments={**(inner.setup_arguments or {}), **parameters})


def with_resources(
    trainable: Callable[..., Any], resources: Resources | Callable[[dict[str, Any]], Resources]
) -> Callable[..., Any]:
    """Say what each trial reserves.

    Args:
        trainable: A function or a `Trainable`.
        resources: A dict such as `{"cpu": 2, "gpu": 0.5}`, a `PlacementGroupFactory`, or a function from
            the config to either.
    """
    return replace(as_spec(trainable), resources=resources if callable(resources) else _as_factory(resources))
