"""A trial written as a class."""

from __future__ import annotations

import inspect
import os
import time
import types
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune._common.data import copy_containers
from aliquot.tune._trial.session import get_context

if TYPE_CHECKING:
    from aliquot.tune.execution.placement_groups import PlacementGroupFactory

COUNTERS = ("training_iteration", "time_total_s", "timesteps_total", "episodes_total")

_STATE_FILE = "_dict_checkpoint.pkl"  # Ray's name, which users' code for loading a model relies on.


class Saved(NamedTuple):
    """A checkpoint, and the last result before it."""

    checkpoint: Checkpoint
    metrics: dict[str, Any]


class Trainable:
    """Subclass this for a trial that the sweep can step, save and restore.

    Override `setup` and `step`, and for checkpoints `save_checkpoint` and `load_checkpoint`. The sweep
    calls `step` until a `stop` condition or the scheduler ends the trial, or a result has `"done": True`.

    An instance also works without a sweep, through `train`, `save`, `restore` and `stop`.

    Attributes:
        config: The trial's config.
    """

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        self.config = config or {}
        self.__own_logdir: str | None = None
        self.__totals: dict[str, Any] = {}
        self.__last_result: dict[str, Any] = {}
        self.__since_restore = 0
        self.setup(copy_containers(self.config))

    def setup(self, config: dict[str, Any]) -> None:
        """Build the model. Values given to `tune.with_parameters` arrive here as keyword arguments."""

    def step(self) -> dict[str, Any]:
        """Train for one iteration, and return its metrics."""
        raise NotImplementedError(f"{type(self).__name__} needs a step() that returns a dict of metrics.")

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any] | str | None:
        """Write the state into the folder, or return it as a dict, which is then pickled."""
        raise NotImplementedError(f"{type(self).__name__} needs a save_checkpoint() to be saved.")

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Take the state back. It gets the dict that `save_checkpoint` returned, or else the folder."""
        raise NotImplementedError(f"{type(self).__name__} needs a load_checkpoint() to be restored.")

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Under `reuse_actors`, take on another trial and return True. After False, a new instance does."""
        return False

    def log_result(self, result: dict[str, Any]) -> None:
        """See each result in the trial's process, before it is stored."""

    def cleanup(self) -> None:
        """Release what `setup` took."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> PlacementGroupFactory | None:
        """What a trial with this config reserves, unless `tune.with_resources` says. None is one CPU."""
        return None

    @property
    def iteration(self) -> int:
        """How many steps are complete, counting those before the checkpoint that was restored."""
        return self.__totals.get("training_iteration", 0)

    training_iteration = iteration

    @property
    def trial_id(self) -> str:
        """The trial's id, or "default" outside a sweep."""
        return get_context().get_trial_id() or "default"

    @property
    def trial_name(self) -> str:
        """The trial's name, or "default" outside a sweep."""
        return get_context().get_trial_name() or "default"

    @property
    def trial_resources(self) -> PlacementGroupFactory | None:
        """The bundles that the trial holds."""
        return get_context().get_trial_resources()

    @property
    def logdir(self) -> str:
        """The trial's folder, or a temporary one outside a sweep."""
        import tempfile

        if folder := get_context().get_trial_dir():
            return folder
        self.__own_logdir = self.__own_logdir or tempfile.mkdtemp(prefix="trainable_")
        return self.__own_logdir

    def get_config(self) -> dict[str, Any]:
        """The trial's config."""
        return self.config

    def train(self) -> dict[str, Any]:
        """Run one `step`, and return its metrics with the iteration and the time added."""
        began = time.monotonic()
        metrics = self.step()
        if not isinstance(metrics, Mapping):
            raise TypeError(f"{type(self).__name__}.step() must return a dict of metrics, not {metrics!r}.")
        result = {"done": False, "time_this_iter_s": round(time.monotonic() - began, 6), **metrics}
        added = (1, *map(result.get, ("time_this_iter_s", "timesteps_this_iter", "episodes_this_iter")))
        for name, amount in zip(COUNTERS, added, strict=True):
            if amount is not None:
                self.__totals[name] = self.__totals.get(name, 0) + amount
        self.__since_restore += 1
        self.__last_result = {**self.__totals, "iterations_since_restore": self.__since_restore, **result}
        self.log_result(self.__last_result)
        return self.__last_result

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> Saved:
        """Save the state to this folder, or to a new temporary one. The result has `.checkpoint`."""
        import tempfile

        import cloudpickle

        folder = (
            tempfile.mkdtemp(prefix="checkpoint_") if checkpoint_dir is None else os.fspath(checkpoint_dir)
        )
        os.makedirs(folder, exist_ok=True)
        state = self.save_checkpoint(folder)
        if isinstance(state, dict):
            with open(os.path.join(folder, _STATE_FILE), "wb") as file:
                cloudpickle.dump(state, file)
        elif state is not None and str(state) != folder:
            raise ValueError(
                f"{type(self).__name__}.save_checkpoint() returned {state!r}. Return a dict of the state, "
                "or write files into the folder that it is given and return None."
            )
        return Saved(Checkpoint(folder), dict(self.__last_result))

    def restore(self, checkpoint_path: str | os.PathLike[str] | Checkpoint | Saved) -> None:
        """Load a checkpoint. Only what `save` returned brings the count of iterations back too."""
        import pickle

        checkpoint, metrics = checkpoint_path if isinstance(checkpoint_path, Saved) else (checkpoint_path, {})
        folder = Checkpoint.from_directory(
            checkpoint.path if isinstance(checkpoint, Checkpoint) else checkpoint
        )
        self.__count_from(metrics)
        if os.path.exists(state_file := os.path.join(folder.path, _STATE_FILE)):
            with open(state_file, "rb") as file:
                self.load_checkpoint(pickle.load(file))
        else:
            self.load_checkpoint(folder.path)

    def reset(self, new_config: dict[str, Any]) -> bool:
        """Begin again with another config, if `reset_config` agrees."""
        self.config = new_config
        if not self.reset_config(new_config):
            return False
        self.__count_from({})
        return True

    def stop(self) -> None:
        """Call `cleanup`."""
        self.cleanup()

    def __count_from(self, result: dict[str, Any]) -> None:
        self.__last_result = result
        self.__totals = {name: result[name] for name in COUNTERS if result.get(name) is not None}
        self.__since_restore = 0


def with_setup_arguments(cls: type[Trainable], parameters: Mapping[str, Any] | None) -> type[Trainable]:
    """Made where it is used: inside a pickled class, a large array would be copied instead of shared."""
    if not parameters:
        return cls

    def setup(self: Trainable, config: dict[str, Any]) -> None:
        cls.setup(self, config, **parameters)

    return types.new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(setup=setup))


def overrides(cls: type[Trainable], method: str) -> bool:
    return inspect.getattr_static(cls, method) is not vars(Trainable)[method]
