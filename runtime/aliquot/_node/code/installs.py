"""A node's virtual environments for `pip` and `uv`: each is built once, and kept until room is needed."""

from __future__ import annotations

import asyncio
import dataclasses
import hashlib
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from aliquot._core import encode_message
from aliquot._node.code import scratch
from aliquot._node.code.uv_run import find_uv
from aliquot._node.processes.supervisor import Launch, Supervisor
from aliquot._runtime_env.driver_code import library_folders
from aliquot._runtime_env.uris import is_within
from aliquot._runtime_env.variables import with_working_dir
from aliquot.exceptions import RuntimeEnvSetupError

Say = Callable[[list[str]], None]

_ENTRY = "aliquot._node.code.installer:main"
_CACHE_SIZE = "RAY_RUNTIME_ENV_PIP_CACHE_SIZE_GB"
_DEFAULT_TIMEOUT = 600
_FAILURE_SECONDS = 10.0  # Tasks that were queued behind a failed install share its error for this long.
_READ_BY_INSTALLERS = ("PIP_", "UV_")


class Order(NamedTuple):
    """What to install, and on top of what."""

    job: int
    key: str  # "pip" or "uv".
    asked: Mapping[str, Any]
    base: Launch
    variables: Mapping[str, str]  # The runtime_env's own.
    cwd: str | None  # What relative paths start from.
    timeout: int | None


@dataclasses.dataclass(eq=False)
class Venv:
    folder: str
    asked: bytes
    built: asyncio.Task[None] = dataclasses.field(init=False)
    progress: deque[str] = dataclasses.field(default_factory=lambda: deque(maxlen=100))
    listeners: list[Say] = dataclasses.field(default_factory=list)
    size: int = 0
    last_used: float = 0.0
    removed: bool = False

    @property
    def python(self) -> str:
        return f"{self.folder}/bin/python"

    def say(self, lines: list[str]) -> None:
        self.progress += lines
        for listener in self.listeners:
            listener(lines)


class Installs:
    def __init__(
        self,
        supervisor: Supervisor,
        new_folder: Callable[[str], str],
        in_use: Callable[[], Collection[object]],
    ) -> None:
        self._supervisor, self._new_folder, self._in_use = supervisor, new_folder, in_use
        self._most_bytes = _cache_size()
        self._venvs: dict[tuple[object, ...], Venv] = {}

    async def venv_for(self, order: Order, say: Say) -> Venv:
        """An install that nobody waits for any more is abandoned."""
        asked = encode_message(sorted(order.asked.items()))
        identity = asked, *await asyncio.to_thread(_circumstances, order)
        # A submitted job's driver runs in the environment that it then asks for.
        running_in = (each for each in self._venvs.values() if is_within(order.base.python[-1], each.folder))
        venv = next((each for each in running_in if each.asked == asked), None)
        venv = venv or self._venvs.get(identity)
        if venv is None:
            venv = self._venvs[identity] = Venv(self._new_folder("venv"), asked)
            venv.built = asyncio.create_task(self._build(identity, venv, order))
        if not venv.built.done() and venv.progress:
            say(list(venv.progress))
        venv.listeners.append(say)
        try:
            await asyncio.shield(venv.built)
        finally:
            venv.listeners.remove(say)
            if not venv.listeners and venv.built.cancel():
                self._forget(identity, venv)
        venv.last_used = time.monotonic()
        return venv

    async def _build(self, identity: tuple[object, ...], venv: Venv, order: Order) -> None:
        try:
            await self._install(venv, order)
            venv.size = await asyncio.to_thread(scratch.size_of, venv.folder)
        except BaseException:
            asyncio.get_running_loop().call_later(_FAILURE_SECONDS, self._forget, identity, venv)
            await scratch.remove(venv.folder)
            raise
        await self._make_room()

    async def _install(self, venv: Venv, order: Order) -> None:
        began, what = time.monotonic(), f"the packages of runtime_env[{order.key!r}]"
        venv.say([f"aliquot: installing {what}."])
        launch = order.base._replace(entry=_ENTRY, preload=(), argv=(), reloads=0)
        payload = encode_message((venv.folder, order.key, order.asked, find_uv(None)))
        timeout = order.timeout or _DEFAULT_TIMEOUT
        try:
            running = self._supervisor.run(launch, order.variables, order.cwd, payload, venv.say)
            exit = await asyncio.wait_for(running, None if timeout < 0 else timeout)
        except asyncio.TimeoutError:
            last_lines = "\n".join(list(venv.progress)[-10:])
            raise RuntimeEnvSetupError(
                f"Installing {what} took more than {timeout} s. Raise "
                f"runtime_env['config']['setup_timeout_seconds']. The installer's last lines:\n{last_lines}"
            ) from None
        if exit.start_error:
            raise RuntimeEnvSetupError(f"Installing {what} could not begin: {exit.start_error}")
        if exit.code != 0:
            raise RuntimeEnvSetupError(
                f"Installing {what} failed. The installer's last lines:\n{exit.stderr_tail}"
            )
        venv.say([f"aliquot: installed them in {time.monotonic() - began:.1f} s."])

    async def _make_room(self) -> None:
        """Remove the least recently used, but none that a worker runs in or waits for."""
        in_use, total, removed = self._in_use(), sum(venv.size for venv in self._venvs.values()), []
        for identity, venv in sorted(self._venvs.items(), key=lambda item: item[1].last_used):
            if total > self._most_bytes and venv.size and venv not in in_use and not venv.listeners:
                total -= venv.size
                self._forget(identity, venv)
                removed.append(venv.folder)
        await asyncio.gather(*map(scratch.remove, removed))

    def _forget(self, identity: tuple[object, ...], venv: Venv) -> None:
        venv.removed = True
        if self._venvs.get(identity) is venv:
            del self._venvs[identity]


