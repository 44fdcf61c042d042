"""How a fork server is started. This imports little, so that an agent can begin with it."""

from __future__ import annotations

import fcntl
import os
import resource
import signal
import socket
import subprocess
import sys

from aliquot._node.forking import channel
from aliquot._version import __version__
from aliquot._wire.tuples import NamedTuple

_BOOT_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot.py")
_PACKAGE_ROOT = _BOOT_SCRIPT.rsplit(os.sep, 4)[0]

_STARTUP_PREFIXES = ("LD_", "PYTHON", "MALLOC_", "LC_", "ASAN_", "TCMALLOC_", "MIMALLOC_", "OPENSSL_")
_STARTUP_NAMES = frozenset({"GLIBC_TUNABLES", "GCONV_PATH", "LANG", "LOCPATH", "TZ", "TZDIR"})


class Launch(NamedTuple):
    """All that is fixed when an interpreter starts. Workers with equal launches share a fork server."""

    python: tuple[str, ...]  # The command that runs a script: sys.executable, or "uv run python".
    env: tuple[tuple[str, str], ...]  # The complete environment.
    sys_path: tuple[str, ...]  # Goes in front of the interpreter's own.
    preload: tuple[str, ...] = ()
    argv: tuple[str, ...] = ()  # What the preloaded modules see.
    reloads: int = 0  # How often the driver has reloaded a module, which may be a preloaded one.
    python_version: str = ""  # The driver's, as in "3.12". Any other is refused.
    cwd: str = ""
    entry: str = ""  # The function that its processes run, if they are not workers.
    fallback: Launch | None = (
        None  # What serves in its place if a preload fails, which the user did not name.
    )


def needs_fresh_interpreter(name: str) -> bool:
    """Say whether a variable is read only as a process starts, and so belongs in `Launch.env`."""
    return name.startswith(_STARTUP_PREFIXES) or name in _STARTUP_NAMES


class Booting(NamedTuple):
    process: subprocess.Popen[bytes]
    control: socket.socket
    output: int  # Its stdout and stderr.


_prestarted: dict[int, Booting] = {}


def prestart(entry: str, launch: Launch) -> int:
    """Start a fork server now, and return a descriptor for `Supervisor.adopt` (-1 if that failed).

    Call this in the agent, on its first lines, and not in the driver: only an ancestor of the workers
    can adopt them when both their keeper and their fork server are killed.
    """
    allow_more_descriptors()
    try:
        booting = start_fork_server(entry, launch)
    except (OSError, ValueError):
        return -1  # The first spawn tries again, and has someone to tell.
    _prestarted[booting.control.fileno()] = booting
    return booting.control.fileno()


def allow_more_descriptors() -> None:
    """Raise the soft limit, usually 1,024, for the agent, which needs three a worker, and for its workers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Not to the hard limit, which can be a billion: some programs close every possible descriptor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def take_prestarted(fd: int) -> Booting | None:
    return _prestarted.pop(fd, None)


def start_fork_server(entry: str, launch: Launch) -> Booting:
    if not launch.python:
        raise ValueError("the command is empty")
    ours, theirs = channel.pair()
    pipe: tuple[int, ...] = ()
    with theirs:
        try:
            pipe = os.pipe()
            ours.setblocking(False)
            ours.send(channel.encode(_boot_settings(entry, launch)))
            _kill_owner_on_hangup(theirs)
            process = subprocess.Popen(
                [*launch.python, _BOOT_SCRIPT],
                env=dict(launch.env),
                cwd=launch.cwd or None,
                stdin=theirs.fileno(),  # The one way in that every wrapper passes on.
                stdout=pipe[1],
                stderr=pipe[1],
                start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
            )
        except BaseException:
            ours.close()
            channel.close_all(pipe)
            raise
        os.close(pipe[1])
        fcntl.fcntl(theirs, fcntl.F_SETOWN, -process.pid)
    return Booting(process, ours, pipe[0])


def _boot_settings(entry: str, launch: Launch) -> dict[str, object]:
    return {
        "entry": launch.entry or entry,
        "sys_path": launch.sys_path,
        "preload": launch.preload,
        "argv": launch.argv,
        "python_version": launch.python_version,
        "version": __version__,
        "agent_pid": os.getpid(),
        "agents_path": [_PACKAGE_ROOT, *filter(None, sys.path)],
    }


def _kill_owner_on_hangup(sock: socket.socket) -> None:
    """Have the kernel kill a booting server if the agent dies, however long a wrapper or import takes.

    A packet would do the same, so the agent sends none until the server has undone this and said so.
    """
    fcntl.fcntl(sock, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(sock, fcntl.F_SETFL, os.O_ASYNC)
