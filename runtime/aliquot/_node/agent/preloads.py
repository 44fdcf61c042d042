"""Learns which slow modules each actor class imports, so that its later actors are born with them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from aliquot._node.code.setups import Setup
from aliquot._node.forking.environment import with_preloads
from aliquot._node.forking.launch import Launch
from aliquot._runtime_env.preloads import AUTOMATIC, UNASKED_VARIABLE, read_at_import
from aliquot._wire import messages

_SWITCH = "ALIQUOT_AUTO_PRELOAD"
_MOST_CLASSES = 1000


class Preloads:
    def __init__(self) -> None:
        self._actors: dict[int, tuple[messages.StartWorker, Setup, Mapping[str, str | None]]] = {}
        # By job and class. None in place of the modules if one of its actors must import for itself.
        self._learnt: dict[tuple[int, int], tuple[dict[str, Any], set[str] | None]] = {}

    def launch_for(self, worker: messages.StartWorker, setup: Setup, env: Mapping[str, str | None]) -> Launch:
        """`env` is what the worker adds to its fork server's variables."""
        if not worker.is_actor:  # A task's worker may be given any function.
            return setup.launch
        self._actors[worker.worker] = worker, setup, env
        code, modules = self._learnt.get((worker.job, worker.class_digest), (None, None))
        if not modules or code != _code_of(setup):
            return setup.launch
        if setup.variables.get(_SWITCH, dict(setup.launch.env).get(_SWITCH, "")).lower() in ("0", "false"):
            return setup.launch
        launch = with_preloads(setup.launch, sorted(modules), setup.variables)
        return launch._replace(env=(*launch.env, (UNASKED_VARIABLE, " ".join(sorted(modules)))))

    def on_imported(self, client: int, message: messages.Imported) -> None:
        if client not in self._actors or message.module not in AUTOMATIC:
            return
        worker, setup, env = self._actors[client]
        given = {**dict(setup.launch.env), **env}.items()
        expected = {name: value for name, value in given if read_at_import(name, [message.module])}
        # Otherwise the actor set one first, which only its own import can honour.
        is_safe = message.variables == {name: value for name, value in expected.items() if value is not None}
        key, code = (worker.job, worker.class_digest), _code_of(setup)
        earlier_code, modules = self._learnt.pop(key, (code, set()))
        if earlier_code != code:
            modules = set()
        self._learnt[key] = code, {message.module, *modules} if is_safe and modules is not None else None
        if len(self._learnt) > _MOST_CLASSES:
            del self._learnt[next(iter(self._learnt))]

    def forget(self, worker: int) -> None:
        self._actors.pop(worker, None)


def _code_of(setup: Setup) -> dict[str, Any]:
    """Its packages, folders and hooks. Variables may differ among a class's actors, as ranks do."""
    return {key: value for key, value in setup.env.items() if key != "env_vars"}
