"""Helpers for tests that use real processes."""

import os
import subprocess
import sys
import textwrap
import time

import psutil

SMALL_STORE = 300_000_000


def eventually(condition, seconds=20):
    """Return the first true value of `condition()`, for what another process does in its own time."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.005)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Gate:
    """A file that one process waits for and another makes: holds a call open without a timed sleep."""

    def __init__(self, path):
        self.path = str(path)

    def open(self):
        with open(self.path, "w"):
            pass

    def is_open(self):
        return os.path.exists(self.path)

    def wait(self):
        eventually(self.is_open, 60)


def run_script(folder, source, *launcher, env=None, timeout=60):
    """Run a program in a new interpreter, as in `python [launcher ...] script.py`."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    return subprocess.run(
        [sys.executable, *launcher, str(script)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **(env or {})},
        check=False,
    )
