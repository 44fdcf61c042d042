"""The routes for jobs, which follow Ray's REST API. They are the only ones that change anything."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial, wraps
from typing import Any

import bottle

from aliquot import __version__
from aliquot._jobs.manager import JobManager, UnknownJob
from aliquot.dashboard._http import App, Handler, requires

_API_VERSION = "4"
_LOG_PIECE = 4 << 20
_REFUSAL = "Jobs need the cluster's token, as `Authorization: Bearer TOKEN`."


def add_jobs(app: App, manager: JobManager, tokens: Sequence[str]) -> None:
    route = partial(app.route, apply=[requires(tokens, _REFUSAL), _with_status_codes])

    @app.get("/api/version")  # Open to all: scripts poll it to learn that the head is up.
    def version() -> dict[str, str]:
        return {"version": _API_VERSION, "aliquot_version": __version__}

    @route("/api/cluster", "GET")
    def cluster() -> dict[str, str]:
        return {"address": manager.address}

    @route("/api/packages/<name>", "PUT")
    def upload(name: str) -> str:
        bottle.response.content_type = "text/plain; charset=utf-8"
        return manager.store_upload(name, bottle.request.environ["wsgi.input"])

    @route(["/api/jobs", "/api/jobs/"], "POST")
    def submit() -> dict[str, str]:
        id = manager.submit(json.load(bottle.request.body))
        return {"submission_id": id, "job_id": id}

    @route(["/api/jobs", "/api/jobs/"], "GET")
    def list_jobs() -> str:
        bottle.response.content_type = "application/json"
        return json.dumps([job.model_dump() for job in manager.list_all()])

    @route("/api/jobs/<id>", "GET")
    def describe(id: str) -> dict[str, Any]:
        return manager.find(id).model_dump()

    @route("/api/jobs/<id>", "DELETE")
    def delete(id: str) -> dict[str, bool]:
        manager.delete(id)
        return {"deleted": True}

    @route("/api/jobs/<id>/stop", "POST")
    def stop(id: str) -> dict[str, bool]:
        return {"stopped": manager.stop(id)}

    @route("/api/jobs/<id>/logs", "GET")
    def whole_log(id: str) -> dict[str, str]:
        return {"logs": manager.read_log(id).decode(errors="replace")}

    @route("/api/jobs/<id>/logs/<offset:int>", "GET")
    def piece_of_log(id: str, offset: int) -> bytes:
        bottle.response.content_type = "application/octet-stream"
        return manager.read_log(id, max(offset, 0), _LOG_PIECE)


def _with_status_codes(handler: Handler) -> Handler:
    @wraps(handler)
    def answer(**arguments: Any) -> Any:
        try:
            return handler(**arguments)
        except UnknownJob as error:
            raise bottle.HTTPError(404, str(error)) from error
        except (ValueError, TypeError) as error:
            raise bottle.HTTPError(400, str(error)) from error
        except OSError as error:  # The head's disk is full, or its controller does not answer.
            raise bottle.HTTPError(503, f"The head could not do that: {error}") from error

    return answer
