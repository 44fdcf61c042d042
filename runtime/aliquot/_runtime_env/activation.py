"""What a new worker does to enter the environment that its agent has made ready."""

import os
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from aliquot._runtime_env.driver_code import DRIVER_CODE, DriverCode

# Keys that the agent adds for the worker. It also replaces working_dir by the node's own copy.
IMPORT_PATH = "_import_path"
ARGV = "_argv"


def activate(env: Mapping[str, Any]) -> None:
    """Take the environment's folder, import path and arguments. Its variables are already set."""
    sys.argv[:] = env[ARGV] or [""]
    if DRIVER_CODE in env:
        sys.path[:] = DriverCode.of(env).around(sys.path)
    if working_dir := env.get("working_dir"):
        os.chdir(working_dir)
    if "PYTHONPATH" in env.get("env_vars", ()):  # Python put it behind the driver's path, packages and all.
        sys.path[:0] = filter(None, os.environ["PYTHONPATH"].split(os.pathsep))
    if folders := env[IMPORT_PATH]:
        sys.path[:0] = folders
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))


def run_hooks(env: Mapping[str, Any]) -> None:
    """Run the user code that an activated environment puts before a worker's first call."""
    for name in env.get("preload_modules", ()):
        import_module(name)
    if hook := env.get("worker_process_setup_hook"):
        _load_hook(hook)()


def _load_hook(hook: bytes | str) -> Callable[[], object]:
    if isinstance(hook, bytes):
        import pickle

        return pickle.loads(hook)
    module, _, function = hook.rpartition(".")
    return getattr(import_module(module), function)
