"""The trials of a sweep, as callbacks, reporters and `ExperimentAnalysis` see them."""

from aliquot.tune.experiment.trial import Trial

__all__ = ["Trial"]
