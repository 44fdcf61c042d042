"""Keeps a worker group whose ranks share a GPU from starting NCCL, which would fail late or hang."""

from __future__ import annotations

import functools
import inspect
import os
from typing import Any

from aliquot._api.ranks import nccl_allows_sharing
from aliquot._worker.frameworks import imports


def refuse(reason: str) -> None:
    """NCCL's switch for shared GPUs is read at the call, since a rank may set it for itself."""
    imports.after("torch.distributed", functools.partial(_guard, reason, _rendezvous()))


def _rendezvous() -> tuple[str | None, ...]:
    return os.environ.get("MASTER_PORT"), os.environ.get("WORLD_SIZE")


def _guard(reason: str, groups_own: tuple[str | None, ...], distributed: Any) -> None:
    if not distributed.is_available():
        return
    join = distributed.init_process_group

    @functools.wraps(join)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(join).bind(*args, **kwargs).arguments
        is_whole_group = _rendezvous() == groups_own and str(given.get("world_size")) in (
            "None",
            "-1",
            groups_own[1],
        )
        if is_whole_group and "nccl" in str(given.get("backend")).lower() and not nccl_allows_sharing():
            raise ValueError(reason)
        return join(*args, **kwargs)

    distributed.init_process_group = distributed.distributed_c10d.init_process_group = init_process_group
