"""What frameworks use to mark and inspect their own classes."""

import inspect
from typing import Any


def unchanged(*args: Any, **about: Any) -> Any:
    """Ray's decorators that only mark an API's stability, with or without arguments."""
    return args[0] if args else unchanged


def is_async_func(func: object) -> bool:
    return inspect.iscoroutinefunction(func) or inspect.isasyncgenfunction(func)


def has_async_methods(cls: object) -> bool:
    return bool(inspect.getmembers(cls, is_async_func))
