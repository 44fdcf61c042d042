"""NCCL takes one rank of a group on each GPU. Given two, it fails late or hangs, so this checks first."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence

from aliquot._client import current
from aliquot._wording import series

Device = tuple[str, str]  # A node's id, and the id of a GPU there.
REFUSAL_VARIABLE = "ALIQUOT_NCCL_REFUSAL"  # A worker group tells its ranks the reason in this.


def own_device() -> Device | None:
    """This process's GPU if it holds just one. A holder of several has each whole, so shares none."""
    identity = current.client().identity
    held = [position for position, _ in current.worker.grant.gpus] if current.worker else []
    return (identity.node, str(identity.device_ids[held[0]])) if len(held) == 1 else None


def nccl_allows_sharing() -> bool:
    return os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"  # Experimental, since NCCL 2.30.


def why_nccl_fails(devices: Sequence[Device | None], group: str) -> str | None:
    """`devices` are in the order of ranks, and `group` is as in "the worker group"."""
    ranks = defaultdict(list)
    for rank, device in enumerate(devices):
        if device is not None:
            ranks[device].append(str(rank))
    for (node, gpu), together in ranks.items():
        if len(together) > 1:
            return (
                f"The ranks {series(together)} of {group} share GPU {gpu} of the node {node[:8]}, and NCCL "
                f"takes only one rank on each GPU. Give each rank a GPU of its own, as bundles of "
                f"{{'GPU': 1}} in a placement group do, or use the backend 'gloo'."
            )
    return None


def refusal_variables(devices: Sequence[Device | None]) -> dict[str, str]:
    """What the ranks of a worker group must be started with. Their backend is not known yet."""
    reason = why_nccl_fails(devices, "this worker group")
    return {REFUSAL_VARIABLE: reason or ""} if reason or REFUSAL_VARIABLE in os.environ else {}


def refuse_shared_devices(devices: Sequence[Device | None], group: str) -> None:
    """Raise ValueError if two ranks have the same GPU."""
    if not nccl_allows_sharing() and (reason := why_nccl_fails(devices, group)):
        raise ValueError(reason)
