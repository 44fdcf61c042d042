"""Metrics and configs as JSON data."""

import copy
import os
from collections.abc import Mapping
from typing import Any

SCALARS = (str, int, float, bool, type(None))


def as_data(value: Any) -> Any:
    """Turn arrays and tensors into numbers and lists, and whatever else JSON lacks into text."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, Mapping):
        return {str(key): as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        listed = value.tolist()
        return float(value) if type(listed) is type(value) else as_data(listed)  # NumPy's longdouble.
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(type(value), "__float__") and not isinstance(value, complex):
        return int(value) if isinstance(value, int) else float(value)
    return os.fsdecode(value) if isinstance(value, os.PathLike) else repr(value)


def outline(config: Any) -> Any:
    """A config for people to read. A data set or a model in it shrinks to a line of text."""
    if type(config) in SCALARS:
        return config
    if isinstance(config, dict):
        return {str(key): outline(item) for key, item in config.items()}
    if isinstance(config, list | tuple):
        return [outline(item) for item in config]
    if getattr(config, "shape", None) == ():
        return as_data(config)
    return str(getattr(config, "__qualname__", config))[:200]


def copy_containers(config: Any) -> Any:
    """A copy that can be edited at any depth, but shares the data sets and models in it."""
    if isinstance(config, dict):
        copied = copy.copy(config)
        copied.update({key: copy_containers(item) for key, item in config.items()})
        return copied
    return [copy_containers(item) for item in config] if type(config) is list else config


def flatten(nested: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` becomes `{"a/b": 1}`."""
    flat = {}
    for key, value in nested.items():
        if isinstance(value, dict) and value:
            flat.update(flatten(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def number_in(result: Mapping[str, Any], metric: str) -> float | None:
    """The metric's value, or None if this result has no number under that name."""
    value = result.get(metric)
    if value is None and "/" in metric:
        value = flatten(result).get(metric)
    return value if isinstance(value, int | float) else None
