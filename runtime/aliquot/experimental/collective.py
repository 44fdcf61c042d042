"""Groups of actors between which `tensor_transport` sends tensors directly."""

from aliquot._api.tensors.groups import (
    CommunicatorHandle,
    create_collective_group,
    destroy_all_collective_groups,
    destroy_collective_group,
    get_collective_groups,
)

__all__ = [
    "CommunicatorHandle",
    "create_collective_group",
    "destroy_all_collective_groups",
    "destroy_collective_group",
    "get_collective_groups",
]
