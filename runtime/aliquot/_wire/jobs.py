"""The records of submitted jobs, as the controller's key-value store keeps them and HTTP carries them."""

from __future__ import annotations

import dataclasses
import enum
import json
from collections.abc import Callable, Mapping
from typing import Any

from aliquot._wire import queries

NAMESPACE = "aliquot.jobs"  # Of the records' keys, and of the drivers that run jobs.
_KEYS = NAMESPACE.encode()

Ask = Callable[[queries.Query], Any]
Row = Mapping[str, Any]


class _Name(str, enum.Enum):
    def __str__(self) -> str:
        return str(self.value)


class JobStatus(_Name):
    """Where a job is in its life. Each member equals its name as a string."""

    PENDING = "PENDING"  # It waits for its resources, or for its environment to be built.
    RUNNING = "RUNNING"
    STOPPED = "STOPPED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"

    def is_terminal(self) -> bool:
        """Whether the job has ended, so that its status will not change again."""
        return self not in (JobStatus.PENDING, JobStatus.RUNNING)


class JobType(_Name):
    """Whether a job was submitted, or is a program that joined the cluster by itself."""

    SUBMISSION = "SUBMISSION"
    DRIVER = "DRIVER"


@dataclasses.dataclass
class DriverInfo:
    """The process of a job that called `init`. `id` is its job id."""

    id: str
    node_ip_address: str
    pid: str


@dataclasses.dataclass
class JobDetails:
    """What is known of a job. Times are in milliseconds since 1970.

    `submission_id` names a submitted job. `job_id` is that of its latest driver, once it has one.
    `message` explains the status, and for a failed job `error_type` names the kind of failure.
    """

    type: JobType
    status: JobStatus
    entrypoint: str
    submission_id: str | None = None
    job_id: str | None = None
    driver_info: DriverInfo | None = None
    message: str | None = None
    error_type: str | None = None
    start_time: int | None = None
    end_time: int | None = None
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    runtime_env: dict[str, Any] = dataclasses.field(default_factory=dict)
    driver_node_id: str | None = None
    driver_exit_code: int | None = None

    @classmethod
    def from_dict(cls, fields: Row) -> JobDetails:
        """The reverse of `dict()`, also after a trip through JSON."""
        driver = fields["driver_info"] and DriverInfo(**fields["driver_info"])
        typed = {
            "type": JobType(fields["type"]),
            "status": JobStatus(fields["status"]),
            "driver_info": driver,
        }
        return cls(**{**fields, **typed})

    def model_dump(self) -> dict[str, Any]:
        """The fields, as plain data."""
        return dataclasses.asdict(self) | {"type": self.type.value, "status": self.status.value}

    dict = model_dump


def save(ask: Ask, job: JobDetails, runner: str, overwrite: bool = True) -> bool:
    """Keep a job's record, and say whether it had one. `runner` is the job id of its writer."""
    value = json.dumps([runner, job.model_dump()]).encode()
    return bool(ask(queries.PutKey(_KEYS, str(job.submission_id).encode(), value, overwrite)))


def forget(ask: Ask, submission_id: str) -> None:
    ask(queries.DeleteKeys(_KEYS, submission_id.encode()))


def read_all(ask: Ask) -> list[JobDetails]:
    """The submitted jobs, then the drivers that belong to none of them."""
    found = (read(ask, key.decode()) for key in ask(queries.ListKeys(_KEYS, b"")))
    submitted = {job.submission_id: job for job in found if job}
    drivers = []
    for row in sorted(ask(queries.JobRows()), key=lambda row: row["start_time_ms"]):
        if job := submitted.get(row["metadata"].get("job_submission_id")):
            _attach(job, row)
        elif row["namespace"] != NAMESPACE:
            drivers.append(_of_driver(row))
    return sorted(submitted.values(), key=lambda job: job.start_time or 0) + drivers


def read(ask: Ask, submission_id: str) -> JobDetails | None:
    """A submitted job's record, without its driver."""
    runner, job = _load(ask, submission_id)
    if job is None or job.status.is_terminal() or _pid_of(ask, runner):
        return job
    again, job = _load(ask, submission_id)  # A runner writes the job's end just before it leaves.
    if job is not None and again == runner and not job.status.is_terminal():
        job.status, job.error_type = JobStatus.FAILED, "JOB_SUPERVISOR_ACTOR_DIED"
        job.message = "The job's runner process on the head was killed, and the job with it."
    return job


def find(ask: Ask, id: str) -> JobDetails | None:
    """The job with this submission id or job id, with its driver."""
    job = read(ask, id)
    if job is None:
        return next((each for each in read_all(ask) if each.job_id == id), None)
    for row in sorted(ask(queries.JobRows()), key=lambda row: row["start_time_ms"]):
        if row["metadata"].get("job_submission_id") == id:
            _attach(job, row)
    return job


def runner_pid(ask: Ask, submission_id: str) -> int | None:
    """The process that runs an unfinished job."""
    runner, job = _load(ask, submission_id)
    return None if job is None or job.status.is_terminal() else _pid_of(ask, runner)


def _load(ask: Ask, submission_id: str) -> tuple[str, JobDetails | None]:
    if (value := ask(queries.GetKey(_KEYS, submission_id.encode()))) is None:
        return "", None
    runner, fields = json.loads(value)
    return runner, JobDetails.from_dict(fields)


def _pid_of(ask: Ask, job_id: str) -> int | None:
    rows = ask(queries.JobRows())
    return next((r["driver_pid"] for r in rows if r["job_id"] == job_id and r["status"] == "RUNNING"), None)


def _attach(job: JobDetails, driver: Row) -> None:
    job.job_id, job.driver_node_id = driver["job_id"], driver["node_id"]
    job.driver_info = DriverInfo(driver["job_id"], driver["ip"], str(driver["driver_pid"]))


def _of_driver(row: Row) -> JobDetails:
    job = JobDetails(
        JobType.DRIVER,
        JobStatus(row["status"]),
        row["entrypoint"],
        start_time=row["start_time_ms"],
        end_time=row["end_time_ms"],
        metadata=row["metadata"],
    )
    _attach(job, row)
    return job
