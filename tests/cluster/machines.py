"""Stand-ins for machines: each has its own network, mounts and host name, and a link that can be cut."""

import contextlib
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.support import eventually, is_running

ALIQUOT = [sys.executable, "-m", "aliquot"]
SMALL = ["--num-cpus=2", "--num-gpus=0", "--object-store-memory=100e6"]
_HOLD = "ip link set lo up && hostname $0 && echo ready && read _"


class Machine:
    def __init__(self, name, folder, beside=None):
        self.folder = folder / name
        (self.folder / "tmp").mkdir(parents=True)
        self.environ = {key: value for key, value in os.environ.items() if not key.startswith("ALIQUOT_")} | {
            "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin",
            "TMPDIR": str(self.folder / "tmp"),
            "XDG_STATE_HOME": str(self.folder),
            "ALIQUOT_TOKEN_FILE": str(folder / "token"),
        }
        self.started = []
        user = [] if beside or os.geteuid() == 0 else ["--user", "--map-root-user"]
        command = [*(beside.enter if beside else []), "unshare", *user, "--net", "--mount", "--uts"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        try:
            self._holder = subprocess.Popen([*command, "sh", "-c", _HOLD, name], env=self.environ, **pipes)
        except FileNotFoundError:
            pytest.skip("network namespaces need util-linux and iproute2")
        if (said := self._holder.stdout.readline()) != b"ready\n":
            self._holder.communicate()
            pytest.skip(f"a network namespace cannot be made here: {said.decode().strip()}")
        as_owner = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        self.enter = ["nsenter", f"--target={self._holder.pid}", *as_owner, "--net", "--mount", "--uts"]
        self.enter.append(f"--wd={os.getcwd()}")

    def link_to(self, other):
        """This machine is then 10.99.0.1, and the other 10.99.0.2."""
        made = self.run(
            "ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", other._holder.pid
        )
        if made.returncode:
            pytest.skip(f"a veth pair cannot be made here: {made.stderr.strip()}")
        for number, machine in enumerate((self, other), 1):
            machine.check("sh", "-c", f"ip addr add 10.99.0.{number}/24 dev wire && ip link set wire up")

    def hide(self, folder, size="10m"):
        """Put an empty file system over a folder, on this machine alone."""
        self.check("mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder)

    def spawn(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen([*self.enter, *map(str, command)], env=self.environ, text=True, **pipes)
        self.started.append(process)
        return process

    def run(self, *command):
        process = self.spawn(*command)
        output, errors = process.communicate(timeout=60)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def check(self, *command):
        done = self.run(*command)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start_agent(self, *options):
        agent = self.spawn(*ALIQUOT, "start", "--block", *SMALL, *options)
        assert agent.stdout.readline(), agent.stderr.read()
        return agent

    def script(self, source):
        """The command that runs `source` from this machine's own folder."""
        (self.folder / "script.py").write_text(textwrap.dedent(source))
        return sys.executable, self.folder / "script.py"

    def processes(self):
        ours, found = os.readlink(f"/proc/{self._holder.pid}/ns/net"), []
        for pid in psutil.pids():
            try:
                if os.readlink(f"/proc/{pid}/ns/net") == ours and pid != self._holder.pid and is_running(pid):
                    found.append(psutil.Process(pid))
            except (OSError, psutil.NoSuchProcess):
                continue
        return found

    def close(self):
        def kill_the_rest():
            for process in (rest := self.processes()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return not rest

        eventually(kill_the_rest)
        for process in (*self.started, self._holder):
            with process:
                pass
