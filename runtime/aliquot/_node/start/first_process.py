"""In a container, the command is process 1. The kernel shields that from every kill inside the container,
and gives it every orphan, such as those of `kubectl exec`, to reap. So the agent runs as its child."""

import os
import signal
from typing import NoReturn

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = {signal.SIGCHLD, *_PASSED_ON}


def go_on_as_child_if_first() -> None:
    """Call before any thread or loop exists. Process 1 stays behind, and ends when its child does."""
    if os.getpid() != 1:
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    if child := os.fork():
        _act_as_init(child)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _act_as_init(child: int) -> NoReturn:
    """When this exits, the kernel kills all that is left in the container."""
    while True:
        if (number := signal.sigwait(_AWAITED)) != signal.SIGCHLD:
            os.kill(child, number)
            continue
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # Orphans come here too.
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                os._exit(code if code >= 0 else 128 - code)
