"""Checks and merges runtime environments.

A merged environment is plain data, and can be given again as a child: programs read their own from
`get_runtime_context()` and pass it on.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from aliquot._runtime_env.driver_code import DRIVER_CODE
from aliquot._runtime_env.uris import is_snapshot
from aliquot._spelling import hint

ARCHIVES = (".whl", ".zip", ".egg")
NSIGHT_DEFAULT = {"t": "cuda,cudnn,cublas,nvtx", "o": "worker_process_%p", "stop-on-exit": "true"}

_CONFIG_TYPES = {"setup_timeout_seconds": int, "eager_install": bool, "log_files": list}
_RENAMED = {"_nsight": "nsight"}
_DISPLACES = {"pip": "uv", "uv": "pip", "conda": "py_executable"}  # The parent's key that a child's removes.
_DOWNLOADED = ("https://", "http://", "file://")

_USE_THE_IMAGE = "Start the node, or the whole program, inside that image."
_REFUSED = {
    "container": _USE_THE_IMAGE,
    "image_uri": _USE_THE_IMAGE,
    "java_jars": "Workers run only Python.",
    "rocprof_sys": "Put the profiler's command before Python's in 'py_executable'.",
}


def merge(parent: Mapping[str, Any], child: Mapping[str, Any] | None) -> dict[str, Any]:
    """Check `child` and lay it over the already merged `parent`: variables add up, other keys replace."""
    merged = dict(parent)
    if child is None:
        return merged
    check_keys(child)
    for key, value in child.items():
        key = _RENAMED.get(key, key)
        if value is None or key in _REFUSED:
            continue
        if key not in _CHECKS:
            merged[key] = _site_value(key, value)
            continue
        checked = _CHECKS[key](value)
        if key == "env_vars":
            checked = {**parent.get(key, {}), **checked}
        if not checked:
            merged.pop(key, None)
            continue
        merged[key] = checked
        if key in _DISPLACES and not child.get(_DISPLACES[key]):
            merged.pop(_DISPLACES[key], None)
    return merged


def as_shown(env: Mapping[str, Any]) -> dict[str, Any]:
    """A merged environment as the program sees it: a copy, with lists where the wire made tuples."""
    return {key: _thawed(value) for key, value in env.items() if key != DRIVER_CODE}


def check_keys(env: object) -> None:
    if not isinstance(env, Mapping):
        raise TypeError(f"runtime_env must be a dict, such as {{'env_vars': {{'A': '1'}}}}, not {env!r}.")
    for key, value in env.items():
        if not isinstance(key, str):
            raise TypeError(f"The keys of runtime_env are strings, and {key!r} is not one.")
        if key in _REFUSED:
            if value:
                raise ValueError(f"aliquot does not support runtime_env[{key!r}]. {_REFUSED[key]}")
        elif _RENAMED.get(key, key) not in _CHECKS:
            _warn_if_misspelt(key)
    if env.get("pip") and env.get("uv"):
        raise ValueError("runtime_env has both 'pip' and 'uv'. List all the packages under one of them.")


def check_config(config: object) -> dict[str, Any]:
    given = _expect(config, Mapping, "config", "a dict")
    for key, value in given.items():
        if key not in _CONFIG_TYPES:
            raise ValueError(f"{key!r} is not a key of runtime_env['config']. {hint(key, _CONFIG_TYPES)}")
        if value is not None:
            _expect(value, _CONFIG_TYPES[key], f"config']['{key}", f"of type {_CONFIG_TYPES[key].__name__}")
    if (seconds := given.get("setup_timeout_seconds")) not in (None, -1) and seconds <= 0:
        raise ValueError(f"setup_timeout_seconds is {seconds}. Give a positive number, or -1 for no limit.")
    return {key: value for key, value in given.items() if value is not None}


def _warn_if_misspelt(key: str) -> None:
    import difflib
    import warnings

    if nearest := difflib.get_close_matches(key.lower(), _CHECKS, n=1, cutoff=0.75):
        warnings.warn(
            f"{key!r} is not a key of runtime_env, so it is passed on and has no effect. "
            f"Did you mean {nearest[0]!r}?",
            stacklevel=2,
        )


def _site_value(key: str, value: Any) -> Any:
    """A key of a job manager or a plugin is only carried, so its value need only be plain data."""
    import json

    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise TypeError(f"runtime_env[{key!r}] must be data that JSON can hold: {error}.") from None


def _thawed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _thawed(item) for key, item in value.items()}
    return list(map(_thawed, value)) if isinstance(value, list | tuple) else value


def _expect(value: Any, kind: Any, key: str, described: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"runtime_env['{key}'] must be {described}, not {value!r}.")
    return value


def _strings(value: Any, key: str) -> list[str]:
    return [
        _expect(item, str, key, "a list of strings") for item in _expect(value, list | tuple, key, "a list")
    ]


def _env_vars(variables: Any) -> dict[str, str]:
    for name, value in _expect(variables, Mapping, "env_vars", "a dict of strings").items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(
                f"runtime_env['env_vars'] holds {name!r}: {value!r}, but variables are strings. "
                f"Write {str(name)!r}: {str(value)!r}."
            )
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(
                f"runtime_env['env_vars'] cannot set {name!r}: a name is not empty and has no '=', "
                f"and neither name nor value has a NUL."
            )
    return dict(variables)


def _path_or_address(entry: Any, key: str) -> str:
    given = os.fsdecode(_expect(entry, str | os.PathLike, key, "a path"))
    if is_snapshot(given) or (given.startswith(_DOWNLOADED) and given.partition("?")[0].endswith(ARCHIVES)):
        return given
    if "://" in given:
        raise ValueError(
            f"runtime_env[{key!r}] is {given!r}, but only a zip file at an https, http or file address "
            f"can be fetched. Download it, and give its path."
        )
    absolute = os.path.abspath(os.path.expanduser(given))
    if not os.path.exists(absolute):
        raise ValueError(f"runtime_env[{key!r}] names {given!r}, but {absolute} does not exist.")
    return absolute


def _working_dir(entry: Any) -> str:
    path = _path_or_address(entry, "working_dir")
    if os.path.isfile(path) and not path.endswith(".zip"):
        raise ValueError(f"runtime_env['working_dir'] is the file {path}. Give a folder or a .zip file.")
    return path


def _py_modules(modules: Any) -> list[str]:
    return [_py_module(module) for module in _expect(modules, list | tuple, "py_modules", "a list")]


def _py_module(module: Any) -> str:
    if isinstance(module, ModuleType):
        module = _source_of(module)
    path = _path_or_address(module, "py_modules")
    if os.path.isfile(path) and not path.endswith((".py", *ARCHIVES)):
        raise ValueError(f"runtime_env['py_modules'] names {path}. Give a package's folder, a .py or a .whl.")
    return path


def _requirements(key: str, given: Any) -> dict[str, Any]:
    from aliquot._runtime_env.requirements import check_requirements

    return check_requirements(key, given)


def _conda(environment: Any) -> str:
    """It is looked for on the node that runs the worker, which may be the only one to have it."""
    if not environment:
        return ""
    if isinstance(environment, Mapping) or str(environment).endswith((".yml", ".yaml")):
        raise ValueError(
            "runtime_env['conda'] describes an environment, and aliquot creates none. Run `conda env create` "
            "on each node and give the environment's name, or list the packages under 'pip'."
        )
    name = os.fsdecode(_expect(environment, str | os.PathLike, "conda", "an environment's name or path"))
    return os.path.abspath(os.path.expanduser(name)) if os.sep in name else name


def _source_of(module: ModuleType) -> str:
    sources = list(getattr(module, "__path__", None) or filter(None, [getattr(module, "__file__", None)]))
    if len(sources) != 1 or "." in module.__name__:
        raise ValueError(
            f"runtime_env['py_modules'] holds {module.__name__}, which is not a top-level module "
            f"in one file or folder. Give the package that holds it, or a path."
        )
    return sources[0]


def _py_executable(command: Any) -> str:
    """The program is looked for on the node that runs the worker, which may be the only one to have it."""
    import shlex

    text = os.fsdecode(_expect(command, str | os.PathLike, "py_executable", "a command"))
    try:
        words = [text] if os.path.isfile(text) else shlex.split(text)
    except ValueError as error:
        raise ValueError(
            f"runtime_env['py_executable'] is {text!r}, which is not a command: {error}."
        ) from None
    if words and os.sep in words[0]:
        words[0] = os.path.abspath(os.path.expanduser(words[0]))  # Not realpath: that would leave the venv.
    return shlex.join(words)


def _nsight(options: Any) -> dict[str, str]:
    if options == "default":
        return dict(NSIGHT_DEFAULT)
    _expect(options, Mapping, "nsight", "'default' or a dict of options of `nsys profile`")
    # Ray hands these to a shell, so programs written for it put quotes round the values.
    return {str(option): str(value).strip("'\"") for option, value in options.items()}


def _setup_hook(hook: Any) -> bytes | str:
    if callable(hook):
        import cloudpickle

        return cloudpickle.dumps(hook)
    if isinstance(hook, bytes) or (isinstance(hook, str) and "." in hook.strip(".")):
        return hook
    raise TypeError(
        f"runtime_env['worker_process_setup_hook'] must be a function, or its name as in "
        f"'package.module.function', not {hook!r}."
    )


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "env_vars": _env_vars,
    "working_dir": _working_dir,
    "py_modules": _py_modules,
    "pip": partial(_requirements, "pip"),
    "uv": partial(_requirements, "uv"),
    "conda": _conda,
    "py_executable": _py_executable,
    "worker_process_setup_hook": _setup_hook,
    "preload_modules": lambda names: _strings(names, "preload_modules"),
    "nsight": _nsight,
    "excludes": lambda patterns: _strings(patterns, "excludes"),
    "config": check_config,
}
