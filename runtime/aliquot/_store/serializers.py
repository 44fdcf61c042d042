"""Serializers that a program registers for its own classes, and how other processes learn of them.

A registration travels with each value that it is used on, and with every remote function and actor class.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle

from aliquot._core import SERIALIZERS

T = TypeVar("T")

_PICKLED_NATIVELY = (type(None), bool, int, float, str, bytes, bytearray, tuple, list, dict, set, frozenset)


@dataclass(eq=False)
class _Registration:
    id: bytes
    cls: type
    serializer: Callable[[Any], Any]
    deserializer: Callable[[Any], Any]
    learned: bool = False

    def reduce(self, value: object) -> tuple[Any, ...]:
        return _load_after, (self, self.deserializer, self.serializer(value))

    @functools.cached_property
    def pickled(self) -> bytes:
        """Empty if it does not pickle. Values still travel from here, since that needs no `serializer`."""
        try:
            return cloudpickle.dumps((self.cls, self.serializer, self.deserializer))
        except Exception:
            return b""

    def __reduce__(self) -> tuple[Any, ...]:
        return _learn, (self.id, self.pickled)


registered: dict[type, _Registration] = SERIALIZERS
_met: set[bytes] = set()  # Each registration is learned once, so one that was withdrawn does not come back.
_withdrawn: set[bytes] = set()


def register_serializer(
    cls: type[T], *, serializer: Callable[[T], Any], deserializer: Callable[[Any], T]
) -> None:
    """Send instances of exactly `cls` as `serializer(instance)`, and rebuild them with `deserializer`.

    Use it for a class that does not pickle and that you cannot change. Register once, before the first
    call: the tasks and actors that this process starts use the same pair for their results, and so does
    any process that receives an instance. Raises `TypeError` for a built-in type such as `list`.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_serializer takes a class, not {cls!r}. Pass type(value).")
    if cls in _PICKLED_NATIVELY:
        raise TypeError(f"How {cls.__name__} is pickled cannot be changed. Register a class that wraps it.")
    for name, function in (("serializer", serializer), ("deserializer", deserializer)):
        if not callable(function):
            raise TypeError(f"{name} must be a function of one argument, not {function!r}.")
    registration = registered[cls] = _Registration(os.urandom(8), cls, serializer, deserializer)
    _met.add(registration.id)


def deregister_serializer(cls: type) -> None:
    """Pickle `cls` the ordinary way again, here and in remote functions that are first called after this.

    A class with no serializer is left as it is.
    """
    if registration := registered.pop(cls, None):
        _withdrawn.add(registration.id)


def with_serializers(code: object) -> object:
    """Something that unpickles as `code`, and brings this process's registrations along."""
    return _CodeWithSerializers(code) if registered or _withdrawn else code


@dataclass
class _CodeWithSerializers:
    code: object

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_after, (list(registered.values()), _withdraw, (frozenset(_withdrawn), self.code))


def _load_after(registrations: object, load: Callable[[Any], T], data: object) -> T:
    """Unpickling `registrations` is what makes this process learn them."""
    return load(data)


def _learn(id: bytes, pickled: bytes) -> None:
    if id in _met:
        return
    _met.add(id)
    with contextlib.suppress(
        Exception
    ):  # A worker in another environment may lack the class, and its values.
        cls, serializer, deserializer = pickle.loads(pickled)
        if cls not in registered or registered[cls].learned:
            registered[cls] = _Registration(id, cls, serializer, deserializer, learned=True)


def _withdraw(ids_and_code: tuple[frozenset[bytes], T]) -> T:
    ids, code = ids_and_code
    _met.update(ids)
    for cls, registration in list(registered.items()):
        if registration.id in ids:
            deregister_serializer(cls)
    return code
