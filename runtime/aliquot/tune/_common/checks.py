"""Checks that the settings of a sweep share."""

import importlib
import math
from collections.abc import Mapping
from numbers import Integral, Real
from types import ModuleType
from typing import Any

from aliquot._signature import signature_of

_INSTEAD = {
    "checkpoint_score_attr": "Use checkpoint_config=CheckpointConfig(checkpoint_score_attribute=...).",
    "keep_checkpoints_num": "Use checkpoint_config=CheckpointConfig(num_to_keep=...).",
    "local_dir": "Use storage_path=.",
    "log_to_file": "Open a file in the trial, whose working directory is its own folder.",
    "space": "Give the space as param_space; a tune.choice of dicts makes it conditional.",
    "storage_filesystem": "Mount the storage, and give its path as storage_path=.",
}


def refuse(owner: str, **options: Any) -> None:
    """Refuse each of these options by name, unless it asks for nothing."""
    for name, value in options.items():
        if value:
            fix = _INSTEAD.get(name, "Leave it out.")
            raise ValueError(f"{owner} does not support {name}={value!r} on aliquot. {fix}")


def check_count(name: str, value: Any, least: int, *, endless: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least and not (endless and value == -1):
        raise ValueError(f"{name} must be {least} or more{', or -1 for no limit' * endless}, not {value!r}.")


def check_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be {least} or more, not {value!r}.")
    if float(value) > most:
        raise ValueError(f"{name} must be {most} or less, not {value!r}.")


def check_instance(name: str, value: Any, kind: Any, described: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be {described}, not {value!r}.")


def check_arguments(name: str, function: Any, *arguments: str) -> None:
    """Refuse now a function whose first call would end the sweep."""
    if isinstance(function, type) and function.__module__ != "builtins":
        raise TypeError(f"{name} is the class {function.__name__}. Give an instance: {function.__name__}().")
    try:
        signature_of(function).bind(*arguments)
    except ValueError:
        pass  # A built-in may have no signature.
    except TypeError as error:
        raise TypeError(
            f"{name} must take ({', '.join(arguments)}), and {function!r} does not: {error}."
        ) from None


def check_objective(metric: Any, mode: Any) -> None:
    check_instance("metric", metric, str, "the name of one reported value")
    if mode not in (None, "min", "max"):
        raise ValueError(f"mode must be 'min' or 'max', not {mode!r}.")


def check_points(points: Any) -> None:
    if not isinstance(points, list | tuple | None) or not all(isinstance(p, Mapping) for p in points or ()):
        raise TypeError(f"points_to_evaluate must be a list of configs, not {points!r}.")


def objective_of(part: Any, metric: str | None, mode: str | None) -> tuple[str, str]:
    """The metric and mode that a searcher or scheduler works to: its own, or else the sweep's."""
    metric, mode = part.metric or metric, part.mode or mode
    if metric is None or mode is None:
        raise ValueError(
            f"{type(part).__name__} needs to know what is better. "
            "Give it, or TuneConfig, or tune.run, a metric and a mode: metric='loss', mode='min'."
        )
    return metric, mode


def import_extra(package: str, needed_by: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"{needed_by} needs {package}. Run: pip install 'aliquot[tune]'") from error
