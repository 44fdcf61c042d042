"""Where aliquot keeps logs."""

import os


def state_folder() -> str:
    """It may not exist yet."""
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "aliquot")
