"""Turns the environments that a program gives into those that are sent to the controller."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from aliquot._runtime_env.checks import merge
from aliquot._runtime_env.driver_code import DRIVER_CODE, ImportWatch
from aliquot._runtime_env.uris import code_entries, is_within, original_path
from aliquot._runtime_env.uv_run import find_uv_run

if TYPE_CHECKING:
    from aliquot._runtime_env.snapshots import Snapshots
    from aliquot._wire.specs import Identity, JobSpec


class _Caller:
    """What this process remembers while it belongs to one job."""

    def __init__(self) -> None:
        self.watch: ImportWatch | None = None  # Only a driver has one.
        self.late_variables: dict[str, str] = {}
        self._snapshots: Snapshots | None = None
        self._reloads: dict[str, int] = {}  # For each folder, those of its modules before its snapshot.
        self._lock = threading.RLock()

    def with_snapshots(
        self, env: dict[str, Any], inherited: list[str], identity: Identity | None
    ) -> dict[str, Any]:
        from aliquot._runtime_env.snapshots import Snapshots

        with self._lock:
            if self._snapshots is None:
                self._snapshots = Snapshots()
            if self.watch is not None and self.watch.reloaded:
                env = self._without_outdated(env, self.watch.reloaded, self._snapshots)
            if identity is not None:  # So that a job's processes share the snapshot of one folder.
                self._snapshots.salt = f"{identity.namespace} {identity.job}".encode()
            env = self._snapshots.take(env, inherited)
            if identity is not None:
                self.hand_over(identity)
            return env

    def hand_over(self, identity: Identity) -> None:
        if self._snapshots is not None:
            self._snapshots.hand_over(identity.address, identity.job)

    def _without_outdated(
        self, env: dict[str, Any], reloaded: list[str], snapshots: Snapshots
    ) -> dict[str, Any]:
        """A reload asks for the new code, so the folder that holds it is named by its path again."""

        def current(entry: str) -> str:
            folder = original_path(entry)
            count = sum(is_within(file, folder) for file in reloaded)
            if count > self._reloads.get(folder, 0):
                self._reloads[folder] = count
                snapshots.forget(folder)
            return folder if count else entry

        if "working_dir" in env:
            env["working_dir"] = current(env["working_dir"])
        if "py_modules" in env:
            env["py_modules"] = list(map(current, env["py_modules"]))
        return env


_caller = _Caller()


class JobEnvironment:
    """Takes the snapshots of a job's runtime_env, before anything starts, and notes how the driver began."""

    def __init__(self, job: JobSpec) -> None:
        # Not at the top: a new agent imports this module before it starts its first fork server.
        from aliquot._core import decode_message, encode_message

        self._caller, env = _Caller(), decode_message(job.runtime_env)
        if code_entries(env):
            env = self._caller.with_snapshots(env, [], None)
        uv_run, uv_project = find_uv_run()
        self.job = job._replace(
            runtime_env=encode_message(env),
            argv=tuple(map(str, sys.argv)),
            python_version=f"{sys.version_info.major}.{sys.version_info.minor}",
            uv_run=uv_run,
            uv_project=uv_project,
        )

    def hand_over(self, identity: Identity) -> None:
        """Call after joining."""
        global _caller
        self._caller.hand_over(identity)
        _caller = self._caller


def watch_imports(on_change: Callable[[], None]) -> None:
    """In a driver. After `on_change`, `for_call` gives another result than before."""
    _caller.watch = ImportWatch(on_change)
    _caller.watch.start()


def add_late_variables(variables: Mapping[str, str]) -> None:
    """They join the `env_vars` of later calls, unless those have their own value."""
    _caller.late_variables.update(variables)


def leave_job() -> None:
    global _caller
    if _caller.watch is not None:
        _caller.watch.stop()
    _caller = _Caller()


def for_call(
    identity: Identity, parent: Mapping[str, Any], given: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The environment of a task or an actor, whose snapshots the cluster has once this returns."""
    env, watch = merge(parent, given), _caller.watch
    if _caller.late_variables:
        env["env_vars"] = {**_caller.late_variables, **env.get("env_vars", {})}
    if watch is not None:
        watch.catch_up()
        if any(watch.changes):
            env[DRIVER_CODE] = watch.changes
    if (given is not None or DRIVER_CODE in env) and code_entries(env):
        return _caller.with_snapshots(env, code_entries(parent), identity)
    return env


os.register_at_fork(after_in_child=leave_job)
