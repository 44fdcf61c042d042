"""The agent that `init()` starts: a head with no TCP port, which ends with its driver.

The fork server is started before anything heavy is imported, so that the two boot side by side.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from aliquot._node.environment import WORKER_ENTRY, launch_for
from aliquot._node.launch import Launch, prestart


def main(fd: int, options: Mapping[str, Any], job: Mapping[str, Any], runtime_env: Mapping[str, Any]) -> None:
    driver = socket.socket(fileno=fd)
    driver.set_inheritable(False)
    launch = launch_for(SimpleNamespace(**job), runtime_env)  # type: ignore[arg-type]
    server = prestart(WORKER_ENTRY, launch)

    import uvloop

    uvloop.run(_serve(driver, options, launch, server))
    os._exit(0)  # The driver is waiting, and nothing here needs tearing down.


async def _serve(driver: socket.socket, options: Mapping[str, Any], launch: Launch, server: int) -> None:
    import asyncio
    import gc
    import signal
    from functools import partial

    from aliquot._node.agent import Agent
    from aliquot._node.head import Head
    from aliquot._node.peer import Peer
    from aliquot._node.resources import NodeOptions, survey
    from aliquot._wire import local, messages
    from aliquot._wire.payloads import failure

    head, settings = Head(), NodeOptions(**options)
    try:
        offer = survey(settings, "127.0.0.1", "", head=True)
        agent = Agent(offer, settings.spill_directory, partial(head.submit, offer.spec.id))
    except (ValueError, OSError) as error:
        refused = asyncio.Event()
        peer = Peer(driver.detach(), lambda join: None, refused.set)
        peer.send(messages.Answer(0, failure("ValueError", str(error))))
        await refused.wait()
        return
    agent.workers.supervisor.adopt(launch, server)
    head.add_node(offer.spec, agent.deliver)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, agent.finished.set)
    try:
        agent.add_driver(driver, local.peer_pid(driver) or 0, agent.finished.set)
    except ProcessLookupError:
        agent.finished.set()
    gc.freeze()
    await agent.run()
