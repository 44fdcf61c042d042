"""Observe the cluster and the engine, and carry out what the reconciler decides."""

import logging
import secrets
import time
from collections.abc import Callable
from itertools import count
from typing import Any

from aliquot._wire import queries
from aliquot.autoscaler._config import Config
from aliquot.autoscaler._providers import Provider, ProviderError
from aliquot.autoscaler._reconciler import Action, Drain, Launch, Observation, Reconciler
from aliquot.autoscaler._state import read_demand, read_nodes

log = logging.getLogger("aliquot.autoscaler")


class Autoscaler:
    def __init__(self, config: Config, provider: Provider, ask: Callable[..., Any]) -> None:
        run = secrets.token_hex(2)
        names = (f"{run}{number}" for number in count())
        self._reconciler = Reconciler(config.node_types, config.idle_timeout_s, config.start_timeout_s, names)
        self._provider = provider
        self._ask = ask
        self._reasons: list[str] = []

    def tick(self) -> None:
        try:
            instances = self._provider.instances()
        except ProviderError as error:
            self._publish(
                {**self._reconciler.report, "launch": {}, "reasons": [f"Scaling is on hold: {error}"]}
            )
            return
        reply = self._ask(queries.Demand())
        actions = self._reconciler.step(
            Observation(time.monotonic(), read_nodes(reply), read_demand(reply), instances)
        )
        self._publish(self._reconciler.report)
        for action in actions:
            self._perform(action)

    def close(self) -> None:
        """Nodes that have joined stay, even if the head seems lost: it may restart, or only be out of this
        process's reach. The next autoscaler takes them over, and without a head they exit by themselves."""
        for name in self._reconciler.instance_ids(joined_too=not self._provider.outlives_autoscaler):
            self._terminate(name, "the autoscaler is stopping")

    def _perform(self, action: Action) -> None:
        if isinstance(action, Launch):
            self._launch(action)
        elif isinstance(action, Drain):
            if self._ask(queries.Drain(action.node_id)):
                log.info("Draining %s: it is idle.", action.instance_id)
        else:
            self._terminate(action.instance_id, action.why)

    def _launch(self, launch: Launch) -> None:
        for position, name in enumerate(launch.instance_ids):
            try:
                self._provider.launch(name, launch.node_type)
            except ProviderError as error:
                self._reconciler.refused(launch.instance_ids[position:], str(error), time.monotonic())
                return

    def _terminate(self, name: str, why: str) -> None:
        try:
            self._provider.terminate(name)
        except ProviderError as error:
            log.warning("Could not end %s: %s", name, error)
        else:
            log.info("Ended %s: %s.", name, why)

    def _publish(self, report: dict[str, Any]) -> None:
        for reason in report["reasons"]:
            if reason not in self._reasons:
                log.info("%s", reason)
        self._reasons = report["reasons"]
        self._ask(queries.ReportPlan(report))
