"""Check, merge and apply runtime environments.

A merged environment is plain data, and can be given again as a child: programs read their own from
`get_runtime_context()` and pass it on.
"""

import os
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from aliquot._spelling import hint

DEVICE_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
DEVICE_VARIABLES = (*DEVICE_LISTS, "GPU_DEVICE_ORDINAL")

_ARCHIVES = (".whl", ".zip", ".egg")
NSIGHT_DEFAULT = {"t": "cuda,cudnn,cublas,nvtx", "o": "worker_process_%p", "stop-on-exit": "true"}
_CONFIG_TYPES = {"setup_timeout_seconds": int, "eager_install": bool, "log_files": list}
_RENAMED = {"_nsight": "nsight"}

_USE_A_VENV = (
    "Install the packages, with aliquot, in a virtual environment, and pass "
    "runtime_env={'py_executable': '/path/to/venv/bin/python'}."
)
_USE_THE_IMAGE = "Start the node, or the whole program, inside that image."
_REFUSED = {
    "pip": _USE_A_VENV,
    "uv": _USE_A_VENV,
    "conda": "Create the environment, with aliquot in it, and pass its Python as 'py_executable'.",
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
        checked = _CHECKS[key](value)
        if key == "env_vars":
            checked = {**parent.get(key, {}), **checked}
        if checked:
            merged[key] = checked
        else:
            merged.pop(key, None)
    return merged


def interpreter(env: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The command that stands for `python` in a merged environment, or None for the node's own."""
    if "py_executable" not in env and "nsight" not in env:
        return None
    import shlex

    python = shlex.split(env["py_executable"]) if "py_executable" in env else [sys.executable]
    if "nsight" not in env:
        return tuple(python)
    profiler = ["nsys", "profile"]
    for option, value in env["nsight"].items():
        profiler += [f"-{option}", value] if len(option) == 1 else [f"--{option}={value}"]
    return (*profiler, *python)


def variables(env: Mapping[str, Any], inherited: Mapping[str, str]) -> dict[str, str]:
    """A merged environment's variables, in which `$NAME` and `${NAME}` stand for the inherited value."""
    if "env_vars" not in env:
        return {}
    import re

    def value_of(mention: re.Match[str]) -> str:
        name = mention[1] or mention[2]
        # As on Ray, only what is plainly meant as a variable vanishes when it is unset.
        unset = "" if mention[1] and name.isupper() else mention[0]
        return expanded.get(name, inherited.get(name, unset))

    expanded: dict[str, str] = {}
    for name, value in env["env_vars"].items():
        expanded[name] = re.sub(r"\$\{(\w+)\}|\$(\w+)", value_of, value)
    return expanded


def activate(env: Mapping[str, Any]) -> None:
    """Give this new worker a merged environment's folder and import path. Its variables are already set."""
    roots = [
        path if path.endswith(_ARCHIVES) else os.path.dirname(path) for path in env.get("py_modules", ())
    ]
    if working_dir := env.get("working_dir"):
        os.chdir(working_dir)
        roots.insert(0, working_dir)
    if "PYTHONPATH" in env.get("env_vars", ()):  # Python put it behind the driver's path, packages and all.
        sys.path[:0] = filter(None, os.environ["PYTHONPATH"].split(os.pathsep))
    if roots:
        sys.path[:0] = roots
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*roots, os.environ.get("PYTHONPATH")]))


def run_hooks(env: Mapping[str, Any]) -> None:
    """Run the user code that an activated environment puts before a worker's first call."""
    for name in env.get("preload_modules", ()):
        import_module(name)
    if hook := env.get("worker_process_setup_hook"):
        _load_hook(hook)()


def check_keys(env: object) -> None:
    if not isinstance(env, Mapping):
        raise TypeError(f"runtime_env must be a dict, such as {{'env_vars': {{'A': '1'}}}}, not {env!r}.")
    for key, value in env.items():
        if key in _REFUSED:
            if value:
                raise ValueError(f"aliquot does not support runtime_env[{key!r}]. {_REFUSED[key]}")
        elif _RENAMED.get(key, key) not in _CHECKS:
            raise ValueError(f"{key!r} is not a key of runtime_env. {hint(key, _CHECKS)}")


def check_config(config: object) -> None:
    """These settings concern installing packages, which never happens, so none is kept."""
    for key, value in _expect(config, Mapping, "config", "a dict").items():
        if key not in _CONFIG_TYPES:
            raise ValueError(f"{key!r} is not a key of runtime_env['config']. {hint(key, _CONFIG_TYPES)}")
        if value is not None:
            _expect(value, _CONFIG_TYPES[key], f"config']['{key}", f"of type {_CONFIG_TYPES[key].__name__}")


def chooses_own_devices(settings: Mapping[str, str]) -> bool:
    """Whether these variables ask that a worker's device list be left as it is."""
    flags = (settings.get(f"RAY_EXPERIMENTAL_NOSET_{name}", "") for name in DEVICE_LISTS)
    return any(flag.lower() not in ("", "0", "false") for flag in flags)


def _load_hook(hook: bytes | str) -> Callable[[], object]:
    if isinstance(hook, bytes):
        import pickle

        return pickle.loads(hook)
    module, _, function = hook.rpartition(".")
    return getattr(import_module(module), function)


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


def _existing_path(path: Any, key: str) -> str:
    given = os.fsdecode(_expect(path, str | os.PathLike, key, "a path"))
    if "://" in given:
        raise ValueError(f"runtime_env[{key!r}] is the address {given!r}. Download it, and give its path.")
    absolute = os.path.abspath(os.path.expanduser(given))
    if not os.path.exists(absolute):
        raise ValueError(f"runtime_env[{key!r}] names {given!r}, but {absolute} does not exist.")
    return absolute


def _working_dir(path: Any) -> str:
    folder = _existing_path(path, "working_dir")
    if not os.path.isdir(folder):
        raise ValueError(
            f"runtime_env['working_dir'] is the file {folder}. Give a folder; unpack an archive."
        )
    return folder


def _py_modules(modules: Any) -> list[str]:
    return [_py_module(module) for module in _expect(modules, list | tuple, "py_modules", "a list")]


def _py_module(module: Any) -> str:
    if isinstance(module, ModuleType):
        module = _source_of(module)
    path = _existing_path(module, "py_modules")
    if not os.path.isdir(path) and not path.endswith((".py", *_ARCHIVES)):
        raise ValueError(f"runtime_env['py_modules'] names {path}. Give a package's folder, a .py or a .whl.")
    return path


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
    "py_executable": _py_executable,
    "worker_process_setup_hook": _setup_hook,
    "preload_modules": lambda names: _strings(names, "preload_modules"),
    "nsight": _nsight,
    "excludes": lambda patterns: _strings(patterns, "excludes"),
    "config": check_config,
}
