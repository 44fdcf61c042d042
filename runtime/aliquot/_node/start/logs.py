"""Where an agent writes once nobody is reading its output."""

import os

from aliquot._folders import state_folder


def log_to_file(folder: str | None) -> None:
    """From now on, this process's stdout and stderr go to the agents' log."""
    folder = folder or state_folder()
    try:
        os.makedirs(folder, exist_ok=True)
        log = os.open(os.path.join(folder, "agents.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:
        log = os.open(os.devnull, os.O_WRONLY)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
