"""Brings a driver's code to the nodes that do not have it.

A node asks the head, which asks the driver's agent once and keeps the answer while the program, or a
detached actor of it, lives. Nothing is listed or copied until some other node needs it.
"""

from __future__ import annotations

import asyncio
import os
import shutil
import socket
import struct
import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from aliquot._core import decode_message, encode_message
from aliquot._node.code import packages
from aliquot._node.code.packages import Source
from aliquot._node.forking.environment import program_folders
from aliquot._node.store.transfer import receive_into
from aliquot._wire.network import Hello
from aliquot._wire.specs import JobSpec
from aliquot.exceptions import RuntimeEnvSetupError

if TYPE_CHECKING:
    from aliquot._node.cluster.head import Head
    from aliquot._node.cluster.neighbours import Neighbours

_SIZE = struct.Struct("<q")  # Negative before the text of a refusal.
_STALL_SECONDS = 120.0
_SWEEP_SECONDS = 2.0
# Runs when the agent's end of its input closes, however the agent ends. Dying workers may still write there.
_JANITOR = 'trap "" TERM INT HUP; read _; rm -rf -- "$0" 2>&- || { sleep 1; rm -rf -- "$0"; }'


def sources_of(job: JobSpec, runtime_env: Mapping[str, Any]) -> list[Source]:
    """The script's folder and the import paths below it, then what the environment names."""
    excludes = tuple(runtime_env.get("excludes", ()))
    below = os.path.join(job.script_folder, "")
    beside = [
        path for path in program_folders(job) if job.script_folder and (path + os.sep).startswith(below)
    ]
    named = [*filter(None, [runtime_env.get("working_dir")]), *runtime_env.get("py_modules", ())]
    return [Source(path, True, excludes) for path in dict.fromkeys(beside) if path not in named] + [
        Source(path, False, excludes) for path in named
    ]


async def serve_own(sock: socket.socket, hello: Hello) -> None:
    """The driver's agent answers the head."""
    await _reply(sock, asyncio.to_thread(_read, Source(*hello["source"]), hello["archive"]))


def _read(source: Source, archive: bool) -> bytes:
    try:
        return packages.pack(source) if archive else encode_message(packages.list_files(source))
    except OSError as error:
        raise RuntimeEnvSetupError(f"{source.path} cannot be read on the driver's machine: {error}") from None


class CodeCache:
    """The head answers the nodes."""

    def __init__(self, head: Head, neighbours: Neighbours) -> None:
        self._state, self._neighbours = head.controller.state, neighbours
        self._answers: dict[tuple[int, Source, bool], asyncio.Task[bytes]] = {}

    async def serve(self, sock: socket.socket, hello: Hello) -> None:
        answer = self._answer(hello["job"], hello["origin"], Source(*hello["source"]), hello["archive"])
        await _reply(sock, asyncio.shield(answer))

    def keep_for(self, creator: int, runtime_env: bytes) -> None:
        """Copy now what a detached actor will need after its driver's machine has gone."""
        client = self._state.clients.get(creator)
        if client is not None and client.node.spec.address == client.job.spec.origin:
            for source in sources_of(client.job.spec, decode_message(runtime_env)):
                for archive in (False, True):
                    self._answer(client.job.public_id, client.job.spec.origin, source, archive)

    async def settled(self) -> None:
        if pending := [answer for answer in self._answers.values() if not answer.done()]:
            await asyncio.wait(pending)

    def _answer(self, job: int, origin: str, source: Source, archive: bool) -> asyncio.Task[bytes]:
        if not self._answers:
            asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        known = self._answers.get((job, source, archive))
        if known is None or (known.done() and isinstance(known.exception(), OSError)):
            hello = {"purpose": "code", "source": source, "archive": archive}
            known = asyncio.create_task(_ask(self._neighbours.dial(origin, hello)))
            known.add_done_callback(lambda task: task.cancelled() or task.exception())  # It may go unused.
            self._answers[job, source, archive] = known
        return known

    def _sweep(self) -> None:
        living = {job.public_id for job in self._state.jobs.values()}
        self._answers = {key: answer for key, answer in self._answers.items() if key[0] in living}
        if self._answers:
            asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)


