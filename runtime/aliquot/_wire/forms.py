"""Checks a client's message against its annotations, before any of it reaches what others share."""

from collections.abc import Callable, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from aliquot._core import FrameError
from aliquot._wire.payloads import FAILURE, PICKLED, Payload
from aliquot._wire.queries import Query, Question

Test = Callable[[Any], bool]


def check_form(message: tuple[Any, ...]) -> None:
    kind: Any = type(message)
    if not _test_for(kind)(message):
        wrong = next(
            name for name in kind._fields if not _test_for(kind.__annotations__[name])(getattr(message, name))
        )
        raise FrameError(f"The {wrong} of a {kind.__name__} has the wrong form.")


@cache
def _test_for(annotation: Any) -> Test:
    if annotation == Payload:
        return _is_payload
    if annotation in (Query, Question):  # Decoding has checked its type.
        return _has_right_fields
    if classes := _classes_for(annotation):
        return lambda value: isinstance(value, classes)
    if hasattr(annotation, "_fields"):
        return _fixed_tuple([annotation.__annotations__[name] for name in annotation._fields])
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is tuple and ... not in arguments:
        return _fixed_tuple(arguments)
    tests = [_test_for(argument) for argument in arguments if argument is not ...]
    if origin is UnionType:
        return lambda value: any(test(value) for test in tests)
    if origin is dict:
        keys, values = tests
        return lambda value: (
            type(value) is dict and all(map(keys, value)) and all(map(values, value.values()))
        )
    return lambda value: type(value) is tuple and all(map(tests[0], value))


def _classes_for(annotation: Any) -> tuple[type, ...]:
    """The classes that a value may have, if `isinstance` is all that it takes to check it."""
    if annotation is Any:
        return (object,)
    if annotation is bool:  # Users pass flags as they like.
        return NoneType, int, float, str
    is_plain = get_origin(annotation) is None and not hasattr(annotation, "_fields")
    return (annotation,) if is_plain and annotation != Payload else ()


def _has_right_fields(record: Any) -> bool:
    kind: Any = type(record)
    return _test_for(kind)(record)


def _fixed_tuple(fields: Sequence[Any]) -> Test:
    """Every message comes here, so its plain fields are checked without a Python call for each."""
    classes = [_classes_for(field) or object for field in fields]
    nested = [(at, _test_for(field)) for at, field in enumerate(fields) if not _classes_for(field)]

    def is_right(value: Any) -> bool:
        if not isinstance(value, tuple) or len(value) != len(classes):
            return False
        return all(map(isinstance, value, classes)) and (
            not nested or all(test(value[at]) for at, test in nested)
        )

    return is_right


def _is_payload(value: Any) -> bool:
    return type(value) is not tuple or (
        _is_envelope(value)
        and (value[0] != FAILURE or _is_failure(value[1]))
        and (value[0] != PICKLED or type(value[1]) is bytes)
    )


_is_envelope = _test_for(tuple[int, Any, tuple[int, ...]])
_is_failure = _test_for(tuple[str, str, dict[str, Any]])
