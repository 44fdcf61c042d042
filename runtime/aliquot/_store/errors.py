"""Carries an exception from the worker that raised it to the caller, whatever the exception holds."""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import traceback
from typing import Any, NamedTuple

from aliquot import exceptions
from aliquot._store.serialization import dumps_to_bytes, loads
from aliquot.exceptions import RayTaskError

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MISSING: Any = object()


class _Cause(NamedTuple):
    """An exception pickled whole and piece by piece. What would not pickle is None."""

    whole: bytes | None
    cls: bytes | None
    module: str
    name: str
    builtin_base: str
    message: str
    args: list[tuple[bytes | None, str]]  # Each with its repr, to stand in for it.
    attributes: dict[str, bytes | None]


class _Record(NamedTuple):
    function_name: str
    traceback: str
    pid: int
    cause: _Cause
    origin: dict[str, str]


def capture(error: BaseException, function_name: str, **origin: str) -> object:
    """Return a record of `error` that always pickles and always unpickles.

    `origin` holds more arguments of `RayTaskError`, which say where it was raised.
    """
    cause = error
    if isinstance(error, RayTaskError) and error.cause is not None:
        cause = error.cause
    return _Record(function_name, _format(error), os.getpid(), _take_apart(cause), origin)


def restore(record: Any) -> BaseException:
    """Return the error to raise in the caller."""
    cause = _try_loads(record.cause.whole)
    intact = isinstance(cause, BaseException)
    cause = cause if intact else _rebuild(record.cause)
    error = RayTaskError(record.function_name, record.traceback, cause, pid=record.pid, **record.origin)
    if not intact:  # Its cause still would not pickle, so the error travels on as the record.
        vars(error)["__reduce_ex__"] = functools.partial(_reduce_to_record, record)
    return error.as_instanceof_cause()


def from_runtime(name: str, message: str, attributes: dict[str, Any]) -> BaseException:
    """Return the error for a failure that the runtime itself reports.

    It is also a `RayTaskError` if the call was running, or was the consumer of the value that failed.
    """
    error: BaseException = (getattr(exceptions, name, None) or getattr(builtins, name))(message)
    vars(error).update(attributes)
    consumer, raised_in = (vars(error).pop(key, None) for key in ("consumer", "raised_in"))
    if not (consumer or raised_in):
        return error
    lead = "At least one of its arguments could not be computed:\n" if consumer else ""
    return RayTaskError(consumer or raised_in, f"{lead}{name}: {message}", error).as_instanceof_cause()


def _reduce_to_record(record: _Record, protocol: int) -> tuple[Any, ...]:
    return restore, (record,)


def _format(error: BaseException) -> str:
    try:
        summary = traceback.TracebackException.from_exception(error)
        pending = [summary]
        while pending:
            link = pending.pop()
            link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(_PACKAGE)]
            linked = (link.__cause__, link.__context__, *(getattr(link, "exceptions", None) or ()))
            pending += [other for other in linked if other is not None]
        text = "".join(summary.format())
    except Exception:
        text = f"{type(error).__name__}: {_text(str, error)}"
    return text.encode(errors="backslashreplace").decode()  # A lone surrogate could not be printed.


def _take_apart(error: BaseException) -> _Cause:
    cls, message = type(error), _text(str, error)
    whole = _try_dumps(error)
    copy = _try_loads(whole)
    # pickle calls `__init__` with `args`, which garbles a class that builds its message there.
    rebuilt_by_init = not hasattr(cls.__reduce__, "__code__")
    if not isinstance(copy, BaseException) or (rebuilt_by_init and _text(str, copy) != message):
        whole = None
    base = next(base for base in cls.__mro__ if getattr(builtins, base.__name__, None) is base)
    attributes = dict(vars(error))
    if isinstance(error, OSError):
        fields = {name: getattr(error, name) for name in ("errno", "strerror", "filename", "filename2")}
        attributes |= {name: value for name, value in fields.items() if value is not None}
    args = error.args if isinstance(error.args, tuple) else ()
    return _Cause(
        whole,
        _try_dumps(cls),
        str(cls.__module__),
        cls.__name__,
        base.__name__,
        message,
        [(_try_dumps(arg), _text(repr, arg)) for arg in args],
        {name: _try_dumps(value) for name, value in attributes.items() if type(name) is str},
    )


def _rebuild(cause: _Cause) -> BaseException:
    """Make the nearest thing to the exception, without running its constructor."""
    base = getattr(builtins, cause.builtin_base, Exception)
    cls = _try_loads(cause.cls)
    if cls is not _MISSING:
        with contextlib.suppress(Exception):
            error = _instantiate(cls, base, cause)
            if _text(str, error) == cause.message:
                return error
    for parent, builtin in ((cls, base), (base, base)):
        with contextlib.suppress(Exception):
            return _instantiate(_stand_in(parent, cause), builtin, cause)
    return _instantiate(_stand_in(Exception, cause), Exception, cause)


def _stand_in(parent: type, cause: _Cause) -> type:
    message = cause.message
    return type(cause.name, (parent,), {"__module__": cause.module, "__str__": lambda _: message})


def _instantiate(cls: type, builtin: Any, cause: _Cause) -> BaseException:
    args = [text if (arg := _try_loads(data)) is _MISSING else arg for data, text in cause.args]
    error: BaseException = builtin.__new__(cls, *args)
    with contextlib.suppress(Exception):
        builtin.__init__(error, *args)
    for name, data in cause.attributes.items():
        if (value := _try_loads(data)) is not _MISSING:
            with contextlib.suppress(Exception):
                builtin.__setattr__(error, name, value)
    return error


def _try_dumps(value: object) -> bytes | None:
    try:
        return dumps_to_bytes(value)
    except Exception:
        return None


def _try_loads(data: bytes | None) -> Any:
    try:
        return _MISSING if data is None else loads(data)
    except Exception:
        return _MISSING


def _text(convert: Any, value: object) -> str:
    try:
        return str.__str__(convert(value))
    except Exception:
        return f"<unprintable {type(value).__name__}>"
