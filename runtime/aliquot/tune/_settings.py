"""The part of a stored sweep that only Python can read: its settings, and draws that JSON would change."""

import base64
import pickle
from pathlib import Path
from typing import Any

import cloudpickle

from aliquot.tune._data import SCALARS
from aliquot.tune._history import History
from aliquot.tune.error import TuneError
from aliquot.tune.search._space import Draws, resolve


def path_for(results: Path, sweep_id: str) -> Path:
    return results.with_name(f"settings-{sweep_id}.pkl")


def pack(**parts: Any) -> bytes:
    """Each part is pickled apart, so that a space that is given anew need not be loadable."""
    packed = {}
    for name, part in parts.items():
        try:
            packed[name] = cloudpickle.dumps(part)
        except Exception as error:
            raise TypeError(
                f"The sweep's {name} cannot be stored for Tuner.restore, because it does not pickle: {error}"
            ) from error
    return pickle.dumps(packed)


def load(history: History, *names: str) -> list[Any]:
    path = path_for(history.path, history.id)
    try:
        packed = pickle.loads(path.read_bytes())
        return [pickle.loads(packed[name]) for name in names]
    except Exception as error:
        raise TuneError(
            f"The sweep's settings cannot be loaded from {path}: {error!r}. Give them anew, with "
            "tune.run(..., resume=True). tune.ExperimentAnalysis(path) reads the results without them."
        ) from error


def pack_draws(draws: Draws) -> dict[str, Any]:
    return {
        path: value
        if type(value) in SCALARS
        else {"pickle": base64.b64encode(cloudpickle.dumps(value)).decode()}
        for path, value in draws.items()
    }


def rebuild_configs(history: History, space: dict[str, Any]) -> None:
    """Replace each stored outline by the real config, with its tuples, classes and arrays."""

    def never_drawn(path: str, _: Any) -> Any:
        raise LookupError(path)

    for trial in history.by_id.values():
        trial._draws = {
            path: pickle.loads(base64.b64decode(value["pickle"])) if isinstance(value, dict) else value
            for path, value in trial._draws.items()
        }
        try:
            config = resolve(space, trial._draws, never_drawn).config
        except (LookupError, TypeError):
            config = None
        if config is None or not _agrees(config, trial.config):
            raise TuneError(
                f"The search space has changed: it no longer gives {trial} its config, {trial.config}. "
                "Restore with the space that the sweep began with, or start a sweep under another name."
            )
        trial.config.clear()  # In place, because each of its results refers to it.
        trial.config.update(config)


def _agrees(value: Any, outlined: Any) -> bool:
    """Whether the plain parts are equal. The text of other objects may differ from run to run."""
    if isinstance(value, dict):
        named = {str(key): item for key, item in value.items()}
        same_keys = isinstance(outlined, dict) and named.keys() == outlined.keys()
        return same_keys and all(_agrees(item, outlined[key]) for key, item in named.items())
    if isinstance(value, list | tuple):
        return (
            isinstance(outlined, list) and len(value) == len(outlined) and all(map(_agrees, value, outlined))
        )
    return type(value) not in SCALARS or value == outlined or (value != value and outlined != outlined)
