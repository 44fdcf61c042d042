"""Ray's `Node`: the name of this run of the cluster, and the folder for the libraries' logs."""

import functools
import os

from aliquot._api.context import get_runtime_context
from aliquot._client import current
from aliquot._client.client import Client


class Node:
    def __init__(self, session_name: str) -> None:
        self.session_name = session_name
        self.cluster_id = session_name.removeprefix("session_")
        self.max_bytes = int(os.environ.get("RAY_ROTATION_MAX_BYTES", 512 << 20))
        self.backup_count = int(os.environ.get("RAY_ROTATION_BACKUP_COUNT", 5))

    def get_session_dir_path(self) -> str:
        parent = os.environ.get("RAY_TMPDIR") or get_runtime_context().get_temp_dir()
        folder = os.path.join(parent, f"aliquot-{os.getuid()}-{self.session_name}")
        os.makedirs(folder, 0o700, exist_ok=True)
        if os.lstat(folder).st_uid != os.getuid():
            raise PermissionError(
                f"{folder} belongs to another user. Set RAY_TMPDIR to a folder of your own."
            )
        return folder

    def get_logs_dir_path(self) -> str:
        folder = os.path.join(self.get_session_dir_path(), "logs")
        os.makedirs(folder, exist_ok=True)
        return folder


def this_node() -> Node | None:
    """None in a process that has no runtime."""
    context = current.context
    return context and _node_of(context.client)


@functools.lru_cache(maxsize=1)
def _node_of(client: Client) -> Node:
    return Node(get_runtime_context().get_session_name())
