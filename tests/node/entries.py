"""The entry of the workers in these tests: it runs its payload as Python source."""

import os
import signal
import subprocess
import sys
import time


def main(payload, fds):
    exec(payload, {**globals(), "fds": fds})


def grow_tree():
    """Start a child, a daemon that left the session, and a fork that ignores SIGTERM. Print their pids."""
    child = subprocess.Popen(["sleep", "600"], env={"PATH": os.environ["PATH"]})
    daemon = subprocess.check_output(["sh", "-c", "sleep 600 >/dev/null & echo $!"], start_new_session=True)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    fork = os.fork()
    if fork == 0:
        os.setsid()
        linger()
    print(os.getpid(), child.pid, int(daemon), fork, file=sys.stdout)


def linger():
    time.sleep(600)
