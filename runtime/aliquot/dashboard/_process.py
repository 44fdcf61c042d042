"""The HTTP server that an agent starts for its ports. It ends when the agent closes its stdin."""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
from pathlib import Path

from aliquot._jobs.manager import JobManager
from aliquot._observe.observer import observing
from aliquot._wire.security import Security
from aliquot.dashboard._http import App, serve
from aliquot.dashboard._job_routes import add_jobs
from aliquot.dashboard._page_routes import add_metrics, add_page
from aliquot.dashboard._source import Source
from aliquot.util.prometheus import Collector


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    address, security = settings["address"], Security(settings["token"])
    job_tokens = [security.token, security.job_token]
    view_tokens = [*job_tokens, security.view_token]
    with observing(address) as observer:
        for purpose, fd in settings["listeners"].items():
            app = App()
            if purpose == "dashboard":
                manager = JobManager(address, observer.ask, Path(settings["jobs_folder"]))
                add_page(app, Source(address, manager), view_tokens)
                add_jobs(app, manager, job_tokens)
            else:
                is_open = os.environ.get("RAY_AUTH_SKIP_METRICS", "").lower() in ("1", "true")
                add_metrics(app, Collector(address, settings["node_id"]), None if is_open else view_tokens)
            arguments = app, socket.socket(fileno=fd), purpose == "dashboard"
            threading.Thread(target=serve, args=arguments, daemon=True).start()
        sys.stdin.read()
        os._exit(0)
