"""The environment that a job's, a task's or an actor's worker starts in. A plain dict works as well."""

import json
from typing import Any

from aliquot._runtime_env.checks import check_config, check_keys, merge

__all__ = ["RuntimeEnv", "RuntimeEnvConfig"]


class RuntimeEnvConfig(dict[str, Any]):
    """How a runtime environment's packages are installed. Give it as the environment's `config`.

    Args:
        setup_timeout_seconds: How long an install may take, or -1 for no limit.
        eager_install: Whether the driver's node sets up the environment of `init` before the first call.
        log_files: Files for Ray's dashboard to show. aliquot keeps the list, and does not read them.

    Raises:
        TypeError: A value has the wrong type.
        ValueError: The timeout is neither positive nor -1.
    """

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
        """The settings as a plain dict."""
        return dict(self)


class RuntimeEnv(dict[str, Any]):
    """A `runtime_env` whose keys are checked when it is made, and whose values when it is used.

    Any key that is not listed here is passed on to the workers, and has no effect.

    Args:
        env_vars: Variables set before any user code is imported. They add to the parent's.
        working_dir: A folder or a zip file. Workers run in a copy of it, and import from there first.
        py_modules: Packages or modules to copy and make importable: their paths, or the modules themselves.
        excludes: Patterns of files to leave out of `working_dir` and `py_modules`, as in .gitignore.
        pip: Packages to install: a list, a requirements file, or a dict with `packages` and options.
        uv: The same, with uv's options.
        conda: The name or the path of a conda environment that exists on the node.
        py_executable: The command that starts Python, such as another virtual environment's.
        worker_process_setup_hook: A function, or its dotted name, that each worker calls once.
        preload_modules: Names of modules that each worker imports before the hook.
        nsight: "default", or options of `nsys profile`, to start the worker under it.
        config: A `RuntimeEnvConfig`, or a dict of its arguments.

    Raises:
        ValueError: A key asks for what aliquot does not do, such as `container`, or both `pip` and `uv` are
            given.
    """

    def __init__(self, **fields: Any) -> None:
        super().__init__({key: value for key, value in fields.items() if value is not None})
        check_keys(self)

    def to_dict(self) -> dict[str, Any]:
        """The environment as a plain dict."""
        return dict(self)

    def serialize(self) -> str:
        """The environment as JSON."""
        return json.dumps(self, sort_keys=True)

    @classmethod
    def deserialize(cls, serialized_runtime_env: str) -> "RuntimeEnv":
        """Read what `serialize` wrote."""
        return cls(**json.loads(serialized_runtime_env))

    def set(self, name: str, value: Any) -> None:
        """Set one key, such as a site's own."""
        check_keys({name: value})
        self[name] = value

    def env_vars(self) -> dict[str, str]:
        """The variables, or an empty dict."""
        return self.get("env_vars", {})

    def has_working_dir(self) -> bool:
        """Whether `working_dir` is set."""
        return bool(self.get("working_dir"))

    def working_dir(self) -> str:
        """The path that was given, or in a running program the URI of its snapshot. Empty if not set."""
        return self.get("working_dir", "")

    def py_modules(self) -> list[str]:
        """The paths that were given, or in a running program the URIs of their snapshots."""
        return list(self.get("py_modules", ()))

    def py_executable(self) -> str | None:
        """The command that starts Python, if one is set."""
        return self.get("py_executable")

    def preload_modules(self) -> list[str]:
        """The modules that each worker imports first."""
        return list(self.get("preload_modules", ()))

    def has_pip(self) -> bool:
        """Whether `pip` is set."""
        return bool(self.get("pip"))

    def pip_config(self) -> dict[str, Any]:
        """`pip` as a dict with a list of `packages`, in whichever form it was given. Empty if not set."""
        return merge({}, {"pip": self.get("pip")}).get("pip", {})

    def has_uv(self) -> bool:
        """Whether `uv` is set."""
        return bool(self.get("uv"))

    def uv_config(self) -> dict[str, Any]:
        """`uv` as a dict with a list of `packages`, in whichever form it was given. Empty if not set."""
        return merge({}, {"uv": self.get("uv")}).get("uv", {})

    def has_conda(self) -> bool:
        """Whether `conda` is set."""
        return bool(self.get("conda"))

    def conda_env_name(self) -> str | None:
        """The name or path of the conda environment, if one is set."""
        return self.get("conda")
