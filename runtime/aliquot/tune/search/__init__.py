"""Search algorithms. `OptunaSearch` is in `aliquot.tune.search.optuna`."""

from aliquot.tune.search._searcher import ConcurrencyLimiter
from aliquot.tune.search.basic_variant import BasicVariantGenerator
from aliquot.tune.search.sample import grid_search

__all__ = ["BasicVariantGenerator", "ConcurrencyLimiter", "grid_search"]
