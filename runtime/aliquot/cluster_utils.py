"""Several nodes on one machine, for tests. Each is a real agent, and they talk over TCP."""

from __future__ import annotations

import atexit
import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Any

import aliquot
from aliquot._api.lifecycle import node_options

_DEFAULTS: dict[str, Any] = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 150 << 20}
_RENAMED = {"_memory": "memory", "_temp_dir": "object_spilling_directory"}
_BOOT = (
    "import json, sys; sys.path.append(sys.argv[1]); "
    "from aliquot._node.start.networked import serve_for_parent; serve_for_parent(**json.loads(sys.argv[2]))"
)


class Node:
    """One agent of a `Cluster`."""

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

    def remaining_processes_alive(self) -> bool:
        return self._process.poll() is None

    def _end(self, gracefully: bool) -> None:
        (self._process.terminate if gracefully else self._process.kill)()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class Cluster:
    """The first node added is the head. Every node ends with this process, however it ends.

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
    ) -> None:
        if connect and not initialize_head:
            raise RuntimeError("There is no head to connect to yet. Pass initialize_head=True as well.")
        self.head_node: Node | None = None
        self.worker_nodes: set[Node] = set()
        self.connected = False
        given = os.environ.get("ALIQUOT_TOKEN") or os.environ.get("ALIQUOT_TOKEN_FILE")
        self._token = {} if given else {"ALIQUOT_TOKEN": secrets.token_hex(32)}
        if shutdown_at_exit:
            atexit.register(self.shutdown)
        if initialize_head:
            self.add_node(**(head_node_args or {}))
        if connect:
            self.connect()

    @property
    def address(self) -> str | None:
        return self.head_node.address if self.head_node else None

    gcs_address = address

    def connect(self, namespace: str | None = None) -> None:
        """Call `init` on this cluster."""
        if self.address is None:
            raise RuntimeError("The cluster has no head yet. Call add_node() first.")
        aliquot.init(address=self.address, namespace=namespace)
        self.connected = True

    def add_node(self, wait: bool = True, node_ip_address: str = "127.0.0.1", **offered: Any) -> Node:
        """Start a node, and return once it has joined, whatever `wait` says.

        It takes `num_cpus` (1), `num_gpus` (0), `memory`, `object_store_memory` (150 MiB),
        `object_spilling_directory`, `resources` and `labels`.
        """
        if not offered.get("include_dashboard"):
            offered.pop("include_dashboard", None)
        options = node_options(**_DEFAULTS | {_RENAMED.get(name, name): offered[name] for name in offered})
        settings = {"options": options, "head": self.address or "", "host": node_ip_address}
        node = Node(settings, os.environ | self._token)
        if self.head_node is None:
            self.head_node = node
        else:
            self.worker_nodes.add(node)
        return node

    def remove_node(self, node: Node, allow_graceful: bool = True) -> None:
        """Stop a node, or with `allow_graceful=False` kill it as a crash would."""
        if node is self.head_node:
            self.head_node = None
        elif node in self.worker_nodes:
            self.worker_nodes.remove(node)
        else:
            raise ValueError(f"{node!r} is not a node of this cluster. Pass what add_node returned, once.")
        node._end(allow_graceful)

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
        return [*([self.head_node] if self.head_node else []), *self.worker_nodes]

    def remaining_processes_alive(self) -> bool:
        return all(node.remaining_processes_alive() for node in self.list_all_nodes())

    def shutdown(self) -> None:
        """Stop every node, after leaving the runtime if `connect` joined it."""
        atexit.unregister(self.shutdown)
        if self.connected:
            self.connected = False
            aliquot.shutdown()
        for node in self.list_all_nodes():  # The head dismisses the others, all at once.
            self.remove_node(node)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
