"""Which Tune `ray.tune` is: aliquot's own, or the installed Ray's, which Train and RLlib are built on.

It is settled when a process first imports `ray.tune`. The first choice in a job holds for all its processes,
since a function that names `ray.tune` travels between them.
"""

import os
import sys

from aliquot._client import current
from aliquot._ray import TUNE_VARIABLE, installed, reading_ahead
from aliquot._wire import queries

OURS, RAYS = "aliquot", "ray"
BUILT_ON_RAYS = ("ray.rllib", "ray.train")
NEED_RAYS = ("ray.air", *BUILT_ON_RAYS)
_NAMESPACE = b"aliquot.tune-choice"


def is_rays() -> bool:
    """Whether `ray.tune` is Ray's in this process, or would be if it were imported now."""
    if loaded := sys.modules.get("ray.tune"):
        return loaded.__name__ == "ray.tune"
    asked = os.environ.get(TUNE_VARIABLE)
    if asked and asked not in (OURS, RAYS):
        raise ValueError(f"{TUNE_VARIABLE} is {asked!r}. Set it to {OURS!r} or {RAYS!r}, or unset it.")
    if lacking := installed.lacking("tune"):
        if asked == RAYS:
            raise ImportError(
                f"Ray's Tune was asked for, but {lacking} is not installed. {installed.INSTALL}"
            )
        return False
    choice = asked or _jobs_choice()
    needing = next((library for library in BUILT_ON_RAYS if library in sys.modules), None)
    if needing and choice == OURS:
        raise _refusal(needing)
    return choice == RAYS if choice else bool(needing) or _program_needs_rays()


def hold_for_job(is_rays: bool) -> None:
    """Have the job's other processes follow this one."""
    if installed.folder() is None:
        return

    def publish() -> None:
        choice = RAYS if is_rays else OURS
        current.client().ask(queries.PutKey(_NAMESPACE, _job(), choice.encode(), False, ephemeral=True))

    current.after_begin.append(publish)
    if current.context is not None:
        publish()


def refuse_if_ours(library: str) -> None:
    loaded = sys.modules.get("ray.tune")
    if loaded.__name__ != "ray.tune" if loaded else os.environ.get(TUNE_VARIABLE) == OURS:
        raise _refusal(library)


def _refusal(library: str) -> ImportError:
    return ImportError(
        f"{library} is built on Ray's Tune, but in this program `ray.tune` is already aliquot's own, and the "
        f"two do not mix. Start the program with `aliquot run --tune ray`, or have it import {library} first."
    )


def _job() -> bytes:
    return str(current.client().identity.job).encode()


def _jobs_choice() -> str | None:
    found = current.context and current.client().ask(queries.GetKey(_NAMESPACE, _job()))
    return found.decode() if found else None


def _program_needs_rays() -> bool:
    """Programs write `from ray import tune` above `from ray.rllib import ...`, so this reads ahead."""
    prefixes = tuple(f"{library}." for library in NEED_RAYS)
    return any(f"{name}.".startswith(prefixes) for name in reading_ahead.all_imports())
