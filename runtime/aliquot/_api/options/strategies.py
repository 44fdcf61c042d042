"""Values for the `scheduling_strategy` option, which says where a task or an actor runs."""

from __future__ import annotations

from collections.abc import Iterable
from operator import index
from typing import Any, Literal

from aliquot._api.options.group import PlacementGroup, check_group


class PlacementGroupSchedulingStrategy:
    """Run in a bundle of a placement group, on that bundle's devices.

    Args:
        placement_group: The group, or None to run outside any.
        placement_group_bundle_index: The bundle, or -1 for any that has room.
        placement_group_capture_child_tasks: Whether the work that this work starts joins the group.
        bundle_index: A shorter name for `placement_group_bundle_index`.
        bundle_indices: Several bundles of one node, for an actor that spans them. Its amounts are
            split evenly over them.
    """

    def __init__(
        self,
        placement_group: PlacementGroup | None,
        placement_group_bundle_index: int = -1,
        placement_group_capture_child_tasks: bool | None = None,
        *,
        bundle_index: int | None = None,
        bundle_indices: Iterable[int] | None = None,
    ) -> None:
        long_index = -1 if placement_group_bundle_index is None else placement_group_bundle_index
        if (long_index != -1) + (bundle_index is not None) + (bundle_indices is not None) > 1:
            raise ValueError(
                "Give only one of placement_group_bundle_index, bundle_index and bundle_indices."
            )
        self.placement_group = None if placement_group is None else check_group(placement_group)
        self.placement_group_bundle_index = _check_index(
            long_index if bundle_index is None else bundle_index, -1
        )
        self.placement_group_capture_child_tasks = placement_group_capture_child_tasks
        self.bundle_indices = None if bundle_indices is None else _check_span(bundle_indices)

    @property
    def bundle_index(self) -> int:
        return self.placement_group_bundle_index

    def __repr__(self) -> str:
        where = f"bundle_indices={list(self.bundle_indices)}" if self.bundle_indices else self.bundle_index
        return f"PlacementGroupSchedulingStrategy({self.placement_group!r}, {where})"


class NodeAffinitySchedulingStrategy:
    """Run on one node.

    Args:
        node_id: A "NodeID" of `nodes()`, or `get_runtime_context().get_node_id()`.
        soft: Whether to run elsewhere, instead of failing, if that node is gone or too small.
    """

    def __init__(self, node_id: str, soft: bool) -> None:
        if not isinstance(node_id, str):
            raise TypeError(f"node_id must be a string, the 'NodeID' of one of nodes(), not {node_id!r}.")
        if not isinstance(soft, bool):
            raise TypeError(f"soft must be True or False, not {soft!r}.")
        self.node_id = node_id
        self.soft = soft

    def __repr__(self) -> str:
        return f"NodeAffinitySchedulingStrategy({self.node_id!r}, soft={self.soft})"


SchedulingStrategyT = (
    Literal["DEFAULT", "SPREAD"] | PlacementGroupSchedulingStrategy | NodeAffinitySchedulingStrategy | None
)


def _check_index(bundle: Any, least: int) -> int:
    if isinstance(bundle, bool) or not hasattr(bundle, "__index__"):
        raise TypeError(f"A bundle index must be a whole number, not {bundle!r}.")
    if bundle < least:
        raise ValueError(f"The bundle index {bundle} names no bundle. Bundles are counted from 0.")
    return index(bundle)


def _check_span(bundles: Iterable[int]) -> tuple[int, ...]:
    if not isinstance(bundles, Iterable):
        raise TypeError(f"bundle_indices must be a list such as [0, 1], not {bundles!r}.")
    span = tuple(_check_index(bundle, 0) for bundle in bundles)
    if not span or len(set(span)) < len(span):
        raise ValueError(f"bundle_indices is {list(span)}. Name at least one bundle, and each only once.")
    return span
