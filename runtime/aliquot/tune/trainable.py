"""The base class of a trial that is written as a class."""

from aliquot.tune._trial.trainable import Trainable

__all__ = ["Trainable"]
