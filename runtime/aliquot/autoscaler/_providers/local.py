"""Agents as processes on this machine, for trying the autoscaler out."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from aliquot.autoscaler._document import Entry
from aliquot.autoscaler._providers import THIS_ALIQUOT, Provider, ProviderError, inheritable
from aliquot.autoscaler._state import Instance, NodeType

_FIRST_PRETEND_GPU = 100  # No real device has such an index, so none is granted by two nodes.


@dataclass
class _Agent:
    process: subprocess.Popen[bytes]
    gpus: list[str]
    told_to_end: bool = False


class LocalProvider(Provider):
    start_timeout_s = 60
    outlives_autoscaler = False

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        super().__init__(address, options)
        self._agents: dict[str, _Agent] = {}

    @classmethod
    def read_options(cls, section: Entry) -> dict[str, Any]:
        section.allow_only(("type", "gpus"))
        if section.get("gpus").value is None:
            return {"gpus": None}
        gpus: list[str] = []
        for entry in section.get("gpus").elements():
            gpu = entry.text() if isinstance(entry.value, str) else str(entry.count())
            if gpu in gpus:
                entry.fail(f"GPU {gpu} is listed twice, so two nodes could grant it. List it once.")
            gpus.append(gpu)
        return {"gpus": gpus}

    def launch(self, instance_id: str, node_type: NodeType) -> None:
        gpus = self._unused_gpus(node_type.whole("GPU"))
        try:
            process = subprocess.Popen(
                [*THIS_ALIQUOT, *self.agent_arguments(instance_id, node_type)],
                env={**inheritable(os.environ), "CUDA_VISIBLE_DEVICES": ",".join(gpus)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            raise ProviderError(f"a process could not be started: {error}") from None
        self._agents[instance_id] = _Agent(process, gpus)

    def instances(self) -> list[Instance]:
        instances = []
        for name, agent in list(self._agents.items()):
            status = agent.process.poll()
            if status is None:
                instances.append(Instance(name))
            elif agent.told_to_end:
                del self._agents[name]
            else:
                instances.append(Instance(name, ended=True, detail=f"exit status {status}"))
        return instances

    def terminate(self, instance_id: str) -> None:
        if agent := self._agents.get(instance_id):
            (agent.process.kill if agent.told_to_end else agent.process.terminate)()
            agent.told_to_end = True

    def _unused_gpus(self, wanted: int) -> list[str]:
        used = {gpu for agent in self._agents.values() if agent.process.poll() is None for gpu in agent.gpus}
        pool = map(str, count(_FIRST_PRETEND_GPU)) if self.options["gpus"] is None else self.options["gpus"]
        gpus = list(islice((gpu for gpu in pool if gpu not in used), wanted))
        if len(gpus) < wanted:
            raise ProviderError(f"a node needs {wanted} GPU(s), and provider.gpus has {len(gpus)} left.")
        return gpus
