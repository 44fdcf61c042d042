"""Agents as actors of a Ray cluster. Each actor holds whole GPUs, which aliquot then divides."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from aliquot._wire.security import Security
from aliquot.autoscaler._document import Entry
from aliquot.autoscaler._providers import Provider, ProviderError
from aliquot.autoscaler._state import Instance, NodeType

_ACTOR_OPTIONS = ("resources", "accelerator_type", "label_selector", "runtime_env")


class RayProvider(Provider):
    node_type_keys = ("actor",)

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        super().__init__(address, options)
        try:
            import ray
        except ImportError:
            raise ProviderError(
                "Ray is not installed here. Install the version that its cluster runs."
            ) from None
        self._ray: Any = ray
        self._token = Security.from_environment().token
        with _as_provider_error():
            self._ray.init(address=options["address"], namespace=self.cluster)
        self._holder = self._ray.remote(_holder_class())

    @classmethod
    def read_options(cls, section: Entry) -> dict[str, Any]:
        section.allow_only(("type", "address", "command"))
        command = section.get("command")
        return {
            "address": section.get("address", "auto").text(),
            "command": None if command.value is None else command.command(),
        }

    @classmethod
    def read_node_type(cls, section: Entry) -> dict[str, Any]:
        actor = section.get("actor", {})
        actor.allow_only(_ACTOR_OPTIONS)
        return {"actor": actor.value}

    def launch(self, instance_id: str, node_type: NodeType) -> None:
        with _as_provider_error():
            self._holder.options(
                name=instance_id,
                lifetime="detached",
                num_cpus=node_type.whole("CPU"),
                num_gpus=node_type.whole("GPU"),
                memory=node_type.memory_bytes or None,
                **node_type.options["actor"],
            ).remote(self.options["command"], self.agent_arguments(instance_id, node_type), self._token)

    def instances(self) -> list[Instance]:
        with _as_provider_error():
            return [Instance(name) for name in self._ray.util.list_named_actors()]

    def terminate(self, instance_id: str) -> None:
        with _as_provider_error(), suppress(ValueError):  # No such actor.
            self._ray.kill(self._ray.get_actor(instance_id))


@contextmanager
def _as_provider_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray's errors have no common base.
        raise ProviderError(f"Ray says: {error}") from None


def _holder_class() -> type:
    """Made in a function, so that it travels by value: Ray's own workers need not have aliquot."""

    class AliquotAgent:
        def __init__(self, command: list[str] | None, arguments: list[str], token: str) -> None:
            import ctypes
            import signal
            import subprocess
            import sys
            import threading

            import ray

            # Ray has set the list of devices. Its other settings are for its own workers.
            inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "OMP_NUM_THREADS"))}
            prctl, set_death_signal = ctypes.CDLL(None).prctl, 1
            agent = subprocess.Popen(
                [*(command or [sys.executable, "-m", "aliquot"]), *arguments],
                env={**inherited, "ALIQUOT_TOKEN": token},
                stdin=subprocess.DEVNULL,
                preexec_fn=lambda: prctl(set_death_signal, signal.SIGKILL),  # It must not outlast our GPUs.
            )
            actor = ray.get_runtime_context().current_actor

            def end_with_the_agent() -> None:
                agent.wait()
                ray.kill(actor)

            threading.Thread(target=end_with_the_agent, daemon=True).start()

    return AliquotAgent
