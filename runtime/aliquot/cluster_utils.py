"""Several nodes on one machine, for tests. Each is a real agent, and they talk over TCP."""

from __future__ import annotations

import atexit
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import aliquot
from aliquot._api.startup_options import node_options, web_options
from aliquot._spelling import hint
from aliquot._wire import local
from aliquot._wire.addresses import LONGEST_LEASE, SHORTEST_LEASE, split_address

_DEFAULTS: dict[str, Any] = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 150 << 20}
_RENAMED = {
    "_memory": "memory",
    "_temp_dir": "object_spilling_directory",
    "temp_dir": "object_spilling_directory",
    "_metrics_export_port": "metrics_export_port",
    "gcs_server_port": "port",
}
_OF_THE_NODE = (
    *_DEFAULTS,
    *("gpu_memory", "memory", "resources", "labels", "object_spilling_directory", "node_name"),
)
_OF_THE_WEB = ("include_dashboard", "dashboard_host", "dashboard_port", "metrics_export_port")
# Ray's settings for ports and processes that a node does not have here.
_WITHOUT_EFFECT = (
    *("min_worker_port", "max_worker_port", "worker_port_list", "node_manager_port", "object_manager_port"),
    *("dashboard_agent_listen_port", "runtime_env_agent_port", "ray_client_server_port", "no_monitor"),
    *("include_log_monitor", "plasma_directory", "redis_password", "enable_object_reconstruction"),
)
_AT_ONCE = {"ALIQUOT_DRAIN_SECONDS": "0"}  # As in Ray, remove_node does not wait for running work.
_BOOT = (
    "import json, sys; sys.path.append(sys.argv[1]); "
    "from aliquot._node.start.networked import serve_for_parent; serve_for_parent(**json.loads(sys.argv[2]))"
)


