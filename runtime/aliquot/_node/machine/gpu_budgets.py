"""What a share of a GPU allows its worker: how many bytes, under which caps, and on which cores."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from aliquot._core import WHOLE
from aliquot._node.machine.devices import Device
from aliquot._wire.tuples import NamedTuple

_CAP = "ALIQUOT_GPU_CAP"
_OVERRUN = "ALIQUOT_GPU_OVERRUN"
_OVERHEAD = "ALIQUOT_GPU_OVERHEAD_MIB"
_BIND = "ALIQUOT_GPU_BIND_CORES"

_USUAL_OVERHEAD_MIB = 768  # A CUDA context and its kernels, which the frameworks do not count.
_FLAGS = {"1": True, "true": True, "0": False, "false": False}
_JAX_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_CUPY_LIMIT = "CUPY_GPU_MEMORY_LIMIT"


class Allowance(NamedTuple):
    budgets: Mapping[int, int] = {}  # Bytes by position, for the devices whose size is known.
    caps: tuple[tuple[int, int, int], ...] = ()  # As in Identity. Empty unless it is capped.
    ends_on_overrun: bool = False
    variables: Mapping[str, str] = {}
    cores: tuple[int, ...] = ()  # Empty if it may use any.


def allowance_for(
    devices: Sequence[Device], shares: Sequence[tuple[int, int]], asked: int, settings: Mapping[str, str]
) -> Allowance:
    """`asked` is in bytes, or 0 for a request by `num_gpus`. Raises ValueError for a bad setting."""
    held = {position: devices[position] for position, _ in shares}
    budgets = {at: asked or share * held[at].size // WHOLE for at, share in shares if held[at].size}
    cores: tuple[int, ...] = ()
    if _choice(settings, _BIND, _FLAGS, False):
        near = frozenset().union(*(device.card.cores for device in held.values()))
        cores = tuple(near & os.sched_getaffinity(0))
    if not _choice(settings, _CAP, _FLAGS, bool(asked)) or not budgets:
        return Allowance(budgets, cores=cores)
    overhead = _overhead(settings)
    caps = tuple(
        (at, max(budget - overhead, (budget + 1) // 2), held[at].card.memory or held[at].size)
        for at, budget in budgets.items()
    )
    ends = _choice(settings, _OVERRUN, {"end": True, "warn": False}, True)
    return Allowance(budgets, caps, ends, _variables(caps, settings), cores)


def _variables(caps: Sequence[tuple[int, int, int]], settings: Mapping[str, str]) -> dict[str, str]:
    """JAX and CuPy take one limit for all devices. A lower one of the user's stays."""
    limit, fraction = min(cap for _, cap, _ in caps), min(cap / size for _, cap, size in caps)
    newer, older = _JAX_FRACTIONS  # Every version reads the older name, and refuses to find both.
    jax = newer if settings.get(newer) else older
    with suppress(KeyError, ValueError):
        fraction = min(fraction, float(settings[jax]))
    with suppress(KeyError, ValueError):
        text = settings[_CUPY_LIMIT]
        own = int(float(text[:-1]) / 100 * caps[0][2]) if text.endswith("%") else int(text)
        limit = min(limit, own or limit)  # To CuPy, 0 is no limit.
    # Taken at once, the whole cap would leave nothing for a second framework in the process.
    on_need = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    unset = {name: value for name, value in on_need.items() if name not in settings}
    return {jax: repr(fraction), _CUPY_LIMIT: str(limit), **unset}


def _choice(settings: Mapping[str, str], name: str, choices: Mapping[str, bool], default: bool) -> bool:
    text = settings.get(name, "").strip().lower()
    if text and text not in choices:
        raise ValueError(f"{name}={settings[name]!r} cannot be used. Set it to one of {', '.join(choices)}.")
    return choices.get(text, default)


def _overhead(settings: Mapping[str, str]) -> int:
    text = settings.get(_OVERHEAD, "").strip() or str(_USUAL_OVERHEAD_MIB)
    if not text.isdecimal():
        raise ValueError(f"{_OVERHEAD}={text!r} cannot be used. Set it to a whole number of MiB, as in 1500.")
    return int(text) << 20
