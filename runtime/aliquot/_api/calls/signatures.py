"""Refuses wrong arguments at `.remote()`, where the mistake was made."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from aliquot._signature import signature_of

Parameters = tuple[tuple[str, int, bool], ...]  # Name, kind, and whether it has a default.
ANYTHING: Parameters = (
    ("args", inspect.Parameter.VAR_POSITIONAL, False),
    ("kwargs", inspect.Parameter.VAR_KEYWORD, False),
)
MOST_SHAPES = 64


def parameters_of(function: Callable[..., Any], bound: bool = False) -> Parameters:
    """As plain data, which travels in an actor's handle. With `bound`, the first one is `self`."""
    try:
        # A decorator may supply some arguments itself, so what it wraps does not count.
        listed = list(signature_of(function, follow_wrapped=False).parameters.values())
    except (TypeError, ValueError):
        return ANYTHING
    if bound and listed and listed[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        del listed[0]
    return tuple((each.name, int(each.kind), each.default is not each.empty) for each in listed)


class Signature:
    def __init__(self, name: str, parameters: Parameters) -> None:
        self._name, self._parameters = name, parameters
        self._accepted: set[tuple[Any, ...]] = set()

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        shape = (len(args), *kwargs)
        if shape in self._accepted:
            return
        empty = inspect.Parameter.empty
        signature = inspect.Signature(
            [
                inspect.Parameter(name, kind, default=None if optional else empty)  # type: ignore[arg-type]
                for name, kind, optional in self._parameters
            ]
        )
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._name}.remote(): {error}") from None
        if len(self._accepted) < MOST_SHAPES:
            self._accepted.add(shape)
