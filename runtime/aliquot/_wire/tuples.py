"""`typing.NamedTuple`, but quicker to declare.

The standard one compiles a constructor for each class. The protocol has well over a hundred classes, and the
driver, the agent and the fork server each declare them all, which took a sixth of a cold start.
"""

from collections import namedtuple
from collections.abc import Iterable
from functools import cache
from types import FunctionType
from typing import TYPE_CHECKING, Any


class _Tuple(tuple[Any, ...]):
    __slots__ = ()
    _fields: tuple[str, ...]

    @classmethod
    def _make(cls, values: Iterable[Any]) -> Any:
        made = tuple.__new__(cls, values)
        if len(made) != len(cls._fields):
            raise TypeError(f"a {cls.__name__} has {len(cls._fields)} fields, not {len(made)}")
        return made

    def _replace(self, /, **changes: Any) -> Any:
        made = tuple.__new__(type(self), map(changes.pop, self._fields, self))
        if changes:
            raise TypeError(f"a {type(self).__name__} has no field {next(iter(changes))}")
        return made

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
        return f"{type(self).__name__}({fields})"


@cache
def _standard(length: int) -> Any:
    """Classes of one length share its compiled constructor and its getters, under their own names."""
    return namedtuple("Standard", [f"field{at}" for at in range(length)])


def _declare(name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    cls: Any = type(name, (_Tuple,), {**namespace, "__slots__": ()})
    fields = cls._fields = tuple(cls.__annotations__)
    cls.__match_args__ = fields  # type: ignore[misc]
    cls._field_defaults = {field: namespace[field] for field in fields if field in namespace}
    if tuple(cls._field_defaults) != fields[len(fields) - len(cls._field_defaults) :]:
        raise TypeError(f"{name} has a field without a default after one with a default.")
    standard = _standard(len(fields))
    code = standard.__new__.__code__.replace(co_varnames=("_cls", *fields))
    cls.__new__ = FunctionType(code, standard.__new__.__globals__, name, (*cls._field_defaults.values(),))
    for field, getter in zip(fields, standard._fields, strict=True):
        setattr(cls, field, getattr(standard, getter))
    return cls


class _Declaring(type):
    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
        return _declare(name, bases, namespace)


if TYPE_CHECKING:
    from typing import NamedTuple as NamedTuple
else:
    NamedTuple = type.__new__(_Declaring, "NamedTuple", (), {})
