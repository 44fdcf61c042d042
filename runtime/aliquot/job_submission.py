"""Run commands on a cluster as jobs, which outlive the program that submitted them."""

from __future__ import annotations

import codecs
import os
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any
from urllib.parse import quote

from aliquot._jobs.connection import Connection, find_url
from aliquot._jobs.request import parse_request
from aliquot._runtime_env import archives, merge
from aliquot._wire.jobs import DriverInfo, JobDetails, JobStatus, JobType

__all__ = ["DriverInfo", "JobDetails", "JobInfo", "JobStatus", "JobSubmissionClient", "JobType"]

JobInfo = JobDetails

_FOLLOW_SECONDS = 0.2


class JobSubmissionClient:
    """Submits jobs to a cluster's head, and follows them.

    It finds the cluster's token as nodes do: in ALIQUOT_TOKEN, or in the token file. Each method raises
    `ConnectionError` if the head cannot be reached or does not accept the token, and `RuntimeError` if the
    head refuses the request, as it does for a job that does not exist.

    Args:
        address: The head's HTTP address, such as "http://127.0.0.1:8265", or anything by which `init` finds
            a cluster. By default RAY_API_SERVER_ADDRESS, ALIQUOT_ADDRESS or RAY_ADDRESS, or else "auto".
        create_cluster_if_needed: Refused if true. Start a head first.
        cookies: Sent with every request, for a proxy in front of the head.
        metadata: Added to the metadata of every job that this client submits.
        headers: Sent with every request. An "Authorization" header replaces the token.
        verify: For an https address: whether to check the certificate, or a file of authorities to trust.

    Example:
        client = JobSubmissionClient()
        job = client.submit_job(entrypoint="python train.py", runtime_env={"working_dir": "."})
        print(client.get_job_status(job))
    """

    def __init__(
        self,
        address: str | None = None,
        create_cluster_if_needed: bool = False,
        cookies: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        verify: bool | str | None = True,
    ) -> None:
        if create_cluster_if_needed:
            raise ValueError("aliquot does not support create_cluster_if_needed. Run `aliquot start --head`.")
        headers = dict(headers or {})
        if cookies:
            headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in cookies.items())
        self._metadata = dict(metadata or {})
        self._head = Connection(find_url(address), headers, True if verify is None else verify)
        self.get_version()

    def get_address(self) -> str:
        """The URL to which this client speaks."""
        return self._head.url

    def get_version(self) -> str:
        """The version of the head's job API."""
        return self._head.json("GET", "/api/version")["version"]

    def submit_job(
        self,
        *,
        entrypoint: str,
        job_id: str | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
        submission_id: str | None = None,
        entrypoint_num_cpus: float | None = None,
        entrypoint_num_gpus: float | None = None,
        entrypoint_memory: int | None = None,
        entrypoint_resources: Mapping[str, float] | None = None,
        entrypoint_label_selector: Mapping[str, str] | None = None,
    ) -> str:
        """Start a job, and return its submission id without waiting for it.

        The command runs on the head, unless an `entrypoint_` argument asks for something.

        Args:
            entrypoint: A shell command, such as "python train.py --steps 100".
            job_id: An older name for `submission_id`.
            runtime_env: The environment of the command and of its workers. Its `working_dir`, `py_modules`
                and requirements files are read on this machine, and sent to the head.
            metadata: Strings to keep with the job's record.
            submission_id: A name for the job that no other has. By default, a random one.
            entrypoint_num_cpus: CPUs for the command itself, apart from its tasks and actors.
            entrypoint_num_gpus: GPUs for the command itself.
            entrypoint_memory: Bytes of memory for the command itself.
            entrypoint_resources: Custom resources for the command itself.
            entrypoint_label_selector: Labels that the command's node must have.

        Raises:
            ValueError: If a setting is wrong, or the files are too large to send.
        """
        fields = {
            "entrypoint": entrypoint,
            "submission_id": submission_id or job_id,
            "metadata": {**self._metadata, **(metadata or {})},
            "entrypoint_num_cpus": entrypoint_num_cpus,
            "entrypoint_num_gpus": entrypoint_num_gpus,
            "entrypoint_memory": entrypoint_memory,
            "entrypoint_resources": entrypoint_resources,
            "entrypoint_label_selector": entrypoint_label_selector,
        }
        parse_request(fields)  # A mistake should not have to wait for an upload.
        fields["runtime_env"] = self._with_uploads(merge({}, runtime_env))
        return self._head.json("POST", "/api/jobs/", fields)["submission_id"]

    def stop_job(self, job_id: str) -> bool:
        """Ask a job to stop, and return at once whether it was still unfinished.

        Its processes get SIGTERM, and are killed 3 seconds later. Its status then becomes STOPPED.
        """
        return self._head.json("POST", _route(job_id, "/stop"))["stopped"]

    def delete_job(self, job_id: str) -> bool:
        """Forget a job that has ended, and delete its log. Its submission id can then be used again."""
        return self._head.json("DELETE", _route(job_id))["deleted"]

    def get_job_info(self, job_id: str) -> JobDetails:
        """The record of the job with this submission id, or with this driver's job id."""
        return JobDetails.from_dict(self._head.json("GET", _route(job_id)))

    def get_job_status(self, job_id: str) -> JobStatus:
        """The `status` of that record."""
        return self.get_job_info(job_id).status

    def list_jobs(self) -> list[JobDetails]:
        """The submitted jobs, oldest first, and then the programs that joined the cluster by themselves."""
        return [JobDetails.from_dict(fields) for fields in self._head.json("GET", "/api/jobs/")]

    def get_job_logs(self, job_id: str) -> str:
        """All that the job has written so far, to stdout and stderr."""
        return "".join(self._read_log(job_id, follow=False))

    async def tail_job_logs(self, job_id: str) -> AsyncIterator[str]:
        """Yield the job's log from its start, piece by piece as it is written, until the job has ended."""
        import asyncio

        pieces = self._read_log(job_id, follow=True)
        while (text := await asyncio.to_thread(next, pieces, None)) is not None:
            if text:
                yield text

    def _read_log(self, job_id: str, follow: bool) -> Iterator[str]:
        """While the job is silent this yields "", so that a caller can give up."""
        decoder, offset = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0
        while True:
            is_complete = not follow or self.get_job_status(job_id).is_terminal()
            while piece := self._head.request("GET", _route(job_id, f"/logs/{offset}")):
                offset += len(piece)
                yield decoder.decode(piece)
            yield decoder.decode(b"", final=is_complete)
            if is_complete:
                return
            time.sleep(_FOLLOW_SECONDS)

    def _with_uploads(self, env: dict[str, Any]) -> dict[str, Any]:
        if isinstance(env.get("worker_process_setup_hook"), bytes):
            raise TypeError("A job's worker_process_setup_hook must be a name, as in 'module.function'.")
        excludes = tuple(env.get("excludes", ()))
        if "working_dir" in env:
            env["working_dir"] = self._upload(env["working_dir"], excludes, keep_name=False)
        if "py_modules" in env:
            env["py_modules"] = [self._upload(path, excludes, keep_name=True) for path in env["py_modules"]]
        return env

    def _upload(self, path: str, excludes: tuple[str, ...], keep_name: bool) -> str:
        if "://" in path:
            return path
        name = os.path.basename(path)
        is_archive = os.path.isfile(path) and not path.endswith(".py")
        with open(path, "rb") if is_archive else tempfile.TemporaryFile() as archive:
            if not is_archive:
                archives.pack(archives.Source(path, excludes=excludes), archive, keep_name=keep_name)
                name = "files.zip"
            return self._head.request("PUT", f"/api/packages/{quote(name, safe='')}", archive).decode()


def _route(job_id: str, rest: str = "") -> str:
    if not isinstance(job_id, str) or not job_id:
        raise ValueError(f"A job's id is the string that submit_job returned, not {job_id!r}.")
    return f"/api/jobs/{quote(job_id, safe='')}{rest}"
