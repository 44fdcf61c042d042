"""One set-up of the `logging` module for a driver and all its workers."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from typing import Any

from aliquot._api.context import RuntimeContext
from aliquot._client import current
from aliquot._spelling import hint

VARIABLE = "ALIQUOT_LOGGING_CONFIG"  # Carries a job's configuration to its workers.

_ENCODINGS = ("TEXT", "JSON")
_STANDARD_FIELDS = frozenset({*vars(logging.makeLogRecord({})), "asctime", "message", "taskName"})
_ALWAYS_IN_JSON = ("asctime", "levelname", "message", "filename", "lineno", "process")


@dataclasses.dataclass
class LoggingConfig:
    """Sets up the root logger of the driver and of every worker: `init(logging_config=LoggingConfig())`.

    Each record goes to standard error, with its `extra` fields and the ids of its job, node, worker,
    actor and task.

    Args:
        encoding: "TEXT" for people, or "JSON" for one object on each line.
        log_level: The lowest level to write, such as "DEBUG".
        additional_log_standard_attrs: More attributes of `logging.LogRecord` to write, such as "name".

    Raises:
        ValueError: The encoding, the level or an attribute is unknown.
    """

    encoding: str = "TEXT"
    log_level: str | int = "INFO"
    additional_log_standard_attrs: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        if self.encoding not in _ENCODINGS:
            raise ValueError(f"Invalid encoding type: {self.encoding!r}. Choose 'TEXT' or 'JSON'.")
        if not isinstance(self.log_level, int) and not isinstance(logging.getLevelName(self.log_level), int):
            raise ValueError(f"{self.log_level!r} is not a log level. Give one such as 'DEBUG' or 'INFO'.")
        for name in self.additional_log_standard_attrs:
            if name not in _STANDARD_FIELDS:
                raise ValueError(
                    f"{name!r} is not an attribute of a log record. {hint(name, _STANDARD_FIELDS)}"
                )

    def to_dict(self) -> dict[str, Any]:
        """The fields, as data that JSON can hold."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> LoggingConfig:
        """The reverse of `to_dict`. Other keys are ignored."""
        return cls(**{field.name: d[field.name] for field in dataclasses.fields(cls) if field.name in d})


class _Formatter(logging.Formatter):
    def __init__(self, config: LoggingConfig) -> None:
        super().__init__("%(asctime)s\t%(levelname)s %(filename)s:%(lineno)s -- %(message)s")
        self._config = config

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)  # This also gives the record its message, time and traceback.
        fields = {name: getattr(record, name, None) for name in self._config.additional_log_standard_attrs}
        fields |= {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
        fields |= _whereabouts() | {"timestamp_ns": int(record.created * 1e9)}
        if self._config.encoding == "TEXT":
            return " ".join([text, *(f"{name}={value}" for name, value in fields.items())])
        standard = (*_ALWAYS_IN_JSON, "exc_text") if record.exc_text else _ALWAYS_IN_JSON
        return json.dumps({name: getattr(record, name) for name in standard} | fields, default=str)


def apply(config: object, runtime_env: Mapping[str, Any] | None) -> dict[str, Any]:
    """Set up the driver, and return the runtime_env that has its workers do the same.

    With no `config`, RAY_LOGGING_CONFIG_ENCODING names the encoding.
    """
    if config is None:
        config = LoggingConfig(os.environ["RAY_LOGGING_CONFIG_ENCODING"])
    elif isinstance(config, Mapping):
        config = LoggingConfig.from_dict(config)
    if not isinstance(config, LoggingConfig):
        raise TypeError(f"logging_config must be a LoggingConfig, not {config!r}.")
    _install(config)
    env = dict(runtime_env or {})
    return {**env, "env_vars": {**(env.get("env_vars") or {}), VARIABLE: json.dumps(config.to_dict())}}


def follow_driver() -> None:
    """Set up a worker whose job has a configuration."""
    _install(LoggingConfig.from_dict(json.loads(os.environ[VARIABLE])))


def _install(config: LoggingConfig) -> None:
    root = logging.getLogger()
    for earlier in [each for each in root.handlers if isinstance(each.formatter, _Formatter)]:
        root.removeHandler(earlier)
    handler = logging.StreamHandler()
    handler.setLevel(config.log_level)
    handler.setFormatter(_Formatter(config))
    root.addHandler(handler)
    root.setLevel(config.log_level)


def _whereabouts() -> dict[str, str]:
    if current.context is None:
        return {}
    context = RuntimeContext()
    ids = {
        "job_id": context.get_job_id(),
        "worker_id": context.get_worker_id(),
        "node_id": context.get_node_id(),
        "actor_id": context.get_actor_id(),
        "task_id": context.get_task_id(),
        "task_name": context.get_task_name(),
        "task_func_name": context.get_task_function_name(),
        "actor_name": context.get_actor_name(),
    }
    return {name: value for name, value in ids.items() if value}
