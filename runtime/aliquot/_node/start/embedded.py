"""The agent that `init()` starts: a head with no TCP port unless it is asked for one, or a guest of a
remote head. Either ends with its driver.

The fork server is started before anything heavy is imported, so that the two boot side by side.
"""

from __future__ import annotations

import gc
import marshal
import os
import socket
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

from aliquot._interpreter import outlive_warning_signals
from aliquot._node.forking.environment import WORKER_ENTRY, first_launch
from aliquot._node.forking.launch import Launch, prestart, take_prestarted


def main(
    fd: int, options: Mapping[str, Any] | None, job: Mapping[str, Any], runtime_env: Mapping[str, Any]
) -> None:
    driver = socket.socket(fileno=fd)
    driver.set_inheritable(False)
    outlive_warning_signals()
    if options and "head" in options:
        _serve_as_guest(driver, options["head"])
    gc.disable()  # Starting makes many objects and no garbage.
    launch = first_launch(SimpleNamespace(**job), runtime_env)  # type: ignore[arg-type]
    server = prestart(WORKER_ENTRY, launch)

    import uvloop

    if options is None:
        options, launch, server = _await_init(launch, server)
    uvloop.run(_serve(driver, options, launch, server))
    os._exit(0)  # The driver is waiting, and nothing here needs tearing down.


def _await_init(guess: Launch, server: int) -> tuple[Mapping[str, Any], Launch, int]:
    """The driver has started this agent ahead of its `init`, which may never come."""
    try:
        _, options, job, runtime_env = marshal.load(sys.stdin.buffer)
    except EOFError:
        os._exit(0)  # The fork server ends with its socket.
    launch = first_launch(SimpleNamespace(**job), runtime_env)  # type: ignore[arg-type]
    if launch == guess:
        return options, launch, server
    if booting := take_prestarted(server):
        booting.process.kill()
        booting.process.wait()
        booting.control.close()
        os.close(booting.output)
    return options, launch, prestart(WORKER_ENTRY, launch)


async def _serve(driver: socket.socket, options: Mapping[str, Any], launch: Launch, server: int) -> None:
    import asyncio
    import signal
    from contextlib import nullcontext
    from functools import partial

    from aliquot._node.agent.agent import Agent
    from aliquot._node.cluster.head import Head
    from aliquot._node.machine.resources import NodeOptions, survey
    from aliquot._wire import local

    offered = dict(options)
    host, web = offered.pop("host", None) or "127.0.0.1", offered.pop("web", None)
    head, settings, ports = Head(), NodeOptions(**offered), None
    try:
        offer = survey(settings, host, "", head=True)
        if web:
            from aliquot._node.start.web import WebOptions, WebPorts
            from aliquot._wire.security import Security

            security = Security(web.pop("token"))
            ports = WebPorts(WebOptions(**web), security, host)
            offer = offer._replace(spec=ports.describe(offer.spec))
        agent = Agent(offer, settings.spill_directory, partial(head.submit, offer.spec.id))
    except (ValueError, OSError) as error:
        await _refuse(driver, error)
        return
    agent.workers.supervisor.adopt(launch, server)
    head.add_node(offer.spec, agent.deliver)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, agent.finished.set)
    try:
        agent.add_driver(driver, local.peer_pid(driver) or 0, agent.finished.set)
    except ProcessLookupError:
        agent.finished.set()
    gc.freeze()
    gc.enable()
    with ports.serving(agent.address, offer.spec.id) if ports else nullcontext():
        await agent.run()


def _serve_as_guest(driver: socket.socket, head: str) -> NoReturn:
    import uvloop

    from aliquot._node.machine.resources import NodeOptions
    from aliquot._node.start.networked import serve
    from aliquot._node.start.plan import Plan
    from aliquot._wire import local

    async def run() -> None:
        plan, pid = Plan(NodeOptions(num_gpus=0), head, guest=True), local.peer_pid(driver) or 0
        try:
            if trouble := await serve(
                plan, lambda agent, _: agent.add_driver(driver, pid, agent.finished.set)
            ):
                print(f"aliquot: this program left the cluster at {head}: {trouble}.", file=sys.stderr)
        except (ValueError, OSError) as error:
            await _refuse(driver, error)
        os._exit(0)

    uvloop.run(run())
    raise AssertionError("unreachable")


async def _refuse(driver: socket.socket, error: Exception) -> None:
    import asyncio

    from aliquot._node.agent.peer import Peer
    from aliquot._wire import messages
    from aliquot._wire.payloads import failure

    refused = asyncio.Event()
    peer = Peer(driver.detach(), lambda join: None, refused.set)
    kind = "ConnectionError" if isinstance(error, ConnectionError) else "ValueError"
    peer.send(messages.Answer(0, failure(kind, str(error))))
    await refused.wait()
