"""A worker's life outside its entry function: from the fork to the call, and from the return to the exit."""

from __future__ import annotations

import _signal  # The wrappers in `signal` build enums, and a fresh fork pays for each page that it touches.
import _socket
import marshal
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from aliquot._node.forking import channel
from aliquot._node.forking.hot_pages import HotPages
from aliquot._node.forking.preload import Preloaded
from aliquot._node.machine import linux
from aliquot._wire.tuples import NamedTuple


class Program(NamedTuple):
    entry: Callable[[bytes, list[int]], object]
    preloaded: Preloaded | None
    hot_pages: HotPages


class _SetupError(Exception):
    pass


def become_worker(program: Program, keeper: int, agent: _socket.socket, requests: _socket.socket) -> NoReturn:
    code = 1
    try:
        _leave_keeper(keeper)
        program.hot_pages.copy(requests.fileno())
        if program.preloaded:
            program.preloaded.reseed()
        try:
            payload, fds = _await_request(requests)
        except _SetupError as error:
            channel.send_failure(agent, str(error))
        else:
            agent.close()
            if program.preloaded:
                program.preloaded.follow_environment()
            program.entry(payload, fds)
            code = 0
    except SystemExit as request:
        code = _exit_code(request)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        try:
            flush_output()
            program.hot_pages.learn_from(os.getpid())
        finally:
            os._exit(code)


def _leave_keeper(keeper: int) -> None:
    linux.die_with_parent()
    if os.getppid() != keeper:
        os._exit(1)
    os.setsid()  # The agent tells a worker's descendants from servers and keepers by their session.
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    linux.set_name(b"aliquot-worker")
    linux.offer_to_oom_killer()


def _await_request(requests: _socket.socket) -> tuple[bytes, list[int]]:
    requests.setblocking(True)
    try:
        packet, fds = channel.receive(requests)
    except OSError as error:
        raise _SetupError(linux.explain(error)) from error
    if packet is None:
        os._exit(0)
    requests.close()
    request, stdout, stderr = fds[:3]
    env, cwd, cores, payload = marshal.loads(_read_whole(request))
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    channel.close_all(fds[:3])
    _enter(env, cwd)
    if cores:
        os.sched_setaffinity(0, cores)
    return payload, fds[3:]


def _read_whole(fd: int) -> bytes:
    size = os.lseek(fd, 0, os.SEEK_END)
    data = b""
    while len(data) < size:  # One read gives at most 2 GiB.
        data += os.pread(fd, size - len(data), len(data))
    return data


def _enter(env: dict[str, str | None], cwd: str | None) -> None:
    for name, value in env.items():
        try:
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        except (OSError, TypeError, ValueError) as error:
            raise _SetupError(f"the environment variable {name!r} cannot be set: {error}.") from error
    if cwd is not None:
        try:
            os.chdir(cwd)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise _SetupError(
                f"the working directory {cwd!r} cannot be entered: {cause}. It must exist on this node."
            ) from error


def _exit_code(request: SystemExit) -> int:
    if request.code is None or isinstance(request.code, int):
        return (request.code or 0) & 0xFF
    print(request.code, file=sys.stderr)
    return 1


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            if stream is not None:
                stream.flush()
        except Exception:  # User code may have closed it, or put anything in its place.
            continue
    linux.flush_c_streams()
