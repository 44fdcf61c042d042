"""Hyperparameter sweeps, under Ray Tune's names. Each trial runs in a placement group of its own."""

# ruff: noqa: F401, F403

import importlib
from typing import TYPE_CHECKING, Any

from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune._trial.session import TuneContext, get_checkpoint, get_context, report

# Every trial's process imports this package, so what only the driver needs is loaded on first use.
_ON_FIRST_USE = {
    "_config": ["CheckpointConfig", "FailureConfig", "RunConfig", "TuneConfig"],
    "_run": ["run"],
    "_running.spec": ["with_parameters", "with_resources"],
    "analysis": ["ExperimentAnalysis"],
    "callback": ["Callback"],
    "error": ["TuneError"],
    "execution.placement_groups": ["PlacementGroupFactory"],
    "progress_reporter": ["CLIReporter", "JupyterNotebookReporter", "ProgressReporter"],
    "result_grid": ["Result", "ResultGrid"],
    "search.sample": [
        *("choice", "grid_search", "sample_from", "uniform", "quniform", "loguniform", "qloguniform"),
        *("randint", "qrandint", "lograndint", "qlograndint", "randn", "qrandn"),
    ],
    "stopper": ["Stopper"],
    "trainable": ["Trainable"],
    "tuner": ["Tuner"],
}
_HOME = {name: module for module, names in _ON_FIRST_USE.items() for name in names}

__all__ = ["Checkpoint", "TuneContext", "get_checkpoint", "get_context", "report"]
__all__ += _HOME

if TYPE_CHECKING:
    from aliquot.tune import logger, schedulers, search
    from aliquot.tune._config import CheckpointConfig, FailureConfig, RunConfig, TuneConfig
    from aliquot.tune._run import run
    from aliquot.tune._running.spec import with_parameters, with_resources
    from aliquot.tune.analysis import ExperimentAnalysis
    from aliquot.tune.callback import Callback
    from aliquot.tune.error import TuneError
    from aliquot.tune.execution.placement_groups import PlacementGroupFactory
    from aliquot.tune.progress_reporter import CLIReporter, JupyterNotebookReporter, ProgressReporter
    from aliquot.tune.result_grid import Result, ResultGrid
    from aliquot.tune.search.sample import *
    from aliquot.tune.stopper import Stopper
    from aliquot.tune.trainable import Trainable
    from aliquot.tune.tuner import Tuner
else:

    def __getattr__(name: str) -> Any:
        if name in (
            "callback",
            "experiment",
            "logger",
            "progress_reporter",
            "schedulers",
            "search",
            "stopper",
        ):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOME:
            raise AttributeError(f"aliquot.tune has no {name!r}. It has {', '.join(sorted(__all__))}.")
        return getattr(importlib.import_module(f"{__name__}.{_HOME[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
