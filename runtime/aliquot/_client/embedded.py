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
    def __init__(self, options: Mapping[str, Any], job: JobSpec) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), "aliquot-agent"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver alone.
            )
        package_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        assert self._process.stdin is not None
        with self._process.stdin as stdin:
            paths = [package_root, *job.sys_path]
            stdin.write(marshal.dumps((paths, dict(options), job._asdict(), decode_message(job.runtime_env))))

    def wait(self) -> None:
        """Call after closing the socket, which is the agent's cue."""
        try:
            self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
