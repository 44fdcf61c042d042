"""Agents as Slurm batch jobs, one node each."""

import math
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping
from typing import Any

from aliquot.autoscaler._document import Entry
from aliquot.autoscaler._providers import THIS_ALIQUOT, Provider, ProviderError, inheritable
from aliquot.autoscaler._state import Instance, NodeType

_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}
_OUR_OPTIONS = ("--job-name", "--nodes", "--array", "--wrap", "--wait", "--test-only", "--clusters")
_FILTERS = ("SQUEUE_", "SCANCEL_", "SINFO_")
_COMMAND_TIMEOUT_S = 60
# A loop of squeue can overload Slurm's controller. The head sees nodes come and go, so little waits for it.
_SHORTEST_POLL_S, _LONGEST_POLL_S = 2, 60


class SlurmProvider(Provider):
    start_timeout_s = 24 * 3600  # Cancelling a job that waits would only send it to the back of the queue.
    node_type_keys = ("sbatch",)

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        super().__init__(address, options)
        if not shutil.which("sbatch"):
            raise ProviderError("sbatch is not on PATH. Run the autoscaler where you can submit Slurm jobs.")
        self._jobs: dict[str, str] = {}
        self._listed: dict[str, Instance] = {}
        self._trouble: str | None = None
        self._polled_at, self._poll_s = -math.inf, 0

    @classmethod
    def read_options(cls, section: Entry) -> dict[str, Any]:
        section.allow_only(("type", "command", "setup", "sbatch"))
        return {
            "command": section.get("command", THIS_ALIQUOT).command(),
            "setup": section.get("setup", []).texts(),
            **cls.read_node_type(section),
        }

    @classmethod
    def read_node_type(cls, section: Entry) -> dict[str, Any]:
        options = section.get("sbatch", [])
        for option in options.elements():
            name = option.text().partition("=")[0]
            if not name.startswith("--") or " " in name:
                option.fail(f"write a long option such as --partition=gpu, not {option.value!r}.")
            if name in _OUR_OPTIONS:
                option.fail(f"the autoscaler could not follow its jobs with {name}. Remove it.")
        return {"sbatch": options.texts()}

    def launch(self, instance_id: str, node_type: NodeType) -> None:
        agent = shlex.join([*self.options["command"], *self.agent_arguments(instance_id, node_type)])
        script = "\n".join(["#!/bin/bash", "set -e", *self.options["setup"], f"exec {agent}", ""])
        options = _job_options(node_type, [*self.options["sbatch"], *node_type.options["sbatch"]])
        answer = slurm(
            "sbatch", "--parsable", f"--job-name={self.cluster}-{instance_id}", *options, input=script
        )
        self._jobs[instance_id] = answer.strip().partition(";")[0]
        self._listed[instance_id] = Instance(
            instance_id, detail=f"job {self._jobs[instance_id]} is submitted"
        )
        self._poll_s = _SHORTEST_POLL_S

    def instances(self) -> list[Instance]:
        if time.monotonic() - self._polled_at >= self._poll_s:
            self._poll()
        if self._trouble:
            raise ProviderError(self._trouble)
        return list(self._listed.values())

    def _poll(self) -> None:
        """Wait twice as long before the next time, unless something has changed."""
        before = self._listed
        try:
            self._listed, self._trouble = self._read_queue(), None
        except ProviderError as error:
            self._trouble = str(error)
        longer = min(2 * self._poll_s, _LONGEST_POLL_S) if self._listed == before else 0
        self._polled_at, self._poll_s = time.monotonic(), max(longer, _SHORTEST_POLL_S)

    def _read_queue(self) -> dict[str, Instance]:
        instances = {}
        table = slurm("squeue", "--me", "--all", "--noheader", "--states=all", "--format=%i|%T|%r|%j")
        for job, state, reason, name in (
            row.split("|", 3) for row in table.splitlines() if row.count("|") >= 3
        ):
            cluster, _, instance_id = name.partition(f"{self.cluster}-")
            # Slurm lists a job for minutes after its end. That is news only until we have cleared it away.
            if instance_id and not cluster and (state not in _ENDED or instance_id in self._jobs):
                self._jobs[instance_id] = job
                detail = f"job {job} is {state}" + ("" if reason == "None" else f", {reason}")
                instances[instance_id] = Instance(instance_id, state in _ENDED, detail)
        return instances

    def terminate(self, instance_id: str) -> None:
        if job := self._jobs.get(instance_id):
            slurm("scancel", "--quiet", job)
            del self._jobs[instance_id]
            self._poll_s = _SHORTEST_POLL_S


def _job_options(node_type: NodeType, given: list[str]) -> list[str]:
    """Ask for what the node type has, unless the user asks for it in their own way."""
    names = {option.partition("=")[0] for option in given}
    options = ["--nodes=1", "--ntasks=1", "--no-requeue", f"--cpus-per-task={node_type.whole('CPU')}"]
    if node_type.whole("GPU") and not names & {"--gres", "--gpus", "--gpus-per-node", "--gpus-per-task"}:
        options.append(f"--gres=gpu:{node_type.whole('GPU')}")
    if node_type.memory_bytes and not names & {"--mem", "--mem-per-cpu", "--mem-per-gpu"}:
        options.append(f"--mem={math.ceil(node_type.memory_bytes / 2**20)}M")
    return options + given


def slurm(*command: str, input: str = "") -> str:
    """Run one of Slurm's commands, free of the user's output formats and of any job that we are in."""
    environment = {k: v for k, v in inheritable(os.environ).items() if not k.startswith(_FILTERS)}
    try:
        done = subprocess.run(
            command,
            input=input,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProviderError(f"{command[0]} did not finish: {error}") from None
    if done.returncode:
        raise ProviderError(" ".join(done.stderr.split()) or f"{command[0]} ended with {done.returncode}.")
    return done.stdout
