"""Ray's `global_worker`: this process, as the runtime sees it."""

import logging
from types import SimpleNamespace

from aliquot._client import current
from aliquot._client.queries import ask
from aliquot._wire import queries
from aliquot.exceptions import RaySystemError

SCRIPT_MODE, WORKER_MODE = 0, 1

logger = logging.getLogger("ray")


class GlobalWorker:
    @property
    def connected(self) -> bool:
        return current.context is not None

    @property
    def mode(self) -> int | None:
        return None if not self.connected else SCRIPT_MODE if current.worker is None else WORKER_MODE

    @property
    def gcs_client(self) -> SimpleNamespace:
        return SimpleNamespace(address=current.client().address)

    @property
    def node_ip_address(self) -> str:
        return current.client().identity.host

    def check_connected(self) -> None:
        if not self.connected:
            raise RaySystemError("This process has no runtime. Call init() first.")


global_worker = GlobalWorker()


def get_dashboard_url() -> str | None:
    """Its host and port, without a scheme."""
    urls = (node["dashboard_url"] for node in ask(queries.Nodes()) if node["dashboard_url"])
    return next((url.removeprefix("http://") for url in urls), None)
