"""The tensors that this actor has returned by `tensor_transport`, and keeps for whoever reads the results."""

from __future__ import annotations

import time
from typing import Any

POLL_SECONDS = 0.001

kept: dict[int, list[Any]] = {}  # By the id of an object that lives as long as the result does.


def wait_tensor_freed(tensor: Any, timeout: float | None = None) -> None:
    """In an actor, wait until no result refers to a tensor that it returned by `tensor_transport`.

    From then on, changing the tensor cannot change what a receiver gets.

    Raises:
        TimeoutError: A reference to such a result still existed after `timeout` seconds.
    """
    began, memory = time.monotonic(), _memory_of(tensor)
    while any(_memory_of(each) == memory for tensors in list(kept.values()) for each in tensors):
        if timeout is not None and time.monotonic() - began >= timeout:
            raise TimeoutError(
                f"A result still refers to the tensor after {timeout:g} s. Delete every reference to it."
            )
        time.sleep(POLL_SECONDS)


def _memory_of(tensor: Any) -> int:
    """`state_dict()` and `detach()` give other objects for the same memory."""
    return tensor.untyped_storage().data_ptr() or id(tensor)
