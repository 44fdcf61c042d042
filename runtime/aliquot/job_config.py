"""Settings of one program, in the form that Ray's `init(job_config=...)` takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

__all__ = ["JobConfig"]


class JobConfig:
    """Settings that `init(job_config=...)` applies to this program. `init`'s own keywords win over them.

    Args:
        jvm_options: Refused, as workers run only Python.
        code_search_path: Refused. Name the code in `runtime_env["py_modules"]`.
        runtime_env: The environment of every worker of the program.
        metadata: Strings that listings of jobs show with this one.
        ray_namespace: Where the names of actors and placement groups are looked up.
        default_actor_lifetime: Only "non_detached". Give each actor that must stay `lifetime="detached"`.

    Raises:
        ValueError: For a setting that is refused.
    """

    def __init__(
        self,
        jvm_options: Sequence[str] | None = None,
        code_search_path: Sequence[str] | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        *,
        metadata: Mapping[str, str] | None = None,
        ray_namespace: str | None = None,
        default_actor_lifetime: str = "non_detached",
    ) -> None:
        if jvm_options:
            raise ValueError("aliquot does not support jvm_options. Workers run only Python.")
        if code_search_path:
            raise ValueError("aliquot does not support code_search_path. Use runtime_env['py_modules'].")
        self.metadata: dict[str, str] = {}
        self.ray_namespace = ray_namespace
        self.py_logging_config: object = None
        self.set_runtime_env(runtime_env)
        self.set_default_actor_lifetime(default_actor_lifetime)
        for key, value in (metadata or {}).items():
            self.set_metadata(key, value)

    @classmethod
    def from_json(cls, job_config_json: Mapping[str, Any]) -> JobConfig:
        """Make one from a dict whose keys are the constructor's arguments."""
        return cls(**job_config_json)

    def set_metadata(self, key: str, value: str) -> None:
        """Add one pair of strings to the metadata."""
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"A job's metadata holds only strings, not {key!r}: {value!r}.")
        self.metadata[key] = value

    def set_runtime_env(self, runtime_env: Mapping[str, Any] | None, validate: bool = False) -> None:
        """Replace the workers' environment. It is checked now with `validate`, and otherwise by `init`."""
        if validate:
            from aliquot._runtime_env import merge

            merge({}, runtime_env)
        self.runtime_env = {} if runtime_env is None else runtime_env

    def set_ray_namespace(self, ray_namespace: str) -> None:
        """Replace the namespace."""
        self.ray_namespace = ray_namespace

    def set_py_logging_config(self, logging_config: object = None) -> None:
        """Give the `LoggingConfig` for the driver and its workers."""
        self.py_logging_config = logging_config

    def set_default_actor_lifetime(self, default_actor_lifetime: str) -> None:
        """Accept "non_detached", and raise ValueError for anything else."""
        if default_actor_lifetime != "non_detached":
            raise ValueError(
                f"aliquot does not support default_actor_lifetime={default_actor_lifetime!r}. "
                f"Give each actor that must outlive the program lifetime='detached'."
            )
