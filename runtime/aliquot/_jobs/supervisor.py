"""The actor in which a job's command runs.

Being a worker gives the command its resources and its runtime_env, on whichever node has them, and makes
sure that every process which it starts ends with the job.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil

from aliquot._client.submitted import CONFIG_VARIABLE
from aliquot.runtime_context import get_runtime_context

_MOST_UNREAD = 16 << 20  # Past this, the command's writes wait for the runner.
_GRACE_VARIABLE = "RAY_JOB_STOP_WAIT_TIME_S"


class Supervisor:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._unread = bytearray()
        self._exit_code: int | None = None
        self._grace = float(os.environ.get(_GRACE_VARIABLE) or 3)

    def start(self, entrypoint: str, metadata: Mapping[str, str], variables: Mapping[str, str | None]) -> str:
        """Run the command, with `variables` set or unset, and return the id of this node."""
        context = get_runtime_context()
        config = json.dumps({"runtime_env": _as_applied(context.runtime_env), "metadata": metadata})
        environ = {**os.environ, **variables, CONFIG_VARIABLE: config, "PYTHONUNBUFFERED": "1"}
        self._process = subprocess.Popen(
            entrypoint,
            shell=True,
            env={name: value for name, value in environ.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,  # So that a script's `kill 0` spares this process.
        )
        threading.Thread(target=self._watch, daemon=True).start()
        return context.get_node_id()

    def read(self) -> tuple[bytes, int | None]:
        """Wait for news: the output since the last call, and the exit code once there will be no more."""
        with self._changed:
            self._changed.wait_for(lambda: self._unread or self._exit_code is not None)
            output, self._unread = bytes(self._unread), bytearray()
            self._changed.notify_all()
            return output, self._exit_code

    def stop(self) -> None:
        """Ask the command's processes to end, and kill them if they have not after the grace period."""
        _signal_descendants(signal.SIGTERM)
        killer = threading.Timer(self._grace, _signal_descendants, [signal.SIGKILL])
        killer.daemon = True
        killer.start()

    def _watch(self) -> None:
        reader = threading.Thread(target=self._collect_output, daemon=True)
        reader.start()
        code = self._process.wait()
        # A shell dies at SIGTERM while its children are still saving their state, or a `tee` still writes.
        reader.join(self._grace)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with self._changed:
            self._exit_code = code
            self._changed.notify_all()

    def _collect_output(self) -> None:
        assert self._process.stdout is not None
        while output := self._process.stdout.read(1 << 16):
            with self._changed:
                self._unread += output
                self._changed.notify_all()
                self._changed.wait_for(lambda: len(self._unread) < _MOST_UNREAD)


def _as_applied(runtime_env: Mapping[str, Any]) -> dict[str, Any]:
    """Workers start from the driver's variables, so they would expand `PATH=$PATH:/x` a second time."""
    applied = dict(runtime_env)
    if variables := applied.get("env_vars"):
        applied["env_vars"] = {
            name: os.environ.get(name, value) if "$" in value else value for name, value in variables.items()
        }
    return applied


def _signal_descendants(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.send_signal(number)
