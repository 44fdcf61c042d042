"""The environment that a job's, a task's or an actor's worker starts in. A plain dict works as well."""

import json
from typing import Any

from aliquot._runtime_env import check_config, check_keys

__all__ = ["RuntimeEnv", "RuntimeEnvConfig"]


class RuntimeEnvConfig(dict[str, Any]):
    """Ray's settings for installing packages. aliquot installs none, so they change nothing."""

    def __init__(
        self, setup_timeout_seconds: int = 600, eager_install: bool = True, log_files: list[str] | None = None
    ) -> None:
        super().__init__(
            setup_timeout_seconds=setup_timeout_seconds,
            eager_install=eager_install,
            log_files=log_files or [],
        )
        check_config(self)

    def to_dict(self) -> dict[str, Any]:
        return dict(self)


class RuntimeEnv(dict[str, Any]):
    """A `runtime_env` whose keys are checked when it is made, and whose values when it is used.

    Args:
        env_vars: Variables set before any user code is imported. They add to the parent's.
        working_dir: A folder that becomes the worker's current one, and is searched first for imports.
        py_modules: Packages or modules to make importable: their paths, or the modules themselves.
        py_executable: The command that starts Python, such as another virtual environment's.
        worker_process_setup_hook: A function, or its dotted name, that each worker calls once.
        preload_modules: Names of modules that each worker imports before the hook.
        nsight: "default", or options of `nsys profile`, to start the worker under it.
        excludes: Patterns of files in `working_dir` and `py_modules` not to send to other nodes.
    """

    def __init__(self, **fields: Any) -> None:
        super().__init__({key: value for key, value in fields.items() if value is not None})
        check_keys(self)

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def serialize(self) -> str:
        return json.dumps(self, sort_keys=True)

    @classmethod
    def deserialize(cls, serialized_runtime_env: str) -> "RuntimeEnv":
        return cls(**json.loads(serialized_runtime_env))

    def env_vars(self) -> dict[str, str]:
        return self.get("env_vars", {})

    def working_dir(self) -> str:
        return self.get("working_dir", "")

    def py_modules(self) -> list[str]:
        return list(self.get("py_modules", ()))

    def py_executable(self) -> str | None:
        return self.get("py_executable")
