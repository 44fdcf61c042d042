"""Ray's `LogMonitor`, which frameworks subclass to get the workers' output for themselves.

Ray's reads log files. This one follows the output that the controller keeps, and publishes the same batches.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TextIO

from aliquot._client import current
from aliquot._observe.listings import new_printouts
from aliquot._observe.observer import Observer
from aliquot._wire.specs import Printout
from aliquot.exceptions import RaySystemError


class LogMonitor:
    def __init__(
        self,
        node_ip_address: str,
        logs_dir: str,
        gcs_client: Any,
        is_proc_alive_fn: Callable[[int], bool] | None = None,
    ) -> None:
        self.ip, self.logs_dir, self.gcs_client = node_ip_address, logs_dir, gcs_client
        self._client = current.client()

    def run(self) -> None:
        """Pass what this node's workers write to `gcs_client.publish_logs`, until `shutdown`."""
        with suppress(RaySystemError):
            for printouts in new_printouts(Observer(self._client)):
                for printout in printouts:
                    if printout.node == self._client.identity.node:
                        self.gcs_client.publish_logs(self._batch(printout))

    def _batch(self, printout: Printout) -> dict[str, Any]:
        return {
            "ip": self.ip,
            "pid": printout.pid,
            "job": None,
            "is_err": printout.stream == 2,
            "lines": list(printout.lines),
            "actor_name": printout.label if printout.actor else None,
            "task_name": None if printout.actor else printout.label,
        }


def print_worker_logs(data: Mapping[str, Any], print_file: TextIO, ignore_prefix: bool = False) -> None:
    name = data.get("actor_name") or data.get("task_name")
    prefix = "" if ignore_prefix else f"({f'{name} ' if name else ''}pid={data.get('pid')}) "
    print_file.write("".join(f"{prefix}{line}\n" for line in data.get("lines", ())))


def print_to_stdstream(data: Mapping[str, Any], ignore_prefix: bool = False) -> None:
    print_worker_logs(data, sys.stderr if data["is_err"] else sys.stdout, ignore_prefix)
