"""Makes a runtime environment ready on this node: its files, its interpreter and its packages.

Most jobs need none of that, so each part is imported when it is first used.
"""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from aliquot._node.forking.environment import (
    Interpreter,
    asked_variables,
    inherited_from,
    launch_for,
    plain_interpreter,
)
from aliquot._node.processes.supervisor import Launch, Supervisor
from aliquot._runtime_env.activation import ARGV, IMPORT_PATH
from aliquot._runtime_env.driver_code import DRIVER_CODE, DriverCode
from aliquot._runtime_env.uris import code_entries, is_snapshot, is_within, original_path
from aliquot._runtime_env.variables import WORKING_DIR_VARIABLE
from aliquot._wire.specs import JobSpec, NodeSpec
from aliquot.exceptions import RuntimeEnvSetupError

if TYPE_CHECKING:
    from aliquot._node.code.exchange import DialHead
    from aliquot._node.code.installs import Installs, Say, Venv
    from aliquot._node.code.scratch import Scratch
    from aliquot._node.code.shipping import ShippedCode
    from aliquot._node.code.snapshots import Archives, Copies, HeadsArchives


class Setup(NamedTuple):
    """All that starting a worker in an environment takes."""

    launch: Launch
    variables: dict[str, str]
    env: dict[str, Any]  # For `activate` in the worker, with this node's paths.
    venv: Venv | None = None


