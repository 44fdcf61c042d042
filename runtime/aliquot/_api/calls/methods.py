"""What a handle knows of an actor's class: enough to call it from a process that cannot import it."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

from aliquot._api.calls.signatures import ANYTHING, Parameters, Signature, parameters_of
from aliquot._store.serialization import dumps_to_bytes, loads

OPTIONS_ATTRIBUTE = "__aliquot_method_options__"


class Method(NamedTuple):
    parameters: Parameters
    is_generator: bool
    is_async: bool
    options: dict[str, Any]


class Interface(NamedTuple):
    class_name: str
    methods: bytes  # Pickled once for the class, because a handle is pickled each time that it is passed.
    ordered: bool
    max_pending_calls: int
    max_task_retries: int
    concurrency_groups: tuple[str, ...]
    recorded: bool


BUILT_IN = {
    "__ray_call__": Method(ANYTHING, False, False, {}),
    "__ray_ready__": Method((), False, False, {}),
    "__ray_terminate__": Method((), False, False, {"max_task_retries": 0}),
}


def methods_of(cls: type) -> dict[str, Method]:
    methods = dict(BUILT_IN)
    for name in dir(cls):
        declared = inspect.getattr_static(cls, name, None)
        if name in ("__init__", "__new__") or isinstance(declared, property | functools.cached_property):
            continue
        function = getattr(cls, name, None)
        if (
            inspect.isroutine(function)
            and not hasattr(function, "__objclass__")
            and not inspect.isbuiltin(function)
        ):
            takes_self = not isinstance(declared, staticmethod | classmethod)
            methods[name] = _describe(function, takes_self)
    return methods


def encode(methods: dict[str, Method]) -> bytes:
    return dumps_to_bytes({name: tuple(method) for name, method in methods.items()})


@functools.lru_cache(maxsize=256)
def decode(class_name: str, encoded: bytes) -> dict[str, tuple[Method, Signature]]:
    methods = {name: Method(*fields) for name, fields in loads(encoded).items()}
    return {
        name: (method, Signature(f"{class_name}.{name}", method.parameters))
        for name, method in methods.items()
    }


def _describe(function: Any, takes_self: bool) -> Method:
    layers = (function, inspect.unwrap(function))
    is_async_generator = any(map(inspect.isasyncgenfunction, layers))
    return Method(
        parameters_of(function, takes_self),
        is_async_generator or any(map(inspect.isgeneratorfunction, layers)),
        is_async_generator or any(map(inspect.iscoroutinefunction, layers)),
        getattr(function, OPTIONS_ATTRIBUTE, {}),
    )
