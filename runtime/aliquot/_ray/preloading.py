"""Has workers forked with the libraries that the driver imports, since each import takes seconds."""

import os
import sys
from collections.abc import Collection

from aliquot._client import current
from aliquot._ray import TUNE_VARIABLE, installed

_VARIABLE = "ALIQUOT_PRELOAD"

# For each module, those that it brings with it, in the order in which they are preloaded.
_OF_TRAIN = ("ray.data", "ray.train", "ray.tune")
_BRINGS = {
    "ray.data": ("ray.data",),
    "ray.train": _OF_TRAIN,
    "ray.tune": _OF_TRAIN,
    "ray.train.torch": (*_OF_TRAIN, "ray.train.torch"),
    "ray.rllib": (*_OF_TRAIN, "ray.rllib"),
    "ray.serve": ("ray.serve",),
}
_TRAIN_DEFAULTS = {
    # Train takes one report from a worker at each poll, and loses it if the worker dies first. Calls are
    # cheap enough here to poll more often than its own every 2 seconds.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    # Train gives this to its workers. If the job has it already, they need no second fork server.
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}


def is_driver() -> bool:
    """Whether this process is a driver, or may become one. A fork server and its workers are not."""
    return "aliquot._worker.main" not in sys.modules


def wish_for(module: str) -> None:
    if is_driver():
        current.set_for_workers(_variables_for([module]))


def leave_out_rays_tune() -> None:
    """This driver has aliquot's Tune, and may have inherited its list from a program that has Ray's."""
    before = _listed()
    kept = [module for module in before if "ray.tune" not in _BRINGS.get(module, ())]
    if is_driver() and set(before) - {*kept, "ray.tune"}:  # By itself, that name is aliquot's Tune.
        current.set_for_workers({_VARIABLE: ",".join(kept)})


def get_ahead(imports: Collection[str]) -> None:
    """The program is about to import these. Have its fork server do so meanwhile, on another core."""
    coming = [module for module in _BRINGS if any(f"{name}.".startswith(f"{module}.") for name in imports)]
    if os.environ.get(TUNE_VARIABLE) != "ray" and "ray.tune" in coming:
        coming.remove("ray.tune")
    # RLlib's import sets variables, so an agent that started before it would be of no use.
    if "ray.rllib" in coming or any(installed.lacking(module.split(".")[1]) for module in coming):
        return
    if (
        is_driver()
        and len(os.sched_getaffinity(0)) > 1
        and _VARIABLE in (variables := _variables_for(coming))
    ):
        from aliquot._client import session

        session.get_ahead(variables, [installed.third_party_folder()])


def _variables_for(modules: Collection[str]) -> dict[str, str]:
    """What the job's environment gains once the driver has imported these."""
    brought = {each for module in modules for each in _BRINGS.get(module, ())}
    defaults = _TRAIN_DEFAULTS if "ray.train" in brought else {}
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if brought and os.environ.get("ALIQUOT_AUTO_PRELOAD", "").lower() not in ("0", "false"):
        before = _listed()
        ours = [module for module in _BRINGS if module in brought or module in before]
        variables[_VARIABLE] = ",".join([*(module for module in before if module not in _BRINGS), *ours])
    return variables


def _listed() -> list[str]:
    return os.environ.get(_VARIABLE, "").replace(",", " ").split()
