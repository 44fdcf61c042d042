"""The records of submitted jobs, as the controller's key-value store keeps them and HTTP carries them."""

from __future__ import annotations

import builtins
import dataclasses
import enum
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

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
    # Pydantic, in a model with a field of this class, would take a bare `dict` for the method below.
    metadata: builtins.dict[str, str] = dataclasses.field(default_factory=dict)
    runtime_env: builtins.dict[str, Any] = dataclasses.field(default_factory=dict)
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


def exists(ask: Ask, submission_id: str) -> bool:
    return bool(ask(queries.HasKey(_KEYS, submission_id.encode())))


def read_all(ask: Ask) -> list[JobDetails]:
    """The submitted jobs, oldest first, then the drivers that belong to none of them."""
    submitted, others = _read(ask, [key.decode() for key in ask(queries.ListKeys(_KEYS, b""))])
    drivers = [_of_driver(row) for row in others if row["namespace"] != NAMESPACE]
    return sorted(submitted, key=lambda job: job.start_time or 0) + drivers


def find(ask: Ask, id: str) -> JobDetails | None:
    """The job with this submission id or job id."""
    submitted, _ = _read(ask, [id])
    return submitted[0] if submitted else next((job for job in read_all(ask) if job.job_id == id), None)


def runner_pid(ask: Ask, submission_id: str) -> int | None:
    """The process that runs an unfinished job."""
    record = _load(ask, submission_id)
    if record is None or record.job.status.is_terminal():
        return None
    return _living(ask(queries.JobRows())).get(record.runner)


def runner_id(ask: Ask, submission_id: str) -> str | None:
    """The job id of the driver that runs, or ran, a submitted job's command."""
    record = _load(ask, submission_id)
    return record.runner if record else None


class _Record(NamedTuple):
    runner: str
    job: JobDetails


def _load(ask: Ask, submission_id: str) -> _Record | None:
    if (value := ask(queries.GetKey(_KEYS, submission_id.encode()))) is None:
        return None
    runner, fields = json.loads(value)
    return _Record(runner, JobDetails.from_dict(fields))


def _read(ask: Ask, submission_ids: list[str]) -> tuple[list[JobDetails], list[Row]]:
    """Those jobs, each with its latest driver, and the rows of all other drivers."""
    records = {id: record for id in submission_ids if (record := _load(ask, id))}
    rows = sorted(ask(queries.JobRows()), key=lambda row: row["start_time_ms"])
    living, jobs, others = _living(rows), {}, []
    for id, record in records.items():
        is_stale = not record.job.status.is_terminal() and record.runner not in living
        jobs[id] = _after_its_runner(ask, id, record) if is_stale else record.job
    for row in rows:
        job = jobs.get(row["metadata"].get("job_submission_id"))
        if job and row["start_time_ms"] >= job.start_time:  # Or it is of a deleted job with the same id.
            _attach(job, row)
        else:
            others.append(row)
    return list(jobs.values()), others


def _after_its_runner(ask: Ask, submission_id: str, record: _Record) -> JobDetails:
    """A runner writes the job's end just before it leaves, so the record is read once more."""
    runner, job = _load(ask, submission_id) or record
    if runner == record.runner and not job.status.is_terminal():
        job.status, job.error_type = JobStatus.FAILED, "JOB_SUPERVISOR_ACTOR_DIED"
        job.message = "The job's runner process on the head was killed, and the job with it."
    return job


def _living(rows: list[Row]) -> dict[str, int]:
    """The pid of each running driver."""
    return {row["job_id"]: row["driver_pid"] for row in rows if row["status"] == "RUNNING"}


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
