"""An agent, on uvloop, for tests to kill. It starts two trees and prints what they print."""

import asyncio
import sys

import uvloop

from aliquot._node.processes.supervisor import Supervisor
from tests.node.harness import ENTRY, launch


async def main():
    supervisor = Supervisor(ENTRY, lambda worker, pid, stream, lines: print(*lines, flush=True), print)
    how = launch(sys.argv[1:] or [sys.executable])
    for worker in (1, 2):
        supervisor.spawn(worker, how, {}, None, b"grow_tree(); linger()", [])
    await asyncio.Event().wait()


uvloop.run(main())
