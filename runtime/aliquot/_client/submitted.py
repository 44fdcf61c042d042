"""What the driver of a submitted job inherits from the job."""

import os
from collections.abc import Mapping
from typing import Any

from aliquot._runtime_env.uris import code_entries, is_snapshot

CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
OVERRIDE_VARIABLE = "RAY_OVERRIDE_JOB_RUNTIME_ENV"


def inherit(
    runtime_env: Mapping[str, Any] | None, metadata: Mapping[str, str], starts_runtime: bool = False
) -> tuple[dict[str, Any], dict[str, str]]:
    """The job's runtime_env and metadata, with those that `init` was given added to them."""
    import json

    try:
        config = json.loads(os.environ[CONFIG_VARIABLE])
        jobs_env, jobs_metadata = dict(config.get("runtime_env") or {}), dict(config.get("metadata") or {})
        if starts_runtime and any(map(is_snapshot, code_entries(jobs_env))):
            jobs_env = {}  # Only the job's cluster has those. Workers get the copies from this process.
    except (ValueError, TypeError, AttributeError):
        raise ValueError(
            f'{CONFIG_VARIABLE} must hold JSON such as {{"runtime_env": {{...}}}}. Correct it, or unset it.'
        ) from None
    if not isinstance(runtime_env, Mapping | None):
        raise TypeError(f"runtime_env must be a dict, not {runtime_env!r}.")
    own = {key: value for key, value in (runtime_env or {}).items() if value is not None}
    own_variables, jobs_variables = own.pop("env_vars", {}), jobs_env.pop("env_vars", None) or {}
    clashes = [
        *_clashes(jobs_env, own),
        *(f"env_vars[{name!r}]" for name in _clashes(jobs_variables, own_variables)),
    ]
    if clashes and os.environ.get(OVERRIDE_VARIABLE) != "1":
        raise ValueError(
            f"The job and init() give runtime_env different values for {', '.join(clashes)}. Set each in "
            f"one place only, or set {OVERRIDE_VARIABLE}=1 to let those of init() win."
        )
    merged = {**jobs_env, **own, "env_vars": {**jobs_variables, **own_variables}}
    return merged, {**{str(key): str(value) for key, value in jobs_metadata.items()}, **metadata}


def _clashes(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    return [key for key, value in second.items() if first.get(key) not in (None, value)]