class CodeCopies:
    """A node's copies, in a temporary folder that goes with its agent."""

    def __init__(self, address: str, dial_head: Callable[[Hello], Awaitable[socket.socket]]) -> None:
        self.address = address
        self._dial_head = dial_head
        self._paths: dict[int, dict[Source, asyncio.Task[str]]] = {}
        self._folder = ""
        self._janitor: subprocess.Popen[bytes] | None = None

    async def localise(
        self, public_id: int, job: JobSpec, runtime_env: Mapping[str, Any], warn: Callable[[str], None]
    ) -> tuple[JobSpec, Mapping[str, Any]]:
        """The job and the environment, with this node's paths."""
        known, moved = self._paths.setdefault(public_id, {}), {}
        for source in sources_of(job, runtime_env):
            if source not in known or (known[source].done() and known[source].exception()):
                known[source] = asyncio.create_task(self._obtain(public_id, job.origin, source, warn))
            moved[source.path] = await asyncio.shield(known[source])
        local = dict(runtime_env)
        if "working_dir" in local:
            local["working_dir"] = moved[local["working_dir"]]
        if "py_modules" in local:
            local["py_modules"] = [moved[path] for path in local["py_modules"]]
        return job._replace(sys_path=tuple(moved.get(path, path) for path in job.sys_path)), local

    async def discard(self, public_id: int) -> None:
        if copies := self._paths.pop(public_id, {}):
            await asyncio.gather(*copies.values(), return_exceptions=True)
        if self._folder:
            await asyncio.to_thread(shutil.rmtree, f"{self._folder}/{public_id}", ignore_errors=True)

    def close(self) -> None:
        if self._janitor is not None:
            self._janitor.communicate()

    async def _obtain(self, public_id: int, origin: str, source: Source, warn: Callable[[str], None]) -> str:
        request = {"purpose": "cached code", "job": public_id, "origin": origin, "source": source}
        try:
            manifest = decode_message(await _ask(self._dial_head({**request, "archive": False})))
            if await asyncio.to_thread(packages.is_here, source, manifest):
                return source.path
            archive = await _ask(self._dial_head({**request, "archive": True}))
            return await asyncio.to_thread(packages.unpack, source, archive, self._new_folder(public_id))
        except (RuntimeEnvSetupError, OSError) as error:
            if os.path.exists(source.path):  # Too large to compare, or its driver's machine is gone.
                return source.path
            if not source.modules_only:
                raise RuntimeEnvSetupError(f"{source.path} could not be copied here. {error}") from None
            warn(f"The modules in {source.path} were not copied to this node. {error}")  # None may be needed.
            return source.path

    def _new_folder(self, public_id: int) -> str:
        if not self._folder:
            self._folder = tempfile.mkdtemp(prefix="aliquot-code-")
            command = ["/bin/sh", "-c", _JANITOR, self._folder]
            self._janitor = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        os.makedirs(f"{self._folder}/{public_id}", exist_ok=True)
        return tempfile.mkdtemp(dir=f"{self._folder}/{public_id}")


async def _reply(sock: socket.socket, answer: Awaitable[bytes]) -> None:
    try:
        data = await answer
        size = len(data)
    except (RuntimeEnvSetupError, OSError) as error:
        data = str(error).encode(errors="replace")
        size = -len(data)
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(sock, _SIZE.pack(size))
    await loop.sock_sendall(sock, data)


async def _ask(connection: Awaitable[socket.socket]) -> bytes:
    with await connection as sock:
        (size,) = _SIZE.unpack(await _receive(sock, _SIZE.size))
        data = await _receive(sock, abs(size))
    if size < 0:
        raise RuntimeEnvSetupError(data.decode())
    return data


async def _receive(sock: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    try:
        await receive_into(sock, memoryview(data), _STALL_SECONDS)
    except asyncio.TimeoutError:
        raise ConnectionError(f"Nothing arrived for {_STALL_SECONDS:g} s.") from None
    return bytes(data)
