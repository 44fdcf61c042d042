"""Starts an agent that ends with this driver."""

import marshal
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from aliquot._core import decode_message
from aliquot._wire.specs import JobSpec

EXIT_SECONDS = 10.0

# The driver's paths go last, and the working directory not at all, so that a program's own
# modules cannot stand in for the standard library's.
_BOOT = (
    "import marshal, sys; paths, *settings = marshal.load(sys.stdin.buffer); "
    "sys.path[:] = [path for path in sys.path if path] + paths; "
    "from aliquot._node.start.embedded import main; main(int(sys.argv[1]), *settings)"
)


class EmbeddedAgent:
    def __init__(self, options: Mapping[str, Any] | None, job: JobSpec) -> None:
        """Without `options`, `job` is a guess. The agent starts a fork server for it, and awaits `tell`."""
        self.socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), "aliquot-agent"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=job.environ if options is None else None,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver alone.
            )
        assert self._process.stdin is not None
        self._stdin = self._process.stdin
        self.tell(options, job)

    def tell(self, options: Mapping[str, Any] | None, job: JobSpec) -> None:
        package_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        settings = None if options is None else dict(options), job._asdict(), decode_message(job.runtime_env)
        self._stdin.write(marshal.dumps(([package_root, *job.sys_path], *settings)))
        self._stdin.flush()
        if options is not None:
            self._stdin.close()

    def is_running(self) -> bool:
        return self._process.poll() is None

    def hang_up(self) -> None:
        self._stdin.close()
        self.socket.close()

    def wait(self) -> None:
        """Call after closing the socket, which is the agent's cue."""
        try:
            self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
