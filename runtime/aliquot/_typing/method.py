"""The type that a checker gives `handle.name` once it knows the method."""

from typing import Any, ParamSpec, TypeVar

from aliquot._api.calls.functions import RemoteFunction
from aliquot._api.calls.handles import ActorMethod

P = ParamSpec("P")
R = TypeVar("R")


class RemoteMethod(RemoteFunction[P, R], ActorMethod):  # type: ignore[misc]
    """Its `.remote(...)` is checked as a remote function's is."""

    def bind(self, /, *args: Any, **kwargs: Any) -> Any: ...
