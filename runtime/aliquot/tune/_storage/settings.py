"""The part of a stored sweep that only Python can read: its settings, and values that JSON would change."""

import base64
import io
import pickle
from pathlib import Path
from typing import Any

import cloudpickle

from aliquot.tune._common.data import SCALARS, copy_containers
from aliquot.tune._storage.history import History
from aliquot.tune.error import TuneError
from aliquot.tune.search._space import Draws, resolve

# Modules whose names version 1 may have pickled, and where they are now.
_MOVED = {
    "aliquot.tune._session": "aliquot.tune._trial.session",
    "aliquot.tune._trainable": "aliquot.tune._running.spec",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("aliquot.tune._trainable", "Trainable"):
            name = "TrainableSpec"
        return super().find_class(_MOVED.get(module, module), name)


def _loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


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
    """None for a part that was not stored."""
    path = path_for(history.path, history.id)
    try:
        packed = pickle.loads(path.read_bytes())
        return [_loads(packed[name]) if name in packed else None for name in names]
    except Exception as error:
        raise TuneError(
            f"The sweep's settings cannot be loaded from {path}: {error!r}. Give them anew, with "
            "tune.run(..., resume=True). tune.ExperimentAnalysis(path) reads the results without them."
        ) from error


def is_storable(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def save_callback_states(history: History, states: dict[str, Any]) -> None:
    path = _callbacks_path(history)
    (unfinished := path.with_suffix(".tmp")).write_bytes(cloudpickle.dumps(states))
    unfinished.replace(path)


def load_callback_states(history: History) -> dict[str, Any]:
    path = _callbacks_path(history)
    try:
        return _loads(path.read_bytes()) if path.exists() else {}
    except Exception as error:
        raise TuneError(
            f"The callbacks' state cannot be loaded from {path}: {error!r}. Delete it to go on without."
        ) from error


def _callbacks_path(history: History) -> Path:
    return history.path.with_name(f"callbacks-{history.id}.pkl")


def pack_draws(draws: Draws) -> dict[str, Any]:
    return {path: _pack_value(value) for path, value in draws.items()}


def pack_changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Only what differs: the rest of a config may be a data set, or a reference that does not last."""
    return _pack_value(_changes(old, new))


def _pack_value(value: Any) -> Any:
    return (
        value if type(value) in SCALARS else {"pickle": base64.b64encode(cloudpickle.dumps(value)).decode()}
    )


def _unpack_value(value: Any) -> Any:
    return _loads(base64.b64decode(value["pickle"])) if isinstance(value, dict) else value


def _changes(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, tuple[str, Any]]:
    changes: dict[Any, tuple[str, Any]] = dict.fromkeys(old.keys() - new.keys(), ("remove", None))
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            changes[key] = "edit", _changes(old[key], value)
        elif key not in old or not _is_same(old[key], value):
            changes[key] = "set", value
    return changes


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is type(new) is list:
        return len(old) == len(new) and all(map(_is_same, old, new))
    return old is new


def _apply(changes: dict[Any, tuple[str, Any]], config: dict[Any, Any]) -> None:
    for key, (how, value) in changes.items():
        if how == "edit":
            _apply(value, config[key])
        elif how == "set":
            config[key] = value
        else:
            del config[key]


def rebuild_configs(history: History, space: dict[str, Any]) -> None:
    """Replace each stored outline by the real config, with its tuples, classes and arrays."""

    def never_drawn(path: str, _: Any) -> Any:
        raise LookupError(path)

    for trial in history.by_id.values():
        trial._draws = {path: _unpack_value(value) for path, value in trial._draws.items()}
        try:
            config = resolve(space, trial._draws, never_drawn).config
        except (LookupError, TypeError):
            config = None
        if config is None or not _agrees(config, trial._first_config):
            raise TuneError(
                f"The search space has changed: it no longer gives {trial} its config, "
                f"{trial._first_config}. Restore with the space that the sweep began with, or start a sweep "
                "under another name."
            )
        trial._first_config.clear()  # In place, because each of its results refers to it.
        trial._first_config.update(config)
    for config, original, changes in history.mutations:
        config.clear()
        config.update(copy_containers(original))
        _apply(_unpack_value(changes), config)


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
