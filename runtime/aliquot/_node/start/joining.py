"""A node's life: it joins a head, and if it loses its lease it ends its workers and joins again."""

from __future__ import annotations

import asyncio
import gc
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

import uvloop

from aliquot._interpreter import command_for
from aliquot._node.agent.agent import Agent
from aliquot._node.agent.peer import Peer
from aliquot._node.cluster import heartbeat
from aliquot._node.cluster.departure import Departure
from aliquot._node.cluster.uplink import Uplink
from aliquot._node.machine.resources import survey
from aliquot._node.start.logs import log_to_file
from aliquot._node.start.plan import OnReady, Plan, end_with, is_loopback, listen, route_to, stop_on_signals
from aliquot._node.start.web import WebPorts
from aliquot._wire import local, messages
from aliquot._wire.addresses import join_address, resolve, split_address
from aliquot._wire.network import VersionMismatchError, dial
from aliquot._wire.payloads import failure
from aliquot._wire.security import Security
from aliquot._wire.specs import NodeSpec
from aliquot.exceptions import AuthenticationError

REJOIN_SECONDS = 600.0  # After that, the machine is better given back to whatever started the agent.
_RETRY_SECONDS = 0.5
_HANDLED = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2


async def serve_node(plan: Plan, on_ready: OnReady) -> str:
    """Return when stopped. A guest or a front also returns when it loses its lease, and says why."""
    head, departure = _as_the_head_puts_it(plan.head), Departure()
    head_host, head_port = split_address(head)
    head_ip = resolve(head_host)[0]
    facing = route_to(head_ip)
    neighbours, host, address = listen(plan.host or facing, plan.port, create_token=False, facing=facing)
    if is_loopback(host) and not is_loopback(head_ip):
        raise ValueError(
            f"No other machine can reach {host}. Leave --host out, or give this machine's address."
        )
    offer = survey(plan.options, host, address, head=plan.front is not None)
    if plan.guest:
        offer = offer._replace(spec=offer.spec._replace(amounts={}, guest=True))
    ports = WebPorts(plan.web, neighbours.security, host)
    offer = offer._replace(spec=ports.describe(offer.spec)._replace(**plan.front or {}))
    uplink = Uplink(head, neighbours.security)  # By its name, which the next head may bring to another IP.
    kind = "guest" if plan.guest else "front" if offer.spec.head else "node"
    agent = Agent(
        offer, plan.options.spill_directory, uplink.send, plan.role(kind, join_address(head_ip, head_port))
    )
    neighbours.serve(agent, uplink.dial, lambda: uplink.lease)
    departure.begin_when_drained(agent)
    await uplink.join(agent, plan.replaces)
    stop_on_signals(lambda: departure.stop_at_once(agent))
    if kind == "node":
        departure.begin_at_sigterm(agent)
    if plan.parent:
        end_with(plan.parent)
    gc.freeze()
    on_ready(agent, offer.spec)
    with ports.serving(agent.address, offer.spec.id):
        await agent.run()
    await uplink.leave()  # The port stays open to the end: the head takes a closed one for a dead agent.
    if uplink.trouble and kind == "node" and not departure.has_begun:
        _say(f"this node has ended its workers, and will join {plan.head} again: {uplink.trouble}.")
        _begin_again(plan._replace(replaces=offer.spec.id, rejoins_until=heartbeat.now() + REJOIN_SECONDS))
    return uplink.trouble


def main() -> None:
    """A front, or a node that joins again. Its plan is on stdin."""
    plan: Plan = pickle.load(sys.stdin.buffer)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    def on_ready(agent: Agent, spec: NodeSpec) -> None:
        if plan.replaces:
            _say(f"this node has joined the cluster at {plan.head} again.")
        elif (
            plan.owner != local.TEST_OWNER
        ):  # Whoever reads the head's stderr must not wait for this process.
            log_to_file(plan.web.log_folder)

    async def serve_and_exit() -> None:
        try:
            trouble = await (_rejoin if plan.replaces else serve_node)(plan, on_ready)
        except (ValueError, OSError) as error:
            trouble = str(error)
        if trouble:
            print(
                f"Error: this node left the cluster at {plan.head}: {trouble.rstrip('.')}.", file=sys.stderr
            )
        os._exit(bool(trouble))  # Not waiting for threads that are busy with the disk.

    uvloop.run(serve_and_exit())


async def _rejoin(plan: Plan, on_ready: OnReady) -> str:
    stopped = asyncio.Event()
    stop_on_signals(stopped.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)
    if plan.parent:
        end_with(plan.parent)
    waiting = asyncio.create_task(_wait_for_head(plan))
    await asyncio.wait([waiting, asyncio.create_task(stopped.wait())], return_when=asyncio.FIRST_COMPLETED)
    if stopped.is_set():
        return ""
    if not waiting.result():
        return f"no head has been there for {REJOIN_SECONDS / 60:g} minutes"
    try:
        return await serve_node(plan, on_ready)
    except ConnectionError as error:
        if heartbeat.now() >= plan.rejoins_until:
            raise
        _say(f"this node could not join again, and will keep trying. {error}")
        await asyncio.sleep(heartbeat.PATIENCE)
        if not stopped.is_set():
            _begin_again(plan)
        return ""


async def _wait_for_head(plan: Plan) -> bool:
    """Meanwhile `aliquot stop` must find this process, and a driver must not take its GPUs for free."""
    loop, security = asyncio.get_running_loop(), Security.from_environment()
    listener, _ = local.listen(plan.role("node", plan.head))
    loop.add_reader(listener.fileno(), _turn_away, listener, plan.head)
    try:
        while heartbeat.now() < plan.rejoins_until:
            try:
                (await dial(plan.head, security, {"purpose": "probe"})).close()
            except (AuthenticationError, VersionMismatchError):
                raise
            except ConnectionError:
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                return True
        return False
    finally:
        loop.remove_reader(listener.fileno())
        listener.close()


def _turn_away(listener: socket.socket, head: str) -> None:
    text = (
        f"This machine's node has lost its head at {head}, and waits for it. Start the head again, or end "
        f"the node with `aliquot stop`."
    )
    with suppress(OSError):
        peer = Peer(listener.accept()[0].detach(), lambda join: None, lambda: None)
        peer.send(messages.Answer(0, failure("ConnectionError", text)))


def _begin_again(plan: Plan) -> NoReturn:
    """`exec` keeps the pid, which an engine watches, and nothing else of the old node."""
    command = command_for(__name__, "aliquot-agent")
    os.dup2(plan.as_file(), 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)  # Until the new interpreter has handlers for them.
    os.execv(command[0], command)


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"aliquot: {text}", file=sys.stderr, flush=True)


def _as_the_head_puts_it(address: str) -> str:
    """A node that joined a head on every interface by way of loopback would be out of the others' reach."""
    roles = map(local.role_of, local.find_started(address))
    return next((role.head for role in roles if role and role.kind == "head"), address)
