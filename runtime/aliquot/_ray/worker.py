"""Ray's `global_worker`: this process, as the runtime sees it."""

import logging
from types import SimpleNamespace
from typing import Any

from aliquot._client import current
from aliquot._client.queries import ask
from aliquot._ids import ActorID
from aliquot._ray.hooks import objects, pickling, session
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

    @property
    def node(self) -> session.Node | None:
        return session.this_node()

    @property
    def core_worker(self) -> Any:
        return objects

    @property
    def actor_id(self) -> ActorID:
        actor = current.worker and current.worker.actor
        return ActorID(actor.id) if actor else ActorID.nil()

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        return bool(current.require().captured_group)

    def get_serialization_context(self) -> pickling.SerializationContext:
        return pickling.SerializationContext()

    def check_connected(self) -> None:
        if not self.connected:
            raise RaySystemError("This process has no runtime. Call init() first.")


global_worker = GlobalWorker()


def mode() -> int | None:
    return global_worker.mode


def get_dashboard_url() -> str | None:
    """Its host and port, without a scheme."""
    urls = (node["dashboard_url"] for node in ask(queries.Nodes()) if node["dashboard_url"])
    return next((url.removeprefix("http://") for url in urls), None)
