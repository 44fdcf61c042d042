"""Reads the stacks of a worker that cannot answer for itself, with py-spy. The worker is not paused."""

import json
import os
import shutil
import subprocess
import sys
from typing import Any

PATIENCE_SECONDS = 1.5

_SILENT = "Its process does not answer: it is stopped, or in a long call that holds the GIL."


def read_from_outside(pid: int) -> list[Any] | str:
    """Each thread's name and frames, as `_observe.stacks` has them, or else why not. It blocks."""
    program = shutil.which("py-spy", path=os.path.dirname(sys.executable)) or shutil.which("py-spy")
    if program is None:
        return f"{_SILENT} To read its stack from outside, run `pip install py-spy` on its node."
    command = [program, "dump", "--json", "--nonblocking", "--full-filenames", "--pid", str(pid)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=PATIENCE_SECONDS, check=True)
    except subprocess.CalledProcessError as error:
        return f"{_SILENT} py-spy could not read it: {error.stderr.decode(errors='replace').strip()}"
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{_SILENT} py-spy could not read it: {error}"
    return [
        (
            thread["thread_name"] or f"Thread {thread['thread_id']}",
            [(frame["filename"], frame["line"], frame["name"], None) for frame in reversed(thread["frames"])],
        )
        for thread in json.loads(done.stdout)
    ]
