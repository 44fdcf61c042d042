"""Checks a client's message against its annotations, before any of it reaches what others share."""

from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin

from aliquot._core import FrameError
from aliquot._wire.payloads import FAILURE, PICKLED, Payload
from aliquot._wire.queries import Query, Question

Test = Callable[[Any], bool]


def check_form(message: tuple[Any, ...]) -> None:
    for position, test in _field_tests(type(message)):
        if not test(message[position]):
            kind: Any = type(message)
            raise FrameError(f"The {kind._fields[position]} of a {kind.__name__} has the wrong form.")


@cache
def _field_tests(kind: Any) -> list[tuple[int, Test]]:
    return list(enumerate(_test_for(kind.__annotations__[name]) for name in kind._fields))


def _test_for(annotation: Any) -> Test:
    if annotation == Payload:
        return _is_payload
    if annotation in (Query, Question):  # Decoding has checked its type.
        return _has_right_fields
    if annotation is Any:
        return lambda value: True
    if annotation is bool:  # Users pass flags as they like.
        return lambda value: value is None or isinstance(value, int | float | str)
    if hasattr(annotation, "_fields"):
        return _fixed_tuple([test for _, test in _field_tests(annotation)])
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is None:
        return lambda value: isinstance(value, annotation)
    tests = [_test_for(argument) for argument in arguments if argument is not ...]
    if origin is UnionType:
        return lambda value: any(test(value) for test in tests)
    if origin is dict:
        keys, values = tests
        return lambda value: (
            type(value) is dict and all(map(keys, value)) and all(map(values, value.values()))
        )
    if ... in arguments:
        return lambda value: type(value) is tuple and all(map(tests[0], value))
    return _fixed_tuple(tests)


def _has_right_fields(record: Any) -> bool:
    kind: Any = type(record)
    return all(test(record[position]) for position, test in _field_tests(kind))


def _fixed_tuple(tests: list[Test]) -> Test:
    def is_right(value: Any) -> bool:
        if not isinstance(value, tuple) or len(value) != len(tests):
            return False
        return all(test(item) for test, item in zip(tests, value, strict=True))

    return is_right


def _is_payload(value: Any) -> bool:
    return type(value) is not tuple or (
        _is_envelope(value)
        and (value[0] != FAILURE or _is_failure(value[1]))
        and (value[0] != PICKLED or type(value[1]) is bytes)
    )


_is_envelope = _test_for(tuple[int, Any, tuple[int, ...]])
_is_failure = _test_for(tuple[str, str, dict[str, Any]])
