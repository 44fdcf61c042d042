"""Has workers forked with the libraries that the driver has imported, since each import takes seconds."""

import os
import sys

from aliquot._client import current

_VARIABLE = "ALIQUOT_PRELOAD"

# For each module, what workers would go on to import once the driver has imported it.
WISHES = {
    "ray.data": ("ray.data",),
    "ray.rllib": ("ray.rllib",),
    "ray.serve": ("ray.serve",),
    "ray.train": ("ray.train", "ray.tune"),
    "ray.train.torch": ("ray.train.torch",),
}


def is_driver() -> bool:
    """Whether this process is a driver, or may become one. A fork server and its workers are not."""
    return "aliquot._worker.main" not in sys.modules


def wish_for(module: str) -> None:
    if not is_driver() or os.environ.get("ALIQUOT_AUTO_PRELOAD", "").lower() in ("0", "false"):
        return
    wished = [*filter(None, os.environ.get(_VARIABLE, "").split(",")), *WISHES.get(module, ())]
    current.set_for_workers({_VARIABLE: ",".join(dict.fromkeys(wished))})