class Node:
    """One agent of a `Cluster`, with its `node_id`, `node_ip_address` and `pid`, and its head's `address`."""

    def __init__(self, settings: Mapping[str, Any], environ: Mapping[str, str]) -> None:
        root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, root, json.dumps({**settings, "parent": os.getpid()})],
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._process.stdout is not None
        with self._process.stdout as output:
            report = json.loads(output.readline() or '{"error": "Its agent ended; see stderr."}')
        if "error" in report:
            self._process.wait()
            raise RuntimeError(f"The node could not start. {report['error']}")
        self.pid = self._process.pid
        self.node_id: str = report["id"]
        self.unique_id = self.node_id
        self.node_ip_address: str = report["host"]
        self.address: str = settings["head"] or report["address"]
        self.gcs_address = self.address
        self.webui_url: str | None = report["dashboard_url"].removeprefix("http://") or None
        self.metrics_export_port: int | None = report["metrics_port"] or None

    def remaining_processes_alive(self) -> bool:
        """Whether the node's agent is running."""
        return self._process.poll() is None

    def _end(self, number: int) -> None:
        self._process.send_signal(number)
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class Cluster:
    """The first node added is the head. Every node ends with this process, however it ends.

    Args:
        initialize_head: Add the head at once.
        connect: Then call `init` on the cluster.
        head_node_args: What `add_node` takes, for that head.
        shutdown_at_exit: Stop the nodes in an orderly way when the interpreter exits.
        enable_token_auth: Has no effect, as nodes always prove a token to each other.

    Example:
        with Cluster(initialize_head=True, connect=True) as cluster:
            cluster.add_node(num_cpus=2, num_gpus=4)
    """

    def __init__(
        self,
        initialize_head: bool = False,
        connect: bool = False,
        head_node_args: Mapping[str, Any] | None = None,
        shutdown_at_exit: bool = True,
        enable_token_auth: bool = True,
    ) -> None:
        if connect and not initialize_head:
            raise RuntimeError("There is no head to connect to yet. Pass initialize_head=True as well.")
        self.head_node: Node | None = None
        self.worker_nodes: set[Node] = set()
        self.connected = False
        given = os.environ.get("ALIQUOT_TOKEN") or os.environ.get("ALIQUOT_TOKEN_FILE")
        self._journal = os.path.join(tempfile.gettempdir(), f"aliquot-journal-{secrets.token_hex(8)}")
        self._killed_head = ""  # Its address, at which the next head carries on.
        self._token = {} if given else {"ALIQUOT_TOKEN": secrets.token_hex(32)}
        if shutdown_at_exit:
            atexit.register(self.shutdown)
        if initialize_head:
            self.add_node(**(head_node_args or {}))
        if connect:
            self.connect()

    @property
    def address(self) -> str | None:
        """The head's HOST:PORT, which `init` takes, or None if there is no head."""
        return self.head_node.address if self.head_node else None

    gcs_address = address

    @property
    def webui_url(self) -> str | None:
        """HOST:PORT of the dashboard and of job submission, if the head was given `include_dashboard`."""
        return self.head_node.webui_url if self.head_node else None

    def connect(self, namespace: str | None = None) -> None:
        """Call `init` on this cluster."""
        if self.address is None:
            raise RuntimeError("The cluster has no head yet. Call add_node() first.")
        aliquot.init(address=self.address, namespace=namespace)
        self.connected = True

    def add_node(self, wait: bool = True, node_ip_address: str = "127.0.0.1", **offered: Any) -> Node:
        """Start a node, and return once it has joined, whatever `wait` says.

        It takes `num_cpus` (1), `num_gpus` (0), `gpu_memory`, `memory`, `object_store_memory` (150 MiB),
        `object_spilling_directory`, `resources`, `labels`, `node_name`, `port`, `metrics_export_port`,
        and `env_vars` for its agent. The head also takes `include_dashboard`, `dashboard_host` and
        `dashboard_port`, and `node_lease` in seconds (45). Ray's other port settings have no effect.

        After the head has been killed, the next node is a head at the same address, and carries on.

        Raises:
            TypeError: For any other keyword.
            RuntimeError: If the node cannot start.
        """
        given = _DEFAULTS | {_RENAMED.get(name, name): value for name, value in offered.items()}
        known = (*_OF_THE_NODE, *_OF_THE_WEB, "port", "env_vars", "node_lease")
        for name, value in given.items():
            if name not in known and name not in _WITHOUT_EFFECT and value not in (None, {}):
                raise TypeError(f"{name!r} is not an option of add_node. {hint(name, known)}")
        if self.head_node is not None:
            given["include_dashboard"] = False
        web = web_options(**{name: given.get(name) for name in _OF_THE_WEB})
        if web and self.head_node is None:
            self._token = {}  # HTTP clients in this process must find it, so it is the user's own.
        settings: dict[str, Any] = {
            "options": node_options(**{name: given.get(name) for name in _OF_THE_NODE}),
            "web": web,
            "head": self.address or "",
            "host": node_ip_address,
            "port": given.get("port") or 0,
        }
        if self.head_node is None:
            settings |= self._for_the_head(settings["port"], given.get("node_lease"))
        node = Node(settings, _AT_ONCE | os.environ | self._token | (given.get("env_vars") or {}))
        if self.head_node is None:
            self.head_node, self._killed_head = node, ""
        else:
            self.worker_nodes.add(node)
        return node

    def remove_node(self, node: Node, allow_graceful: bool = True) -> None:
        """End a node's work and move its objects, or with `allow_graceful=False` kill it as a crash would."""
        if node is self.head_node:
            self.head_node = None
            is_killed = not (allow_graceful and node.remaining_processes_alive())
            self._killed_head = node.address if is_killed else ""
        elif node in self.worker_nodes:
            self.worker_nodes.remove(node)
        else:
            raise ValueError(f"{node!r} is not a node of this cluster. Pass what add_node returned, once.")
        node._end(signal.SIGTERM if allow_graceful else signal.SIGKILL)

    def wait_for_nodes(self, timeout: float = 30) -> None:
        """Wait until the runtime counts exactly this cluster's nodes as alive."""
        expected, deadline = {node.node_id for node in self.list_all_nodes()}, time.monotonic() + timeout
        if not self.remaining_processes_alive():
            raise TimeoutError("A node has died without remove_node().")
        if not aliquot.is_initialized():
            return  # add_node has waited already.
        while (alive := {node["NodeID"] for node in aliquot.nodes() if node["Alive"]}) != expected:
            if time.monotonic() > deadline:
                raise TimeoutError(f"After {timeout} s, {len(alive)} nodes are alive, not {len(expected)}.")
            time.sleep(0.02)

    def list_all_nodes(self) -> list[Node]:
        """The nodes that were added and not removed, the head first."""
        return [*([self.head_node] if self.head_node else []), *self.worker_nodes]

    def remaining_processes_alive(self) -> bool:
        """Whether the agents of all those nodes are running."""
        return all(node.remaining_processes_alive() for node in self.list_all_nodes())

    def shutdown(self) -> None:
        """Stop every node, after leaving the runtime if `connect` joined it."""
        atexit.unregister(self.shutdown)
        if self.connected:
            self.connected = False
            aliquot.shutdown()
        address, nodes = self.address or self._killed_head, self.list_all_nodes()
        self.head_node, self.worker_nodes, self._killed_head = None, set(), ""
        for node in nodes:  # The head dismisses the others, all at once.
            node._end(signal.SIGINT)
        for found in local.find_started(address) if address else ():  # A killed head may have left its front.
            with suppress(OSError), local.connect(found) as sock:
                if (role := local.role_of(found)) and role.kind == "front" and (pid := local.peer_pid(sock)):
                    os.kill(pid, signal.SIGINT)
        shutil.rmtree(self._journal, ignore_errors=True)

    def _for_the_head(self, port: int, lease: float | None) -> dict[str, Any]:
        settings: dict[str, Any] = {"journal": self._journal, "port": port}
        if self._killed_head and not port:
            settings["port"] = split_address(self._killed_head)[1]
        if lease is not None and not SHORTEST_LEASE <= lease <= LONGEST_LEASE:
            raise ValueError(
                f"node_lease is {lease}, but must be from {SHORTEST_LEASE} to {LONGEST_LEASE} seconds."
            )
        return settings | ({} if lease is None else {"lease": lease})

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
