"""For type checkers only: how a remote function's first parameters are told apart from the rest.

A ParamSpec cannot say "or a reference to that", so `.remote()` has an overload for each of these.
"""

from typing import Any, ParamSpec, Protocol, TypeVar

A = TypeVar("A", contravariant=True)
B = TypeVar("B", contravariant=True)
C = TypeVar("C", contravariant=True)
D = TypeVar("D", contravariant=True)
Rest = ParamSpec("Rest")


class Takes1(Protocol[A, Rest]):
    def _called_as(self, a: A, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Any: ...


class Takes2(Protocol[A, B, Rest]):
    def _called_as(self, a: A, b: B, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Any: ...


class Takes3(Protocol[A, B, C, Rest]):
    def _called_as(self, a: A, b: B, c: C, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Any: ...


class Takes4(Protocol[A, B, C, D, Rest]):
    def _called_as(self, a: A, b: B, c: C, d: D, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Any: ...