def _circumstances(order: Order) -> tuple[object, ...]:
    """What decides the result of an install besides the list of packages. This blocks."""
    environ = {**dict(order.base.env), **order.variables}
    settings = sorted(item for item in environ.items() if item[0].startswith(_READ_BY_INSTALLERS))
    base = order.base.python, order.base.cwd, library_folders(order.base.sys_path)
    contents: dict[str, object] = {}
    lists = (value for value in order.asked.values() if isinstance(value, list | tuple))
    _note_local_paths((line for lines in lists for line in lines), order.cwd or "", order, contents)
    return order.key, base, tuple(settings), tuple(contents.values())


def _note_local_paths(lines: Iterable[str], folder: str, order: Order, contents: dict[str, object]) -> None:
    """A file counts by its content, wherever a job's copy lies. A source folder is never shared by jobs."""
    for line in (with_working_dir(line, order.variables).strip() for line in lines):
        for word in (line, *line.replace("=", " ").split()):
            if (
                "." not in word and os.sep not in word
            ):  # A bare name is a package's, even beside such a folder.
                continue
            name = word.removeprefix("file://").partition("[")[0]
            for path in dict.fromkeys(os.path.join(start, name) for start in (folder, order.cwd or "")):
                if os.path.isdir(path):
                    contents[path] = path, order.job
                elif os.path.isfile(path) and (path := os.path.realpath(path)) not in contents:
                    contents[path] = _digest(path)
                    if line.startswith(("-r", "--requirement", "-c", "--constraint")):
                        with open(path, encoding="utf-8-sig", errors="replace") as file:
                            included = [each.partition(" #")[0] for each in file if not each.startswith("#")]
                        _note_local_paths(included, os.path.dirname(path), order, contents)


def _digest(path: str) -> bytes:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.digest()


def _cache_size() -> float:
    text = os.environ.get(_CACHE_SIZE) or "10"
    try:
        return float(text) * 2**30
    except ValueError:
        raise RuntimeEnvSetupError(f"{_CACHE_SIZE}={text!r} on this node is not a number of GiB.") from None
