"""What must be in place before one of Ray's libraries is imported."""

import functools
import sys
import warnings
from importlib import import_module
from pkgutil import resolve_name

from aliquot._client import current
from aliquot._ray import installed, preloading, sources, tune_choice
from aliquot._ray.hooks import objects, pickling
from aliquot._ray.hooks.table import MEMBERS


def prepare(module: str) -> None:
    library = module.removeprefix("ray.")
    needs_rays_tune = module in tune_choice.BUILT_ON_RAYS
    if needs_rays_tune:
        tune_choice.refuse_if_ours(module)
    _prepare_for_any()
    preloading.wish_for(module)
    if library == "tune" or (needs_rays_tune and preloading.is_driver()):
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
    sys.path.append(installed.third_party_folder())
    for cls, members in MEMBERS.items():
        for name, entry in members.items():
            setattr(resolve_name(cls), name, sources.value_of(entry))
    pickling.adapt_cloudpickle()
    import_module("ray._private.log").generate_logging_config()
