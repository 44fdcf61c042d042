"""The interpreter and the variables that a job's worker starts with. This imports little."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aliquot._node.forking.launch import Launch, needs_fresh_interpreter
from aliquot._runtime_env.driver_code import DriverCode, program_folders
from aliquot._runtime_env.preloads import READ_AFTER_THE_FORK, read_at_import
from aliquot._runtime_env.variables import DEVICE_VARIABLES, WORKING_DIR_VARIABLE, expand
from aliquot._wire.tuples import NamedTuple

if TYPE_CHECKING:
    from aliquot._wire.specs import JobSpec

WORKER_ENTRY = "aliquot._worker.main:main"

# These describe a machine or its place in a batch job, so a driver's say nothing of another node.
_OF_THE_MACHINE = ("HOSTNAME", "HOST", "TMPDIR", "DISPLAY", "CUDA_DEVICE_ORDER", *DEVICE_VARIABLES)
_OF_THE_MACHINE_PREFIXES = (
    "SLURM",
    "KUBERNETES_",
    "NVIDIA_VISIBLE_",
    "SSH_",
    "XDG_RUNTIME_",
    "PMI",
    "ALIQUOT_TOKEN",
    "ALIQUOT_TLS_",
)
_READ_BY_LAUNCHERS = ("PATH", "UV_", "VIRTUAL_ENV", "NSYS_")
_WISHED_PRELOADS = "ALIQUOT_PRELOAD"


class Interpreter(NamedTuple):
    """A Python, and what activating its environment would do."""

    command: tuple[str, ...]
    foreign: bool = True  # It has its own library and packages, so it gets only the program's folders.
    wrapper: tuple[str, ...] = ()  # Goes before the command.
    variables: Mapping[str, str] = {}
    programs: tuple[str, ...] = ()  # Folders that lead PATH.
    cwd: str = ""


def plain_interpreter(job: JobSpec, env: Mapping[str, Any]) -> Interpreter:
    """The `py_executable`, or else the driver's Python, or else, where a node lacks that, the agent's."""
    if "py_executable" in env:
        import shlex

        return Interpreter(tuple(shlex.split(env["py_executable"])), cwd=env.get("working_dir", ""))
    return Interpreter((job.python if os.path.exists(job.python) else sys.executable,), foreign=False)


def first_launch(job: JobSpec, env: Mapping[str, Any]) -> Launch:
    """What to start before any of the job's files are in place. Usually its workers can use it."""
    if "working_dir" in env:  # Such a command may read the folder, as `uv run` does.
        env = {key: value for key, value in env.items() if key != "py_executable"}
    return launch_for(job, env, plain_interpreter(job, env))


def launch_for(job: JobSpec, env: Mapping[str, Any], python: Interpreter) -> Launch:
    """Workers with equal launches share a fork server, so this holds only what must precede the fork."""
    environ, profiler = _activated(inherited_from(job), python), _profiler(env)
    asked = asked_variables(job, env, python)
    for name, value in asked.items():
        is_wrapped = python.foreign or profiler
        if needs_fresh_interpreter(name) or (is_wrapped and name.startswith(_READ_BY_LAUNCHERS)):
            environ[name] = value
    if job.preload:
        environ |= _read_by(job.preload, asked)
    launch = Launch(
        python=(*python.wrapper, *profiler, *python.command),
        env=tuple(environ.items()),
        sys_path=program_folders(job.sys_path) if python.foreign else job.sys_path,
        preload=job.preload,
        argv=job.argv if job.preload else (),
        reloads=DriverCode.of(env).reloads if job.preload else 0,
        python_version=job.python_version,
        cwd=python.cwd,
    )
    wished = asked.get(_WISHED_PRELOADS, environ.get(_WISHED_PRELOADS, "")).replace(",", " ").split()
    return with_preloads(launch, wished, asked) if wished else launch


def with_preloads(launch: Launch, modules: Sequence[str], asked: Mapping[str, str]) -> Launch:
    """A launch that also preloads these modules if it can. `asked` are the worker's `env_vars`."""
    env = {**dict(launch.env), **_read_by(modules, asked)}
    return launch._replace(env=tuple(env.items()), preload=(*launch.preload, *modules), fallback=launch)


def _read_by(modules: Sequence[str], variables: Mapping[str, str]) -> dict[str, str]:
    early = (name for name in sorted(variables) if name not in READ_AFTER_THE_FORK)
    return {name: variables[name] for name in early if read_at_import(name, modules)}


def asked_variables(job: JobSpec, env: Mapping[str, Any], python: Interpreter) -> dict[str, str]:
    """An environment's `env_vars`. They cannot undo the activation, as a copy of the driver's would."""
    if "env_vars" not in env:
        return {}
    inherited = {**inherited_from(job), WORKING_DIR_VARIABLE: env.get("working_dir", "")}
    asked = expand(env["env_vars"], inherited)
    return {name: value for name, value in _activated(asked, python).items() if name in asked}


def _activated(environ: dict[str, str], python: Interpreter) -> dict[str, str]:
    if not python.programs:
        return environ
    path = os.pathsep.join([*python.programs, environ.get("PATH", os.defpath)])
    return {**environ, **python.variables, "PATH": path}


def _profiler(env: Mapping[str, Any]) -> list[str]:
    if "nsight" not in env:
        return []
    words = ["nsys", "profile"]
    for option, value in env["nsight"].items():
        words += [f"-{option}", value] if len(option) == 1 else [f"--{option}={value}"]
    return words


def inherited_from(job: JobSpec) -> dict[str, str]:
    """The variables of a job's workers on this node, before those of their runtime_env."""
    if job.hostname == socket.gethostname():
        return dict(job.environ)
    return {**os.environ, **{name: value for name, value in job.environ.items() if _travels(name)}}


def _travels(name: str) -> bool:
    return name not in _OF_THE_MACHINE and not name.startswith(_OF_THE_MACHINE_PREFIXES)
