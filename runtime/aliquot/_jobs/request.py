"""What a user asks for when submitting a job, and its checks."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from aliquot._api.options.checks import check_actor_options
from aliquot._spelling import hint

ACCEPTED = "(accepted)"  # The end of what a runner tells the server, unless it refuses the job.
_LONGEST_ID = 200  # Bytes. It names the job's log file.
_OPTIONS = ("num_cpus", "num_gpus", "memory", "resources", "label_selector")
_FIELDS = ("entrypoint", "submission_id", "job_id", "runtime_env", "metadata")


class JobRequest(NamedTuple):
    entrypoint: str
    submission_id: str
    runtime_env: dict[str, Any]
    metadata: dict[str, str]
    options: dict[str, Any]  # What the command itself holds, as an actor's options.


def parse_request(fields: object) -> JobRequest:
    """Check the body of a submission, whose keys are the arguments of `submit_job`."""
    if not isinstance(fields, Mapping):
        raise TypeError('A job must be a JSON object, such as {"entrypoint": "python train.py"}.')
    known = (*_FIELDS, *(f"entrypoint_{name}" for name in _OPTIONS))
    if unknown := sorted(fields.keys() - known):
        raise ValueError(f"{unknown[0]!r} is not a setting of a job. {hint(unknown[0], known)}")
    entrypoint, metadata = fields.get("entrypoint"), fields.get("metadata") or {}
    if not isinstance(entrypoint, str) or not entrypoint.strip() or "\0" in entrypoint:
        raise ValueError(f"The entrypoint must be a command, such as 'python train.py', not {entrypoint!r}.")
    if not isinstance(metadata, Mapping) or not all(isinstance(text, str) for text in metadata.values()):
        raise TypeError(f"A job's metadata must be a dict of strings, not {metadata!r}.")
    if not isinstance(runtime_env := fields.get("runtime_env") or {}, Mapping):
        raise TypeError(f"runtime_env must be a dict, not {runtime_env!r}.")
    id = fields.get("submission_id") or fields.get("job_id") or f"raysubmit_{secrets.token_hex(8)}"
    options = check_actor_options({name: fields.get(f"entrypoint_{name}") or None for name in _OPTIONS})
    return JobRequest(entrypoint, _checked_id(id), dict(runtime_env), dict(metadata), options)


def _checked_id(id: object) -> str:
    if not (isinstance(id, str) and id.isprintable() and "/" not in id and len(id.encode()) <= _LONGEST_ID):
        raise ValueError(f"A submission id is at most {_LONGEST_ID} bytes of text with no '/', not {id!r}.")
    return id
