"""How a handle's attributes become methods.

This is a module of its own so that `aliquot stubs` can replace it, for pyright, by one that names them.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

M = TypeVar("M")


class MethodLookup(Generic[M]):
    _aliquot_method: Callable[..., M]

    def __getattr__(self, name: str) -> M:
        if name.startswith("_aliquot_"):
            raise AttributeError(name)
        method = vars(self)[name] = self._aliquot_method(name)
        return method
