"""Puts the parts of the calling side's logic together, and routes the controller's messages to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aliquot._client.state.call_status import CallStatus
from aliquot._client.state.inputs import Inputs
from aliquot._client.state.lineage import Lineage
from aliquot._client.state.links import Links
from aliquot._client.state.ports import Ports
from aliquot._client.state.references import References
from aliquot._client.state.requests import Requests
from aliquot._client.state.routes import Routes
from aliquot._wire import messages
from aliquot._wire.payloads import Payload, failure
from aliquot._wire.specs import Identity


class CallingState:
    """It is changed only under `lock`. Methods named on_* handle messages, and are called with it held."""

    def __init__(self, ports: Ports, identity: Identity) -> None:
        self.identity, self.lock = identity, ports.lock
        self.send, self.post, self.defer = ports.send, ports.post, ports.defer
        self.requests = Requests(ports, self, identity.id_block)
        self.references = References(ports, self.requests, identity.client)
        self.links = Links(ports, self.references)
        self.routes = Routes(ports, self.requests, self.references, self.links, identity.node)
        self.inputs = Inputs(self.references, self.routes)
        self.lineage = self.links.lineage = Lineage(
            ports, self.requests, self.references, self.links, self.routes, self.inputs, identity.node
        )
        self.status = CallStatus(ports, self.routes, self.links, identity.client)
        self.handlers: dict[type, Callable[[Any], None]] = {
            messages.Answer: self.requests.on_answer,
            messages.Cancel: self.references.on_cancel,
            messages.Remake: self.lineage.on_remake,
            messages.Unneeded: self.lineage.on_unneeded,
            messages.Connected: self.links.on_connected,
            messages.HungUp: self.links.on_hung_up,
            messages.LeaseClosed: self.links.on_lease_closed,
            messages.WorkerGone: self.routes.on_worker_gone,
            messages.Leased: self.routes.on_leased,
            messages.LaneFailed: self.routes.on_lane_failed,
            messages.Recount: self.routes.on_recount,
            messages.ActorAt: self.routes.on_actor_at,
            messages.ActorDead: self.routes.on_actor_dead,
            messages.Inquiry: self.status.on_inquiry,
            messages.HeadFailed: lambda message: self.fail_everything(message.reason),
        }

    @property
    def failure(self) -> Payload:
        """Why the runtime is out of reach, or None while it is not."""
        return self.requests.failure

    def fail_calls(self, reason: str) -> None:
        """Fail every call, and every later one. Requests that were sent may still be answered."""
        if self.requests.failure is None:
            cause = self.requests.failure = failure("RaySystemError", reason)
            for lane in self.routes.lanes():
                lane.refuse(cause)
            self.links.fail_all(cause)

    def fail_everything(self, reason: str) -> None:
        self.fail_calls(reason)
        self.requests.fail_unanswered()