class Setups:
    def __init__(
        self, node: NodeSpec, supervisor: Supervisor, venvs_in_use: Callable[[], Collection[object]]
    ) -> None:
        self.dial_head: DialHead | None = None  # Set on a node of a cluster.
        self._node, self._supervisor, self._venvs_in_use = node, supervisor, venvs_in_use

    def at_once(self, job: JobSpec, env: Mapping[str, Any]) -> Setup | None:
        """The setup of an environment that needs no waiting, or else None."""
        if self._is_from_afar(job) or code_entries(env) or env.keys() & {"pip", "uv", "conda"}:
            return None
        return _setup(job, {**env, IMPORT_PATH: ()}, plain_interpreter(job, env))

    async def prepare(self, public_id: int, job: JobSpec, env: Mapping[str, Any], say: Say) -> Setup:
        """Raises RuntimeEnvSetupError. `say` gets lines of progress for the user."""
        local = await self._with_copies(public_id, job, env)
        python = await self._interpreter(public_id, job, env, local)
        if self._is_from_afar(job):
            moved, late = await self._ship_modules(public_id, job, env, say), DriverCode.of(env)
            job = job._replace(sys_path=moved(job.sys_path))
            local[DRIVER_CODE] = late.reloads, moved(late.prepended), moved(late.appended)
        if not env.keys() & {"pip", "uv"}:
            return _setup(job, local, python)
        venv = await self._venv(public_id, job, local, python, say)
        inside = python._replace(
            command=(venv.python,),
            foreign=True,
            variables={**python.variables, "VIRTUAL_ENV": venv.folder},
            programs=(os.path.dirname(venv.python), *python.programs),
        )
        return _setup(job, local, inside)._replace(venv=venv)

    async def release(self, public_id: int) -> None:
        """The program has no worker left on this node, and will get none."""
        if "_copies" in vars(self):
            await self._copies.release(public_id)
        if "_shipped" in vars(self):
            await self._shipped.release(public_id)

    def close(self) -> None:
        if "_copies" in vars(self):
            self._copies.close()
        if "_scratch" in vars(self):
            self._scratch.close()

    @cached_property
    def archives(self) -> Archives | HeadsArchives:
        """Where the cluster keeps its snapshots. The head of a cluster sets this itself."""
        from aliquot._node.code.snapshots import Archives, HeadsArchives

        return HeadsArchives(self.dial_head) if self.dial_head else Archives()

    @cached_property
    def _scratch(self) -> Scratch:
        from aliquot._node.code.scratch import Scratch

        return Scratch()

    @cached_property
    def _copies(self) -> Copies:
        from aliquot._node.code.snapshots import Copies

        return Copies(self._new_folder, self.archives.open)

    @cached_property
    def _shipped(self) -> ShippedCode:
        from aliquot._node.code.shipping import ShippedCode

        assert self.dial_head is not None
        return ShippedCode(self._new_folder, self.dial_head)

    @cached_property
    def _installs(self) -> Installs:
        from aliquot._node.code.installs import Installs

        return Installs(self._supervisor, self._new_folder, self._venvs_in_use)

    def _new_folder(self, kind: str) -> str:
        return self._scratch.new_folder(kind)

    def _is_from_afar(self, job: JobSpec) -> bool:
        return job.origin != self._node.address

    async def _with_copies(self, public_id: int, job: JobSpec, env: Mapping[str, Any]) -> dict[str, Any]:
        folders = {}
        for entry in code_entries(env):
            if is_snapshot(entry):
                folders[entry] = await self._copies.folder_of(public_id, entry)
            elif os.path.exists(entry):
                folders[entry] = entry if entry == env.get("working_dir") else os.path.dirname(entry)
            else:
                raise RuntimeEnvSetupError(
                    f"{entry} was too large to copy, and this node does not have it. Leave data out with "
                    f"runtime_env['excludes'], or put the folder at the same path on every node."
                )
        local, import_path = dict(env), [folders[entry] for entry in env.get("py_modules", ())]
        if entry := env.get("working_dir", ""):
            local["working_dir"] = folders[entry]
            inside = (
                _in_copy(path, entry, folders[entry]) for path in DriverCode.of(env).around(job.sys_path)
            )
            import_path[:0] = [folders[entry], *filter(None, inside)]
        return {**local, IMPORT_PATH: tuple(dict.fromkeys(import_path))}

    async def _ship_modules(
        self, public_id: int, job: JobSpec, env: Mapping[str, Any], say: Say
    ) -> Callable[[Sequence[str]], tuple[str, ...]]:
        """Returns a function from the driver's import paths to this node's."""
        from aliquot._node.code.shipping import modules_of

        moved = {}
        for source in modules_of(job, env):
            try:
                moved[source.path] = await self._shipped.path_of(public_id, job, env, source)
            except RuntimeEnvSetupError as error:  # None of them may be needed.
                say([f"aliquot: {error}"])
        return lambda paths: tuple(moved.get(path, path) for path in paths)

    async def _interpreter(
        self, public_id: int, job: JobSpec, env: Mapping[str, Any], local: Mapping[str, Any]
    ) -> Interpreter:
        python = plain_interpreter(job, local)
        if "conda" in env:
            from aliquot._node.code.conda import conda_interpreter

            environ = {**os.environ, **inherited_from(job), **asked_variables(job, local, python)}
            conda = await asyncio.to_thread(conda_interpreter, env["conda"], environ)
            return conda._replace(command=python.command, cwd=python.cwd) if python.foreign else conda
        has_drivers_python = job.hostname == socket.gethostname() and os.path.exists(job.python)
        if job.uv_run and not python.foreign and self._is_from_afar(job) and not has_drivers_python:
            from aliquot._node.code.shipping import uv_project_of
            from aliquot._node.code.uv_run import uv_run_interpreter

            project = "working_dir" in env and _in_copy(
                job.uv_project, env["working_dir"], local["working_dir"]
            )
            project = project or await self._shipped.path_of(public_id, job, env, uv_project_of(job, env))
            return await asyncio.to_thread(uv_run_interpreter, job, project, inherited_from(job))
        return python

    async def _venv(
        self, public_id: int, job: JobSpec, local: Mapping[str, Any], base: Interpreter, say: Say
    ) -> Venv:
        from aliquot._node.code.installs import Order

        key, variables = "pip" if "pip" in local else "uv", asked_variables(job, local, base)
        if "working_dir" in local:
            variables[WORKING_DIR_VARIABLE] = local["working_dir"]
        order = Order(
            job=public_id,
            key=key,
            asked=local[key],
            base=launch_for(job, {name: value for name, value in local.items() if name != "nsight"}, base),
            variables=variables,
            cwd=local.get("working_dir", job.cwd if os.path.isdir(job.cwd) else None),
            timeout=local.get("config", {}).get("setup_timeout_seconds"),
        )
        return await self._installs.venv_for(order, say)


def _setup(job: JobSpec, local: Mapping[str, Any], python: Interpreter) -> Setup:
    return Setup(
        launch_for(job, local, python), asked_variables(job, local, python), {**local, ARGV: job.argv}
    )


def _in_copy(path: str, entry: str, copy: str) -> str | None:
    """Where the copy of `entry` has the driver's folder `path`, if it does."""
    original = original_path(entry)
    moved = copy + path[len(original) :]
    return moved if is_within(path, original) and os.path.isdir(moved) else None
