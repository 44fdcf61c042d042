"""Optuna studies that live in memory. A restored sweep rebuilds them from its results."""

from typing import Any

from aliquot.tune._common.checks import import_extra


def load_optuna(needed_by: str) -> Any:
    return import_extra("optuna", needed_by)


def new_study(mode: str, **parts: Any) -> Any:
    optuna = load_optuna("A study")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # It would announce the study on stderr.
    try:
        return optuna.create_study(direction=f"{mode}imize", **parts)
    finally:
        optuna.logging.set_verbosity(verbosity)
