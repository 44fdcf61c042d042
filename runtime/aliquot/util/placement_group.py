"""Placement groups: bundles of resources, reserved together, each bound to its devices."""

from aliquot._api.groups import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from aliquot._api.options.group import BundleDevices, PlacementGroup
from aliquot._api.options.strategies import PlacementGroupSchedulingStrategy
from aliquot._api.public import publish

__all__ = [
    "BundleDevices",
    "PlacementGroup",
    "PlacementGroupSchedulingStrategy",
    "get_current_placement_group",
    "get_placement_group",
    "placement_group",
    "placement_group_table",
    "remove_placement_group",
]

publish(__name__, BundleDevices, PlacementGroup)
