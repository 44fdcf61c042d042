"""Schedulers stop poor trials early, or replace them by copies of good ones."""

from aliquot.tune.schedulers._scheduler import FIFOScheduler
from aliquot.tune.schedulers.async_hyperband import ASHAScheduler, AsyncHyperBandScheduler
from aliquot.tune.schedulers.median_stopping_rule import MedianStoppingRule
from aliquot.tune.schedulers.pbt import PopulationBasedTraining

__all__ = [
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "FIFOScheduler",
    "MedianStoppingRule",
    "PopulationBasedTraining",
]
