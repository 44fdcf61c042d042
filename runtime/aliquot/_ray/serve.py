"""Engines ask Serve whether they run in one of its replicas. Without Serve, they never do."""

from typing import NoReturn


class RayServeException(Exception):
    pass


def get_replica_context() -> NoReturn:
    raise RayServeException("This process is not a replica of Ray Serve.")
