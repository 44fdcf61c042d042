"""The interpreter and the variables that a job's worker starts with. This imports little."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from aliquot._node.forking.launch import Launch, needs_fresh_interpreter
from aliquot._runtime_env import DEVICE_VARIABLES, interpreter, variables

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


def launch_for(job: JobSpec, runtime_env: Mapping[str, Any]) -> Launch:
    """Workers with equal launches share a fork server, so this holds only what must precede the fork."""
    environ = inherited_from(job)
    python = interpreter(runtime_env)
    for name, value in variables(runtime_env, environ).items():
        if needs_fresh_interpreter(name) or (python and name.startswith(_READ_BY_LAUNCHERS)):
            environ[name] = value
    if python is None or "py_executable" not in runtime_env:
        own = (job.python if os.path.exists(job.python) else sys.executable,)
        return Launch(python or own, tuple(environ.items()), job.sys_path, job.preload)
    # Another interpreter has its own library and packages; it gets only the program's folders.
    return Launch(python, tuple(environ.items()), program_folders(job), job.preload)


def inherited_from(job: JobSpec) -> dict[str, str]:
    """The variables of a job's workers on this node, before those of their runtime_env."""
    if job.hostname == socket.gethostname():
        return dict(job.environ)
    return {**os.environ, **{name: value for name, value in job.environ.items() if _travels(name)}}


def _travels(name: str) -> bool:
    return name not in _OF_THE_MACHINE and not name.startswith(_OF_THE_MACHINE_PREFIXES)


def program_folders(job: JobSpec) -> tuple[str, ...]:
    return tuple(
        path
        for path in job.sys_path
        if not any(part in path for part in ("site-packages", "dist-packages", f"{os.sep}lib{os.sep}python"))
    )
