"""Early stopping, by Optuna's pruners."""

from aliquot.tune.schedulers._scheduler import FIFOScheduler
from aliquot.tune.schedulers.async_hyperband import ASHAScheduler, AsyncHyperBandScheduler
from aliquot.tune.schedulers.median_stopping_rule import MedianStoppingRule

__all__ = ["ASHAScheduler", "AsyncHyperBandScheduler", "FIFOScheduler", "MedianStoppingRule"]
