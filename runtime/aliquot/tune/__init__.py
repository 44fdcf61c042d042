"""Hyperparameter sweeps, under Ray Tune's names. Each trial runs in a placement group of its own."""

# ruff: noqa: F401, F403

import importlib
from typing import TYPE_CHECKING, Any

from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune._session import TuneContext, get_checkpoint, get_context, report

# Every trial's process imports this package, so what only the driver needs is loaded on first use.
_ON_FIRST_USE = {
    "_config": ["CheckpointConfig", "FailureConfig", "RunConfig", "TuneConfig"],
    "_run": ["run"],
    "_trainable": ["with_parameters", "with_resources"],
    "analysis": ["ExperimentAnalysis"],
    "error": ["TuneError"],
    "execution.placement_groups": ["PlacementGroupFactory"],
    "result_grid": ["Result", "ResultGrid"],
    "search.sample": [
        *("choice", "grid_search", "sample_from", "uniform", "quniform", "loguniform", "qloguniform"),
        *("randint", "qrandint", "lograndint", "qlograndint", "randn", "qrandn"),
    ],
    "stopper": ["Stopper"],
    "tuner": ["Tuner"],
}
_HOME = {name: module for module, names in _ON_FIRST_USE.items() for name in names}

__all__ = ["Checkpoint", "TuneContext", "get_checkpoint", "get_context", "report"]
__all__ += _HOME

if TYPE_CHECKING:
    from aliquot.tune import schedulers, search
    from aliquot.tune._config import CheckpointConfig, FailureConfig, RunConfig, TuneConfig
    from aliquot.tune._run import run
    from aliquot.tune._trainable import with_parameters, with_resources
    from aliquot.tune.analysis import ExperimentAnalysis
    from aliquot.tune.error import TuneError
    from aliquot.tune.execution.placement_groups import PlacementGroupFactory
    from aliquot.tune.result_grid import Result, ResultGrid
    from aliquot.tune.search.sample import *
    from aliquot.tune.stopper import Stopper
    from aliquot.tune.tuner import Tuner
else:

    def __getattr__(name: str) -> Any:
        if name in ("schedulers", "search"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOME:
            raise AttributeError(f"aliquot.tune has no {name!r}. It has {', '.join(sorted(__all__))}.")
        return getattr(importlib.import_module(f"{__name__}.{_HOME[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
