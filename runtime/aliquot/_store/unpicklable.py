"""Says which part of a value could not be pickled."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import reprlib
import signal
import traceback
import types
from collections.abc import Iterator
from typing import Any

_SEARCH_LIMIT = 100_000  # Parts looked at before the message goes without a path.


def is_from_signal_handler(error: Exception) -> bool:
    """Such an error, as of an alarm, only happened to come during pickling. The value is not at fault."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [each.func if isinstance(each, functools.partial) else each for each in handlers]
    codes = {getattr(function, "__code__", None) for function in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def describe(value: object, part: object, error: Exception) -> str:
    """Word the failure to pickle `value`, which `error` ended while `part` was in hand."""
    if isinstance(error, RecursionError):
        return (
            f"Could not serialize a {type(value).__name__}: it is nested too deeply to pickle. "
            "Flatten it, or raise the limit with sys.setrecursionlimit."
        )
    path = _path_to(part, value)
    where = f" at value{path}" if path else ""
    return (
        f"Could not serialize the {type(part).__module__}.{type(part).__qualname__}{where}: {error}. "
        "Create it inside the task or actor that uses it, leave it out with __getstate__, "
        "or give its class a serializer with aliquot.util.register_serializer."
    )


def _path_to(target: object, root: object) -> str | None:
    queue = collections.deque([("", root)])
    seen = {id(root): root}
    while queue:
        path, value = queue.popleft()
        if value is target:
            return path
        with contextlib.suppress(Exception):  # Looking inside a stranger's object can raise anything.
            for step, part in itertools.islice(parts_of(value), _SEARCH_LIMIT - len(seen)):
                if id(part) not in seen:
                    seen[id(part)] = part
                    queue.append((path + step, part))
    return None


def parts_of(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        yield from ((f"[{reprlib.repr(key)}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    elif isinstance(value, types.FunctionType):
        yield from _captured(value)
    elif isinstance(value, types.MethodType):
        yield from ((".__self__", value.__self__), (".__func__", value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif isinstance(value, BaseException):
        yield ".args", value.args
    if not isinstance(value, types.ModuleType):
        yield from ((f".{name}", part) for name, part in getattr(value, "__dict__", {}).items())
        yield from ((f".{name}", getattr(value, name, None)) for name in getattr(value, "__slots__", ()))


def _captured(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name in code.co_names:
        if name in function.__globals__:
            yield f" -> global {name!r} of {function.__name__}()", function.__globals__[name]
    yield ".__defaults__", function.__defaults__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield f" -> variable {name!r} of {function.__name__}()", cell.cell_contents
