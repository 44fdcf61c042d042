"""Imports modules once, before any fork, and gives each worker what it would have got by importing them."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from aliquot._runtime_env.preloads import THREAD_VARIABLES, thread_count_setters

_WHILE_IMPORTING = {
    **dict.fromkeys(THREAD_VARIABLES, "1"),  # With more, libraries start threads as they load.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # torch.cuda.is_available() then leaves CUDA alone.
}
_OPENBLAS_SETTERS = tuple(
    f"{vendor}openblas_set_num_threads{width}" for vendor in ("", "scipy_") for width in ("", "64_", "_64")
)
# Part of a library's file name, the variable that it prefers to OMP_NUM_THREADS, and its functions.
_THREAD_POOLS = (
    ("openblas", "OPENBLAS_NUM_THREADS", _OPENBLAS_SETTERS),
    ("libmkl_rt", "MKL_NUM_THREADS", ("MKL_Set_Num_Threads",)),
    ("libgomp", "OMP_NUM_THREADS", ("omp_set_num_threads",)),
    ("libiomp", "OMP_NUM_THREADS", ("omp_set_num_threads",)),
    ("libomp", "OMP_NUM_THREADS", ("omp_set_num_threads",)),
)
_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}  # pyarrow's allocator, which handles a fork itself.
_ADVICE = "Take it out of preload, and import it in the task or actor."


class PreloadError(Exception):
    pass


class Preloaded:
    """Redoes in a worker what the preloaded libraries did at import."""

    def __init__(self) -> None:
        self._pools = list(_thread_pools())
        if torch := sys.modules.get("torch"):
            self._pools.append(("MKL_NUM_THREADS", torch.set_num_threads))
            _forget_device_count(torch.cuda)
        thread_count_setters.append(self.follow_environment)

    def reseed(self) -> None:
        """Python's own `random` does this at every fork; the others would repeat one sequence."""
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()

    def follow_environment(self) -> None:
        cores = len(os.sched_getaffinity(0))
        for variable, set_threads in self._pools:
            count = _count(variable) or _count("OMP_NUM_THREADS") or cores
            # As they load, OpenBLAS and MKL take no more threads than there are cores. OpenMP does.
            set_threads(count if variable == "OMP_NUM_THREADS" else min(count, cores))


def import_preloads(names: tuple[str, ...]) -> Preloaded | None:
    if not names:
        return None
    threads = _threads()  # A profiler may have brought its own.
    with _environment(_WHILE_IMPORTING):
        for name in names:
            _import(name)
            if _gpu_started():
                raise PreloadError(
                    f"preloading {name!r} starts CUDA, which fixes the device list and does not survive "
                    f"a fork, so no worker could get its own GPU. {_ADVICE}"
                )
            if started := sorted(thread for id, thread in _threads().items() if id not in threads):
                raise PreloadError(
                    f"preloading {name!r} leaves threads running ({', '.join(started)}). A forked worker "
                    f"would lack them, and could wait for ever on a lock that they held. {_ADVICE}"
                )
    return Preloaded()


def _import(name: str) -> None:
    try:
        importlib.import_module(name)
    except BaseException as error:
        import traceback

        raise PreloadError(
            f"preloading {name!r} failed with {error!r}. Make it importable by {sys.executable}, "
            f"or take it out of preload.\n{traceback.format_exc()}"
        ) from error


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    yield
    for name, value in before.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _gpu_started() -> bool:
    if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
        return True
    with suppress(OSError, AttributeError):  # Until cuInit has run, this call fails and starts nothing.
        if ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
            return True
    return any(os.path.realpath(f"/proc/self/fd/{fd}") == "/dev/kfd" for fd in os.listdir("/proc/self/fd"))


def _forget_device_count(cuda: object) -> None:
    """Older versions of torch keep the first count even if CUDA has not started."""
    if clear := getattr(getattr(cuda, "device_count", None), "cache_clear", None):
        clear()


def _threads() -> dict[int, str]:
    names = {}
    for id in os.listdir("/proc/self/task"):
        with suppress(OSError), open(f"/proc/self/task/{id}/comm", errors="replace") as file:
            names[int(id)] = file.read().strip()
    if threading := sys.modules.get("threading"):
        names.update({thread.native_id: thread.name for thread in threading.enumerate()})
    return {id: name for id, name in names.items() if name not in _FORK_SAFE_THREADS}


def _thread_pools() -> Iterator[tuple[str, Callable[[int], object]]]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line[line.index("/") :].rstrip("\n") for line in maps if "/" in line}
    for path in sorted(paths):
        for part, variable, setters in _THREAD_POOLS:
            if part in os.path.basename(path):
                with suppress(OSError):
                    library = ctypes.CDLL(path, os.RTLD_NOLOAD)
                    yield from ((variable, library[name]) for name in setters if hasattr(library, name))


def _count(variable: str) -> int:
    outermost = os.environ.get(variable, "").partition(",")[0].strip()  # OpenMP allows "4,2".
    return int(outermost) if outermost.isdecimal() else 0
