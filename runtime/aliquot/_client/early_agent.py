"""An agent that is started before `init`, so that its fork server imports while the driver does.

It stands in for the one that `init` would start only if it has inherited all that that one would.
"""

import atexit
import os
from collections.abc import Mapping
from typing import Any

from aliquot._client.embedded import EmbeddedAgent
from aliquot._wire.specs import JobSpec

_waiting: list[tuple[EmbeddedAgent, object]] = []  # At most one, with what it inherited.


def start(guess: JobSpec) -> None:
    if not _waiting:
        inherited = _heritage(guess)
        _waiting.append((EmbeddedAgent(None, guess), inherited))


def take(options: Mapping[str, Any], job: JobSpec) -> EmbeddedAgent | None:
    if _waiting and _waiting[0][1] == _heritage(job) and _waiting[0][0].is_running():
        agent, _ = _waiting.pop()
        agent.tell(options, job)
        return agent
    dismiss()
    return None


def dismiss() -> None:
    if _waiting:
        agent, _ = _waiting.pop()
        agent.hang_up()
        agent.wait()


def _heritage(job: JobSpec) -> object:
    return (
        (job.environ, job.sys_path, job.cwd),
        (os.getresuid(), os.getresgid(), os.getgroups()),
        (os.sched_getaffinity(0), os.getpriority(os.PRIO_PROCESS, 0), os.fstat(2)[1:3]),
        (_own("limits"), _own("cgroup"), [line for line in _own("status") if line.startswith(b"Umask")]),
        [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "user")],
    )


def _own(name: str) -> list[bytes]:
    with open(f"/proc/self/{name}", "rb") as file:
        return file.readlines()


def _forget_in_child() -> None:
    if _waiting:
        _waiting.pop()[0].hang_up()


atexit.register(dismiss)
os.register_at_fork(after_in_child=_forget_in_child)
