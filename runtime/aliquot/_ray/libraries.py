"""What must be in place before one of Ray's libraries is imported."""

import functools
import os
import sys
import warnings
from importlib import import_module
from pkgutil import resolve_name

from aliquot._client import current
from aliquot._ray import installed, preloading, sources, tune_choice
from aliquot._ray.hooks import objects, pickling
from aliquot._ray.hooks.table import MEMBERS

_TRAIN_DEFAULTS = {
    # Train takes one report from a worker at each poll, and loses it if the worker dies first. Calls are
    # cheap enough here to poll more often than its own every 2 seconds.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    # Train gives this to its workers. If the job has it already, they need no second fork server.
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}


def prepare(module: str) -> None:
    library = module.removeprefix("ray.")
    if library in ("train", "rllib"):
        tune_choice.refuse_if_ours(f"ray.{library}")
    _prepare_for_any()
    preloading.wish_for(module)
    if library == "train" and preloading.is_driver():
        current.set_for_workers(
            {name: os.environ.get(name, value) for name, value in _TRAIN_DEFAULTS.items()}
        )
    if library == "tune":
        tune_choice.hold_for_job(is_rays=True)
    if library == "data":
        current.adapt_stream = objects.with_stats
        register = import_module("ray._private.arrow_serialization")._register_custom_datasets_serializers
        register(import_module("ray.util.serialization").StandaloneSerializationContext())
    if library == "serve":
        register = import_module("ray.util.serialization_addons").register_starlette_serializer
        register(import_module("ray.util.serialization").StandaloneSerializationContext())


@functools.cache
def _prepare_for_any() -> None:
    if installed.is_untested() and preloading.is_driver():
        warnings.warn(
            f"aliquot has been tested with the libraries of Ray {installed.TESTED}x, and this is Ray "
            f"{installed.version()}. {installed.INSTALL}",
            stacklevel=1,
        )
    # Ray brings its own copy of a few small packages, and its libraries count on them.
    sys.path.append(os.path.join(installed.folder() or "", "thirdparty_files"))
    for cls, members in MEMBERS.items():
        for name, entry in members.items():
            setattr(resolve_name(cls), name, sources.value_of(entry))
    pickling.adapt_cloudpickle()
    import_module("ray._private.log").generate_logging_config()
