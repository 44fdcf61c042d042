"""The type that a checker gives `handle.name` once it knows the method."""

from typing import Any, NoReturn, ParamSpec, TypeVar

from aliquot._api.calls.functions import RemoteFunction
from aliquot._api.calls.handles import ActorMethod

P = ParamSpec("P")
R = TypeVar("R")


class RemoteMethod(RemoteFunction[P, R], ActorMethod):  # type: ignore[misc]
    """Its `.remote(...)` is checked as a remote function's is."""

    def bind(self, /, *args: Any, **kwargs: Any) -> Any: ...

    # The real one only raises. A checker would accept the call, and skip the code after it as unreachable.
    def __call__(self, *args: Any, use_dot_remote: NoReturn) -> Any: ...  # type: ignore[override]
