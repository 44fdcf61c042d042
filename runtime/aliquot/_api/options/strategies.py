"""Values for the `scheduling_strategy` option, which says where a task or an actor runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from operator import index
from typing import Any, Literal

from aliquot._api.options.group import PlacementGroup, check_group
from aliquot._ids import NodeID
from aliquot._labels import ANY_VALUE, validate_labels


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
        _spill_on_unavailable: With `soft`, whether to run elsewhere even if that node is only busy.
    """

    def __init__(
        self,
        node_id: str | NodeID,
        soft: bool,
        _spill_on_unavailable: bool = False,
        _fail_on_unavailable: bool = False,
    ) -> None:
        if isinstance(node_id, NodeID):
            node_id = node_id.hex()
        if not isinstance(node_id, str):
            raise TypeError(f"node_id must be a string, the 'NodeID' of one of nodes(), not {node_id!r}.")
        if not isinstance(soft, bool):
            raise TypeError(f"soft must be True or False, not {soft!r}.")
        if _spill_on_unavailable and not soft:
            raise ValueError(
                "_spill_on_unavailable=True lets work run on another node, so it needs soft=True."
            )
        if _fail_on_unavailable:
            raise ValueError(
                "aliquot does not support _fail_on_unavailable=True. Bound the wait with get(timeout=)."
            )
        self.node_id = node_id
        self.soft = soft
        self._spill_on_unavailable = _spill_on_unavailable

    def __repr__(self) -> str:
        return f"NodeAffinitySchedulingStrategy({self.node_id!r}, soft={self.soft})"


class _Condition:
    """What a node's label must be. `expression` says it as a label selector does."""

    expression: str

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, getattr(self, 'values', ())))})"


class In(_Condition):
    """The label has one of these values."""

    def __init__(self, *values: str) -> None:
        self.values = _check_values("In", values)
        self.expression = f"in({','.join(values)})"


class NotIn(_Condition):
    """The label is missing, or has none of these values."""

    def __init__(self, *values: str) -> None:
        self.values = _check_values("NotIn", values)
        self.expression = f"!in({','.join(values)})"


class Exists(_Condition):
    """The node has the label, with any value."""

    expression = ANY_VALUE


class DoesNotExist(_Condition):
    """The node does not have the label."""

    expression = f"!{ANY_VALUE}"


class NodeLabelSchedulingStrategy:
    """Run on a node that is chosen by its labels: `NodeLabelSchedulingStrategy({"zone": In("a", "b")})`.

    Args:
        hard: For each label, a condition that the node must meet. The work waits until one does.
        soft: More conditions. A node that also meets these is taken if it has room.

    Raises:
        ValueError: Both are empty, or a condition is not an `In`, `NotIn`, `Exists` or `DoesNotExist`.
    """

    def __init__(
        self, hard: Mapping[str, _Condition] | None, *, soft: Mapping[str, _Condition] | None = None
    ) -> None:
        self.hard, self.soft = _check_conditions("hard", hard), _check_conditions("soft", soft)
        if not (self.hard or self.soft):
            raise ValueError(
                "hard and soft cannot both be empty. Give a condition such as {'zone': In('a')}."
            )

    def __repr__(self) -> str:
        return f"NodeLabelSchedulingStrategy({self.hard}, soft={self.soft})"


Strategy = PlacementGroupSchedulingStrategy | NodeAffinitySchedulingStrategy | NodeLabelSchedulingStrategy
SchedulingStrategyT = Literal["DEFAULT", "SPREAD"] | Strategy | None


def _check_values(condition: str, values: tuple[str, ...]) -> list[str]:
    if not values or not all(isinstance(value, str) for value in values):
        raise ValueError(
            f"{condition} takes one or more strings, as in {condition}('a', 'b'), not {values!r}."
        )
    for value in values:
        validate_labels({condition: value})
    return list(values)


def _check_conditions(name: str, conditions: Mapping[str, _Condition] | None) -> dict[str, _Condition]:
    conditions = {} if conditions is None else conditions
    if not isinstance(conditions, Mapping) or not all(
        isinstance(label, str) and isinstance(condition, _Condition)
        for label, condition in conditions.items()
    ):
        raise ValueError(
            f"{name} must map labels to In, NotIn, Exists or DoesNotExist, as in {{'zone': In('a')}}, "
            f"not {conditions!r}."
        )
    validate_labels(dict.fromkeys(conditions, ""))
    return dict(conditions)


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
