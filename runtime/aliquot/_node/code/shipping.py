"""Brings the modules beside a driver's script, and its uv project, to the nodes that do not have them.

A node asks the head, which asks the driver's agent once and keeps the answer while the program, or a
detached actor of it, lives. Nothing is listed or copied until some other node needs it.
"""

from __future__ import annotations

import asyncio
import os
import socket
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from typing import IO, Any

from aliquot._control.state.state import State
from aliquot._core import decode_message, encode_message
from aliquot._node.code import exchange, scratch
from aliquot._node.code.saved_files import SavedFiles
from aliquot._node.code.snapshots import Archives
from aliquot._runtime_env import archives
from aliquot._runtime_env.archives import Source
from aliquot._runtime_env.driver_code import DriverCode, program_folders
from aliquot._runtime_env.uris import is_within, original_path
from aliquot._wire.network import Hello
from aliquot._wire.specs import JobSpec
from aliquot.exceptions import RuntimeEnvSetupError

Dial = Callable[[str, Hello], Awaitable[socket.socket]]

_SWEEP_SECONDS = 2.0


def modules_of(job: JobSpec, env: Mapping[str, Any]) -> list[Source]:
    """The script's folder and the import paths below it, unless working_dir brings them."""
    working_dir = original_path(env.get("working_dir", ""))
    return [
        Source(path, True, tuple(env.get("excludes", ())))
        for path in dict.fromkeys(program_folders(DriverCode.of(env).around(job.sys_path)))
        if job.script_folder and is_within(path, job.script_folder)
        if not (working_dir and is_within(path, working_dir))
    ]


def uv_project_of(job: JobSpec, env: Mapping[str, Any]) -> Source:
    return Source(job.uv_project, False, tuple(env.get("excludes", ())))


async def serve_own(sock: socket.socket, hello: Hello) -> None:
    """The driver's agent answers the head."""
    try:
        answer = await asyncio.to_thread(_read, Source(*hello["source"]), hello["archive"])
    except (OSError, archives.TooLarge) as error:
        await exchange.refuse(sock, error)
        return
    with answer:
        await exchange.send(sock, answer)


def _read(source: Source, archive: bool) -> IO[bytes]:
    with ExitStack() as undo:
        file = undo.enter_context(tempfile.TemporaryFile())
        if archive:
            archives.pack(source, file)
        else:
            file.write(encode_message(archives.list_files(source)))
            file.flush()
        undo.pop_all()
    return file


class CodeCache:
    """The head answers the nodes, and lets go of what only ended jobs used."""

    def __init__(self, state: State, dial: Dial, snapshots: Archives, saved: SavedFiles) -> None:
        self._state, self._dial, self._snapshots = state, dial, snapshots
        self._saved = saved  # For what cannot be asked for again: the code of detached actors.
        self._answers: dict[tuple[int, int, Source, bool], asyncio.Future[IO[bytes]]] = {}
        self._shelving: dict[tuple[int, int, Source, bool], asyncio.Task[None]] = {}
        for (job, reloads, source, archive), file in saved.entries():
            known = self._answers[job, reloads, Source(*source), archive] = asyncio.Future()
            known.set_result(file)
        self.services = {
            "cached code": self._serve,
            "keep snapshot": snapshots.serve_keep,
            "snapshot": snapshots.serve_open,
        }
        self._sweep()

    def keep_for(self, creator: int, runtime_env: bytes) -> None:
        """Copy now what a detached actor will need after its driver's machine has gone."""
        client = self._state.clients.get(creator)
        if client is None or client.node.spec.address != client.job.spec.origin:
            return
        job, env = client.job.spec, decode_message(runtime_env)
        for source in modules_of(job, env) + ([uv_project_of(job, env)] if job.uv_run else []):
            for archive in (False, True):
                key = client.job.public_id, DriverCode.of(env).reloads, source, archive
                answer = self._answer(key[0], job.origin, *key[1:])
                if key not in self._shelving:
                    self._shelving[key] = asyncio.create_task(self._shelve(key, answer))

    async def settled(self) -> None:
        if pending := [answer for answer in self._answers.values() if not answer.done()]:
            await asyncio.wait(pending)

    async def _shelve(self, key: object, answer: Awaitable[IO[bytes]]) -> None:
        with suppress(RuntimeEnvSetupError, OSError):
            await self._saved.put(key, await answer)

    async def _serve(self, sock: socket.socket, hello: Hello) -> None:
        source = Source(*hello["source"])
        answer = self._answer(hello["job"], hello["origin"], hello["reloads"], source, hello["archive"])
        try:
            file = await asyncio.shield(answer)
        except (RuntimeEnvSetupError, OSError) as error:
            await exchange.refuse(sock, error)
        else:
            await exchange.send(sock, file)

    def _answer(
        self, job: int, origin: str, reloads: int, source: Source, archive: bool
    ) -> asyncio.Future[IO[bytes]]:
        known = self._answers.get((job, reloads, source, archive))
        if known is None or (known.done() and isinstance(known.exception(), OSError)):
            hello = {"purpose": "code", "source": source, "archive": archive}
            known = asyncio.create_task(exchange.fetch(self._dial(origin, hello)))
            known.add_done_callback(lambda task: task.cancelled() or task.exception())  # It may go unused.
            self._answers[job, reloads, source, archive] = known
        return known

    def _sweep(self) -> None:
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        living = {job.public_id for job in self._state.jobs.values()}
        self._snapshots.drop_unused(living)
        for key, answer in list(self._answers.items()):
            if key[0] not in living and answer.done():
                self._shelving.pop(key, None)
                self._saved.remove(key)
                if not self._answers.pop(key).exception():
                    answer.result().close()


class ShippedCode:
    """A node's copies. Where it has the same files at the same path, it uses those."""

    def __init__(self, new_folder: Callable[[str], str], dial_head: exchange.DialHead) -> None:
        self._new_folder, self._dial_head = new_folder, dial_head
        self._paths: dict[int, dict[tuple[int, Source], asyncio.Task[str]]] = {}
        self._folders: dict[int, list[str]] = {}

    async def path_of(self, public_id: int, job: JobSpec, env: Mapping[str, Any], source: Source) -> str:
        known, key = self._paths.setdefault(public_id, {}), (DriverCode.of(env).reloads, source)
        if key not in known or (known[key].done() and known[key].exception()):
            known[key] = asyncio.create_task(self._obtain(public_id, job.origin, *key))
        return await asyncio.shield(known[key])

    async def release(self, public_id: int) -> None:
        await asyncio.gather(*self._paths.pop(public_id, {}).values(), return_exceptions=True)
        for folder in self._folders.pop(public_id, ()):
            await scratch.remove(folder)

    async def _obtain(self, public_id: int, origin: str, reloads: int, source: Source) -> str:
        hello = {"purpose": "cached code", "job": public_id, "origin": origin, "reloads": reloads}
        try:
            with await exchange.fetch(self._dial_head({**hello, "source": source, "archive": False})) as file:
                manifest = decode_message(file.read())
            if await asyncio.to_thread(archives.is_here, source, manifest):
                return source.path
            with await exchange.fetch(self._dial_head({**hello, "source": source, "archive": True})) as file:
                folder = self._new_folder("copy")
                self._folders.setdefault(public_id, []).append(folder)
                await asyncio.to_thread(archives.unpack, file, folder)
            return folder
        except (RuntimeEnvSetupError, OSError) as error:
            if os.path.exists(source.path):  # Too large to compare, or its driver's machine is gone.
                return source.path
            raise RuntimeEnvSetupError(f"{source.path} was not copied to this node. {error}") from None
