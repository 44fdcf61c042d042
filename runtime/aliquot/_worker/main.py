"""Where a worker starts. The fork server imports this once, so every worker is born with it loaded."""

import _signal  # Without the enums of `signal`, whose pages each worker would have to copy.
import atexit
import os
import sys
import traceback
from typing import Any

from aliquot import _ray, _runtime_env
from aliquot._api import load_all  # noqa: F401  Or each worker that uses the API would import it anew.
from aliquot._client import current
from aliquot._client.client import Client
from aliquot._core import Board, Channel, decode_message
from aliquot._wire import messages
from aliquot._wire.payloads import failure
from aliquot._wire.specs import Identity
from aliquot._worker.actor_host import ActorHost
from aliquot._worker.frameworks import hooks, preloading
from aliquot._worker.task_host import TaskHost
from aliquot._worker.worker import Worker

EXIT_HOOK_SECONDS = 10

os.environ.setdefault("PYTHONBREAKPOINT", "aliquot.util.pdb.set_trace")
preloading.watch()


def main(payload: bytes, fds: list[int]) -> None:
    control, arena, board = fds
    fields, is_actor, runtime_env = decode_message(payload)
    client = Client(Identity(*fields), arena)
    worker: Worker = (ActorHost if is_actor else TaskHost)(client, Board(board))
    os.close(board)
    current.install(client)
    current.worker = client.waiting.host = worker
    client.start(Channel(control), [])
    client.post(messages.Started(os.getpid()))
    try:
        if _prepare(worker, runtime_env):
            worker.serve()
    finally:
        if current.worker is worker:  # Not in a child that user code forked, and let return.
            worker.flush_before_exit()
    # A hook that never returns, as when multiprocessing joins a child, must not keep this worker's GPU.
    _signal.signal(_signal.SIGALRM, _signal.SIG_DFL)
    _signal.alarm(EXIT_HOOK_SECONDS)
    atexit._run_exitfuncs()


def _prepare(worker: Worker, runtime_env: dict[str, Any]) -> bool:
    try:
        _runtime_env.activate(runtime_env)
        _ray.follow_driver()
        worker.title_prefix = "ray::" if _ray.PACKAGE_FOLDER in sys.path else "aliquot::"
        if "ALIQUOT_LOGGING_CONFIG" in os.environ:
            from aliquot._api import logging_config  # Most jobs have none.

            logging_config.follow_driver()
        hooks.install(worker.client.identity, runtime_env)
        preloading.check_first_imports()
        _runtime_env.run_hooks(runtime_env)
    except Exception:
        text = f"The worker's runtime_env could not be set up:\n{traceback.format_exc()}"
        worker.client.send(messages.Ending(failure("RuntimeEnvSetupError", text)))
        return False
    return True
