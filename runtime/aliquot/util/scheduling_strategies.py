"""Values for the `scheduling_strategy` option, which says where a task or an actor runs."""

from aliquot._api.options.strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
    SchedulingStrategyT,
)
from aliquot._api.public import publish

__all__ = ["NodeAffinitySchedulingStrategy", "PlacementGroupSchedulingStrategy", "SchedulingStrategyT"]

publish(__name__, NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy)
