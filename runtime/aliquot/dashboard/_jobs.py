"""Jobs as the page shows them. A job's environment and metadata may hold secrets, and are left out."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Any

from aliquot._jobs.manager import JobManager
from aliquot._observe.observer import Observer
from aliquot._wire import jobs, queries
from aliquot._wire.jobs import JobDetails

MOST_LOG_BYTES = 256 << 10

Row = dict[str, Any]


def job_rows(observer: Observer) -> list[Row]:
    """Unfinished jobs first, and the newest first. `job_ids` are those that its work is listed under."""
    drivers = defaultdict(list)
    for driver in observer.ask(queries.JobRows()):
        drivers[driver["metadata"].get("job_submission_id")].append(driver["job_id"])
    found = jobs.read_all(observer.ask)
    found.sort(key=lambda job: (job.status.is_terminal(), -(job.start_time or 0)))
    rows = []
    for job in found:
        id = job.submission_id
        ids = [*drivers[id], jobs.runner_id(observer.ask, id)] if id else [job.job_id]
        rows.append(_row(job) | {"job_ids": list(filter(None, ids))})
    return rows


def log_since(manager: JobManager, submission_id: str, after: int) -> Row:
    """The whole lines past the offset `after`, as the `output` view gives them. Their keys are offsets."""
    start = max(after, manager.log_size(submission_id) - MOST_LOG_BYTES)
    data = manager.read_log(submission_id, start, MOST_LOG_BYTES)
    *whole, rest = data.split(b"\n")
    if rest and (len(rest) == MOST_LOG_BYTES or manager.find(submission_id).status.is_terminal()):
        whole.append(rest)
    lines, cursor = [], start
    for line in whole:
        drawn = line.rstrip(b"\r").rpartition(b"\r")[2]  # As a terminal shows a progress bar.
        lines.append({"key": cursor, "text": drawn.decode(errors="replace")})
        cursor += len(line) + 1
    return {"lines": lines, "cursor": cursor, "is_cut": start > after}


def _row(job: JobDetails) -> Row:
    return {
        "id": job.submission_id or job.job_id,
        "name": job.submission_id or f"{_program(job.entrypoint)} #{str(job.job_id)[-4:]}",
        "is_submitted": job.submission_id is not None,
        # A driver that joined by itself may have crashed, for all that is known of it.
        "status": "ENDED" if job.status.is_terminal() and not job.submission_id else job.status.value,
        "entrypoint": job.entrypoint,
        "message": job.message,
        "node_id": job.driver_node_id,
        "pid": job.driver_info and job.driver_info.pid,
        "started_at": job.start_time and job.start_time / 1000,
        "ended_at": job.end_time and job.end_time / 1000,
    }


def _program(entrypoint: str) -> str:
    """What people would call a command: its script, or its module, or else its program."""
    words = entrypoint.split() or ["driver"]
    if "-c" not in words[:2]:
        scripts = [word for word in words if word.endswith(".py")]
        words = scripts or (words[words.index("-m") + 1 :] if "-m" in words[:-1] else words)
    return os.path.basename(words[0])
