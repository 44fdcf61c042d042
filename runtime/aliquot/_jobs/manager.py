"""What the head's HTTP server does about jobs. It keeps no state, so it can be restarted while they run."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from aliquot._client.submitted import CONFIG_VARIABLE
from aliquot._interpreter import command_for
from aliquot._jobs.request import ACCEPTED, parse_request
from aliquot._wire import jobs
from aliquot._wire.jobs import JobDetails

_UPLOAD_SCHEME = "upload://"


class UnknownJob(LookupError):
    pass


class JobManager:
    """Its methods raise UnknownJob, and ValueError or TypeError for a request that is wrong."""

    def __init__(self, address: str, ask: jobs.Ask, folder: Path) -> None:
        self.address, self._ask, self._folder = address, ask, folder

    def store_upload(self, name: str, content: BinaryIO) -> str:
        """Keep an archive until a job names it, and return the name to use in that job's runtime_env."""
        if not name.endswith((".zip", ".whl", ".egg")) or "/" in name:
            raise ValueError(f"An upload must be a .zip, .whl or .egg file, not {name!r}.")
        key = secrets.token_hex(8)
        folder = self._own_folder() / f"upload-{key}"
        folder.mkdir()
        with open(folder / name, "wb") as file:
            shutil.copyfileobj(content, file)
        return _UPLOAD_SCHEME + key

    def submit(self, fields: object) -> str:
        """Start a job's runner, and return the submission id once the job is on record."""
        request, uploads = parse_request(fields), []

        def locate(entry: Any) -> Any:
            if not (isinstance(entry, str) and entry.startswith(_UPLOAD_SCHEME)):
                return entry
            key = entry.removeprefix(_UPLOAD_SCHEME)
            if not (key.isalnum() and (folder := self._folder / f"upload-{key}").is_dir()):
                raise ValueError(f"{entry} is not on the head. An upload serves one job; send it again.")
            uploads.append(folder)
            return str(next(folder.iterdir()))

        env = request.runtime_env
        try:
            if "working_dir" in env:
                env["working_dir"] = locate(env["working_dir"])
            if isinstance(env.get("py_modules"), list):
                env["py_modules"] = list(map(locate, env["py_modules"]))
            self._own_folder()
            _start_runner([self.address, str(self._log_path(request.submission_id)), request])
        finally:
            for folder in uploads:  # The runner's `init` has given their contents to the cluster.
                shutil.rmtree(folder, ignore_errors=True)
        return request.submission_id

    def list_all(self) -> list[JobDetails]:
        return jobs.read_all(self._ask)

    def find(self, id: str) -> JobDetails:
        if (job := jobs.find(self._ask, id)) is None:
            raise UnknownJob(f"There is no job {id!r} on this cluster.")
        return job

    def stop(self, id: str) -> bool:
        """Say whether the job was still unfinished. It ends a moment later."""
        pid = jobs.runner_pid(self._ask, self._submission_id(id))
        if pid is not None:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        return pid is not None

    def delete(self, id: str) -> None:
        id = self._submission_id(id)
        if not (status := self.find(id).status).is_terminal():
            raise ValueError(f"The job {id!r} is {status}. Stop it, and delete it once it has ended.")
        self._log_path(id).unlink(missing_ok=True)
        jobs.forget(self._ask, id)

    def read_log(self, id: str, offset: int = 0, most: int = -1) -> bytes:
        try:
            with open(self._log_path(self._submission_id(id)), "rb") as log:
                log.seek(offset)
                return log.read(most)
        except FileNotFoundError:
            return b""

    def log_size(self, id: str) -> int:
        try:
            return self._log_path(self._submission_id(id)).stat().st_size
        except FileNotFoundError:
            return 0

    def _submission_id(self, id: str) -> str:
        if jobs.exists(self._ask, id):
            return id
        if (found := self.find(id).submission_id) is None:
            raise ValueError(f"The job {id!r} is a program that joined by itself, and was not submitted.")
        return found

    def _log_path(self, submission_id: str) -> Path:
        return self._folder / f"{submission_id}.log"

    def _own_folder(self) -> Path:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(
                f"The head cannot keep jobs' logs in {self._folder}: {error.strerror}. "
                f"Start it with another --temp-dir."
            ) from None
        return self._folder


def _start_runner(settings: object) -> None:
    runner = subprocess.Popen(
        command_for("aliquot._jobs.runner", "aliquot-job"),
        env={name: value for name, value in os.environ.items() if name != CONFIG_VARIABLE},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    threading.Thread(target=runner.wait, daemon=True).start()  # Or it would stay a zombie.
    assert runner.stdin is not None and runner.stdout is not None
    with runner.stdin as stdin:
        stdin.write(json.dumps(settings).encode())
    with runner.stdout as stdout:
        said = stdout.read().decode(errors="replace").strip()
    if not said.endswith(ACCEPTED):
        raise ValueError(said or "The job's runner was killed as it started.")
