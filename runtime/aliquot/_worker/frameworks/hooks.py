"""Puts in place the hooks that a starting worker needs. Most need none, and import nothing."""

from collections.abc import Mapping
from typing import Any

from aliquot._api.ranks import REFUSAL_VARIABLE
from aliquot._wire.specs import Identity


def install(identity: Identity, runtime_env: Mapping[str, Any]) -> None:
    if identity.gpu_caps:
        from aliquot._worker.frameworks import caps

        caps.install(identity)
    if "env_vars" in runtime_env and (reason := runtime_env["env_vars"].get(REFUSAL_VARIABLE)):
        from aliquot._worker.frameworks import nccl

        nccl.refuse(reason)
