"""An agent with a TCP port: a head that stays, a node that joins one, or a remote driver's own."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import uvloop

from aliquot._node.agent.agent import Agent
from aliquot._node.machine.resources import NodeOptions
from aliquot._node.start.joining import serve_node
from aliquot._node.start.plan import OnReady, Plan
from aliquot._node.start.web import WebOptions
from aliquot._wire import local
from aliquot._wire.specs import NodeSpec


async def serve(plan: Plan, on_ready: OnReady) -> str:
    """Run until stopped, and return why if that was not asked for. Bad settings raise before `on_ready`."""
    if plan.head:
        return await serve_node(plan, on_ready)
    from aliquot._node.start.leading import serve_head  # A node has no use for the controller.

    return await serve_head(plan, on_ready)


def serve_for_parent(options: Mapping[str, Any], web: Mapping[str, Any], **settings: Any) -> None:
    """A node of `cluster_utils.Cluster`: it reports in one line of JSON, and ends with its parent."""

    def report(agent: Agent, spec: NodeSpec) -> None:
        print(json.dumps(spec._asdict()), flush=True)

    plan = Plan(NodeOptions(**options), web=WebOptions(**web), owner=local.TEST_OWNER, **settings)
    if os.getppid() != plan.parent:
        return
    try:
        uvloop.run(serve(plan, report))
    except (ValueError, OSError) as error:
        print(json.dumps({"error": str(error)}))
