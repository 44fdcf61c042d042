"""A head's life: it opens its journal, carries on where the last head stopped, and leads until it ends.

A head's own agent ends with it, and so do the drivers and workers that use that agent. So a head that was
given a journal, or that offers no CPU and no GPU, leaves its machine's node to a second process, the *front*,
which outlives it as any node does. The head's own agent is then a guest, for `stop` and the HTTP server.
"""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import socket
import subprocess
import zlib
from contextlib import suppress
from pathlib import Path

from aliquot._folders import state_folder
from aliquot._interpreter import command_for
from aliquot._node.agent.agent import Agent
from aliquot._node.cluster import journal as journals
from aliquot._node.cluster.journal import Journal
from aliquot._node.cluster.members import KEEPER_SECONDS, Member, Members
from aliquot._node.cluster.reporter import Reporter
from aliquot._node.cluster.restartable_head import RestartableHead
from aliquot._node.code.saved_files import SavedFiles
from aliquot._node.code.shipping import CodeCache
from aliquot._node.code.snapshots import Archives
from aliquot._node.machine.resources import Offer, survey
from aliquot._node.start import joining
from aliquot._node.start.plan import OnReady, Plan, end_with, listen, stop_on_signals
from aliquot._node.start.web import WebOptions, WebPorts
from aliquot._wire import local
from aliquot._wire.specs import NodeSpec

_LOOK_SECONDS = 0.2

log = logging.getLogger("aliquot")


async def serve_head(plan: Plan, on_ready: OnReady) -> str:
    """Return when stopped, or with the reason if the head has failed."""
    neighbours, host, address = listen(plan.host or "127.0.0.1", plan.port, create_token=True)
    offer = survey(plan.options, host, address, head=True)
    ports = WebPorts(plan.web, neighbours.security, host)
    spec = ports.describe(offer.spec)
    expects_restarts = bool(plan.journal) and plan.owner != local.TEST_OWNER
    has_front = expects_restarts or not (spec.amounts.get("CPU") or spec.amounts.get("GPU"))
    offer = _as_guest(offer, spec) if has_front else offer._replace(spec=spec)
    journal = _open_journal(plan, address)
    _record_address(journal, address)
    last_own = journal.rows["head"].get("node")
    head = RestartableHead(journal)

    reporter = Reporter(lambda client, message: agent.deliver(client, message))
    reporter.send = lambda client, message, serial: head.submit(offer.spec.id, client, message)
    agent = Agent(offer, plan.options.spill_directory, reporter.from_node, plan.role("head", address))
    neighbours.serve(agent, lambda hello: neighbours.dial(address, hello), lambda: plan.lease)
    snapshots, modules = (
        SavedFiles(journal.folder and journal.folder / "journal-code" / name)
        for name in ("snapshots", "modules")
    )
    archives = agent.workers.setups.archives = Archives(snapshots)
    code = CodeCache(head.controller.state, neighbours.dial, archives, modules)
    members = Members(head, neighbours, code, plan.lease)
    head.on_stop += members.pulses.stop_renewing, agent.finished.set
    agent.spawn(head.keep_journal())
    await _outlive(members.nodes.get(last_own or ""))
    journal.write({("head", "node"): spec.id})
    head.add_node(offer.spec, reporter.from_head)
    if has_front:
        front = _Front(plan, spec, members)
        spec = spec._replace(id=await front.start())
        agent.spawn(front.replace_when_lost(agent.finished))

    stop_on_signals(agent.finished.set)
    if expects_restarts:  # An engine sends it before it starts the next head.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, head.stop)
    if plan.parent:
        end_with(plan.parent)
    gc.freeze()
    on_ready(agent, spec)
    running = asyncio.create_task(agent.run())
    with ports.serving(agent.address, spec.id, journal.epoch.cluster):
        await agent.finished.wait()
    if not head.has_stopped:
        journal.discard()
        await members.dismiss_all()
    neighbours.listener.close()
    await running
    return head.failure


def _as_guest(offer: Offer, spec: NodeSpec) -> Offer:
    """The machine's resources, and the watch over its GPUs, are the front's."""
    spec = spec._replace(amounts={}, devices=(), head=False, guest=True)
    return offer._replace(spec=spec, inventory=offer.inventory._replace(devices=()))


