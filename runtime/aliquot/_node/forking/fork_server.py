"""A process that imports the worker's code once, and then forks a keeper whenever the agent asks."""

from __future__ import annotations

import _socket
import atexit
import fcntl
import gc
import importlib
import os
import signal
import socket
import sys
import weakref
from contextlib import closing
from typing import Any, NoReturn

from aliquot._interpreter import outlive_warning_signals
from aliquot._node.forking import channel
from aliquot._node.forking.hot_pages import HotPages
from aliquot._node.forking.keeper import Keeper
from aliquot._node.forking.preload import PreloadError, import_preloads
from aliquot._node.forking.worker_start import Program, flush_output
from aliquot._node.machine import linux

# A scheduler sends these to every process of a job. Servers and keepers must outlast their workers.
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def serve(entry: str, preload: tuple[str, ...], agent_pid: int) -> NoReturn:
    control = _take_standard_streams()
    linux.set_name(b"aliquot-forks")
    linux.adopt_orphans()
    linux.bear_mark(agent_pid)
    try:
        program = _load(entry, preload)
    except PreloadError as error:
        flush_output()
        channel.send_failure(control, str(error))
    else:
        signal.pthread_sigmask(signal.SIG_SETMASK, _ENDING_SIGNALS)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps for us.
        fcntl.fcntl(control, fcntl.F_SETFL, 0)  # From here on we notice the agent's end ourselves.
        channel.send(control, (channel.SERVING, os.getpid(), os.getsid(0)))
        _fork_keepers(control, program)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    linux.end_descendants()
    os._exit(0)


def _take_standard_streams() -> socket.socket:
    """Move the control socket off stdin, and set the streams up as workers will inherit them."""
    control = socket.socket(fileno=os.dup(0))
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # As a shell leaves it for a background job.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if "SLURM_JOB_ID" in os.environ:
        outlive_warning_signals()
    return control


def _load(entry: str, preload: tuple[str, ...]) -> Program:
    module, _, function = entry.partition(":")
    program = Program(
        getattr(importlib.import_module(module), function), import_preloads(preload), HotPages()
    )
    for path, finder in list(sys.path_importer_cache.items()):
        if finder is None:  # The directory may exist by the time a worker looks.
            del sys.path_importer_cache[path]
    _reset_exit_hooks()
    flush_output()
    gc.freeze()
    gc.enable()
    return program


def _reset_exit_hooks() -> None:
    """What this process registered is not a worker's to run, except where it tidies up after the worker."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    for module, hook in (("logging", "shutdown"), ("multiprocessing.util", "_exit_function")):
        if module in sys.modules:
            atexit.register(getattr(sys.modules[module], hook))


def _fork_keepers(control: socket.socket, program: Program) -> None:
    while True:
        packet, fds = channel.receive(control)
        if packet is None:
            return
        with closing(_socket.socket(fileno=fds[0])) as agent:
            agent.setblocking(True)  # A preload may have set a default timeout.
            try:
                pid = os.fork()
            except OSError as error:
                channel.send_failure(agent, linux.explain(error))
                continue
            if pid == 0:
                control.close()
                Keeper(agent, program).run()
