"""Learns which slow modules each actor class imports, so that its later actors are born with them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from aliquot._node.code.setups import Setup
from aliquot._node.forking.environment import with_preloads
from aliquot._node.forking.launch import Launch
from aliquot._runtime_env.preloads import AUTOMATIC, read_at_import
from aliquot._wire import messages

_SWITCH = "ALIQUOT_AUTO_PRELOAD"
_MOST_CLASSES = 1000


class Preloads:
    def __init__(self) -> None:
        self._actors: dict[int, tuple[messages.StartWorker, Setup, Mapping[str, str | None]]] = {}
        self._learnt: dict[tuple[int, int], tuple[dict[str, Any], set[str]]] = {}  # By job and class.

    def launch_for(self, worker: messages.StartWorker, setup: Setup, env: Mapping[str, str | None]) -> Launch:
        """`env` is what the worker adds to its fork server's variables."""
        if not worker.is_actor:  # A task's worker may be given any function.
            return setup.launch
        self._actors[worker.worker] = worker, setup, env
        learnt = self._learnt.get((worker.job, worker.class_digest))
        if learnt is None or learnt[0] != _code_of(setup):
            return setup.launch
        if setup.variables.get(_SWITCH, dict(setup.launch.env).get(_SWITCH, "")).lower() in ("0", "false"):
            return setup.launch
        return with_preloads(setup.launch, sorted(learnt[1]), setup.variables)

    def on_imported(self, client: int, message: messages.Imported) -> None:
        if client not in self._actors or message.module not in AUTOMATIC:
            return
        worker, setup, env = self._actors[client]
        given = {**dict(setup.launch.env), **env}.items()
        expected = {name: value for name, value in given if read_at_import(name, [message.module])}
        if message.variables != {name: value for name, value in expected.items() if value is not None}:
            return  # The actor set one first, which only its own import can honour.
        key, code = (worker.job, worker.class_digest), _code_of(setup)
        earlier_code, modules = self._learnt.pop(key, (code, set()))
        self._learnt[key] = code, {message.module, *(modules if earlier_code == code else ())}
        if len(self._learnt) > _MOST_CLASSES:
            del self._learnt[next(iter(self._learnt))]

    def forget(self, worker: int) -> None:
        self._actors.pop(worker, None)


def _code_of(setup: Setup) -> dict[str, Any]:
    """Its packages, folders and hooks. Variables may differ among a class's actors, as ranks do."""
    return {key: value for key, value in setup.env.items() if key != "env_vars"}
