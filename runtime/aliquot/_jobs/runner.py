"""The process on the head that sees one job through. It is the only writer of the job's record and log.

It is an ordinary driver, so all that the job holds is freed however it ends. It depends neither on the
submitter nor on the HTTP server. SIGTERM asks it to stop the job.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from contextlib import suppress
from typing import Any

import aliquot
from aliquot._client import current
from aliquot._jobs.request import ACCEPTED, JobRequest
from aliquot._jobs.supervisor import Supervisor
from aliquot._runtime_env import DEVICE_VARIABLES
from aliquot._wire import jobs
from aliquot._wire.jobs import JobDetails, JobStatus, JobType
from aliquot.exceptions import RayError, RaySystemError, RuntimeEnvSetupError

_STOP_CHECK_SECONDS = 0.2
_QUOTED_BYTES, _QUOTED_LINES = 20_000, 10


def main() -> None:
    """Read the job from stdin, and answer on stdout: ACCEPTED, or else why not."""
    address, log_path, fields = json.load(sys.stdin)
    runner = Runner(JobRequest(*fields))
    signal.signal(signal.SIGTERM, runner.ask_to_stop)
    try:
        runner.register(address, log_path)
    except (ValueError, TypeError, OSError, RayError) as error:
        print(error)
        sys.exit(1)
    with suppress(RaySystemError):  # The cluster has ended, and the record with it.
        runner.run()


class _StoppedEarly(Exception):
    pass


class Runner:
    def __init__(self, request: JobRequest) -> None:
        self._request = request
        self._job = JobDetails(
            JobType.SUBMISSION,
            JobStatus.PENDING,
            request.entrypoint,
            request.submission_id,
            message="The job waits for its environment, or for resources. `aliquot status` says what waits.",
            start_time=int(time.time() * 1000),
            metadata=request.metadata,
        )
        self._must_stop = self._is_stopping = False
        self._last_output = b""

    def ask_to_stop(self, *handler_arguments: object) -> None:
        self._must_stop = True

    def register(self, address: str, log_path: str) -> None:
        """Join the cluster and claim the job's id. From then on, stdout and stderr are the job's log."""
        try:
            os.getcwd()
        except FileNotFoundError:
            if not self._request.runtime_env.get("working_dir"):
                raise ValueError(
                    "The job would run in the folder in which the head was started, but that was deleted. "
                    "Give the job a working_dir, or start the head again."
                ) from None
            os.chdir(os.path.dirname(log_path))
        aliquot.init(address, namespace=jobs.NAMESPACE, runtime_env=self._request.runtime_env)
        self._job.runtime_env = dict(aliquot.get_runtime_context().runtime_env)
        log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        if self._save(overwrite=False):
            raise ValueError(
                f"A job with the submission id {self._job.submission_id!r} already exists. "
                f"Choose another id, or delete that job."
            )
        print(ACCEPTED, flush=True)
        os.dup2(log, 2)
        os.dup2(log, 1)
        os.close(log)

    def run(self) -> None:
        job = self._job
        try:
            job.driver_exit_code = self._supervise()
        except _StoppedEarly:
            self._is_stopping = True
        except RaySystemError:
            raise
        except (RayError, ValueError) as error:
            in_setup = isinstance(error, RuntimeEnvSetupError)
            job.error_type = "RUNTIME_ENV_SETUP_FAILURE" if in_setup else "JOB_SUPERVISOR_ACTOR_DIED"
            subject = (
                "The job's environment could not be set up" if in_setup else "The job's supervisor ended"
            )
            job.message = f"{subject}. {error}"
            self._log(f"aliquot: {job.message}\n".encode(errors="replace"))
        if self._is_stopping:
            job.status, job.message, job.error_type = JobStatus.STOPPED, "The job was stopped.", None
        elif job.driver_exit_code == 0:
            job.status, job.message = JobStatus.SUCCEEDED, "The job finished successfully."
        else:
            job.status = JobStatus.FAILED
            if job.driver_exit_code is not None:
                job.error_type, job.message = "JOB_ENTRYPOINT_COMMAND_ERROR", self._explain_exit()
        job.end_time = int(time.time() * 1000)
        self._save()

    def _supervise(self) -> int:
        """Run the command to its end, copying its output to the log, and return its exit code."""
        request, here = self._request, aliquot.get_runtime_context().get_node_id()
        # As on Ray, a command that asks for nothing runs on the head.
        options = {"num_cpus": 0, **(request.options or {"label_selector": {"ray.io/node-id": here}})}
        supervisor: Any = aliquot.remote(Supervisor).options(**options, max_concurrency=2).remote()
        try:
            id = request.submission_id
            metadata = {"job_name": id, **request.metadata, "job_submission_id": id}
            started = supervisor.start.remote(request.entrypoint, metadata, self._drivers_variables())
            self._job.driver_node_id = self._await(started, None)
            self._job.status, self._job.message = JobStatus.RUNNING, "The job is running."
            self._save()
            while True:
                output, exit_code = self._await(supervisor.read.remote(), supervisor)
                self._log(output)
                if exit_code is not None:
                    return exit_code
        finally:
            aliquot.kill(supervisor)

    def _await(self, answer: aliquot.ObjectRef[Any], running: Any) -> Any:
        """Wait for the supervisor's answer, and meanwhile pass on a request to stop."""
        while True:
            if self._must_stop and not self._is_stopping:
                if running is None:
                    raise _StoppedEarly
                self._is_stopping = True
                running.stop.remote()
            if aliquot.wait([answer], timeout=_STOP_CHECK_SECONDS)[0]:
                return aliquot.get(answer)

    def _drivers_variables(self) -> dict[str, str | None]:
        """Undo what a worker is given and a driver must not have, since its own workers would inherit it."""
        names = ["OMP_NUM_THREADS"]
        if not self._request.options:  # Like a program started on the head by hand, it sees the GPUs there.
            names += [*DEVICE_VARIABLES, "CUDA_DEVICE_ORDER"]
        chosen = self._job.runtime_env.get("env_vars", {})
        return {name: os.environ.get(name) for name in names if name not in chosen}

    def _log(self, output: bytes) -> None:
        self._last_output = (self._last_output + output[-_QUOTED_BYTES:])[-_QUOTED_BYTES:]
        with suppress(OSError), open(1, "wb", closefd=False) as log:  # A full disk must not end the job.
            log.write(output)

    def _explain_exit(self) -> str:
        lines = self._last_output.decode(errors="replace").splitlines()[-_QUOTED_LINES:]
        return "\n".join([f"The job's command failed with exit code {self._job.driver_exit_code}.", *lines])

    def _save(self, overwrite: bool = True) -> bool:
        own_id = aliquot.get_runtime_context().get_job_id()
        return jobs.save(current.client().ask, self._job, own_id, overwrite)