def _record_address(journal: Journal, address: str) -> None:
    """The last head's front would never find a head at another address, and its workers have our GPUs."""
    last = journal.rows["head"].get("address", address)
    roles = filter(None, map(local.role_of, local.find_all()))
    if last != address and any(role.kind == "front" and role.head == last for role in roles):
        raise ValueError(
            f"The last head with this journal was at {last}, and its node still runs on this machine. Give "
            f"that --host and --port, or end the node with `aliquot stop --address {last}`."
        )
    journal.write({("head", "address"): address})


async def _outlive(last_own: Member | None) -> None:
    """The journal's lock shows that the last head on this machine is dead. Its workers may have our GPUs."""
    if last_own is not None and (last_own.spec.guest or last_own.spec.hostname == socket.gethostname()):
        await asyncio.sleep(0 if last_own.spec.guest else KEEPER_SECONDS)
        last_own.lose("it ended with the last head")


def _open_journal(plan: Plan, address: str) -> Journal:
    if plan.journal:
        return Journal(plan.journal, plan.lease)
    if not plan.port:  # The next head would get another, where no node would find it.
        return Journal(None, plan.lease)
    # A home folder may serve several machines, and a machine several networks.
    whose = f"{plan.host} {os.readlink('/proc/self/ns/net')} {os.environ.get('ALIQUOT_SCOPE', '')}"
    name = f"{socket.gethostname()}-{plan.port}-{zlib.crc32(os.fsencode(whose)):08x}"
    folder = Path(state_folder(), "journals", name)
    with suppress(OSError):
        for other in folder.parent.iterdir():  # With no node left to report, nobody expects the old cluster.
            if journals.age_of(other) > (plan.lease if other == folder else 86_400):
                journals.remove(other)
    try:
        return Journal(str(folder), plan.lease)
    except ValueError as error:
        log.warning("Warning: this cluster will not outlive its head. %s", error)
        return Journal(None, plan.lease)


def _offered(spec: NodeSpec) -> object:
    return spec.amounts, spec.labels | {"ray.io/node-id": ""}, spec.name


class _Front:
    def __init__(self, plan: Plan, spec: NodeSpec, members: Members) -> None:
        self._members, self._spec = members, spec
        self._plan = Plan(
            plan.options,
            spec.address,
            plan.host or "127.0.0.1",
            web=WebOptions(log_folder=plan.web.log_folder),
            owner=plan.owner,
            parent=plan.parent,
            front={"dashboard_url": spec.dashboard_url, "metrics_port": spec.metrics_port},
        )
        self._process: subprocess.Popen[bytes] | None = None

    async def start(self) -> str:
        """Return the front's id once it serves. The last head's is kept, if it is still running."""
        roles = map(local.role_of, local.find_started(self._spec.address))
        if (last := self._member()) and not any(role and role.kind == "front" for role in roles):
            await asyncio.sleep(KEEPER_SECONDS)
            last.lose("it ended with the last head")
        while (member := self._member()) is None or not member.is_serving:
            if member is None and self._process is None:
                self._spawn()
            elif self._process is not None and self._process.poll() is not None:
                self._process = None
                raise ValueError("The node of the head's own machine could not start. Its error is above.")
            self._members.changed.clear()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._members.changed.wait(), _LOOK_SECONDS)
        if self._process is None and _offered(member.spec) != _offered(self._spec):
            log.warning(
                "Warning: this machine's node outlived the last head, and keeps its resources, labels and "
                "name. To change those, run `aliquot stop` and start the head again."
            )
        return member.spec.id

    async def replace_when_lost(self, finished: asyncio.Event) -> None:
        while True:
            await asyncio.sleep(KEEPER_SECONDS)
            if self._process is not None and self._process.poll() is not None:
                self._process = None
            elif self._process is None and self._member() is None and not finished.is_set():
                self._spawn()

    def _member(self) -> Member | None:
        here = (each for each in self._members.nodes.values() if each.spec.hostname == self._spec.hostname)
        return next((member for member in here if member.spec.head), None)

    def _spawn(self) -> None:
        with open(self._plan.as_file(), "rb") as plan:
            command = command_for(joining.__name__, "aliquot-agent")
            self._process = subprocess.Popen(
                command, stdin=plan, stdout=subprocess.DEVNULL, start_new_session=True
            )
