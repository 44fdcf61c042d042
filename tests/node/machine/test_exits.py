import errno
import os
import select
import subprocess
import threading

import pytest

from aliquot._node.machine import exits
from tests.support import eventually, run_script


def has_ended(watch, seconds=0):
    return bool(select.select([watch], [], [], seconds)[0])


@pytest.fixture(params=["with pidfd", "without pidfd"])
def kernel(request, monkeypatch):
    def missing(pid):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if request.param == "without pidfd":
        monkeypatch.setattr(exits, "pidfd_open", missing)


def test_a_watch_turns_readable_when_the_process_ends_though_nobody_has_reaped_it(kernel):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        watch = exits.watch_exit(process.pid)
        assert not has_ended(watch)

        process.kill()

        assert has_ended(watch, 20)
        os.close(watch)


def test_the_watch_of_a_process_that_is_gone_is_readable(kernel):
    with subprocess.Popen(["true"]) as process:
        pass

    watch = exits.watch_exit(process.pid)

    assert has_ended(watch, 20)
    os.close(watch)


def test_a_closed_watch_leaves_no_thread(kernel):
    before = set(threading.enumerate())

    os.close(exits.watch_exit(os.getpid()))

    eventually(lambda: set(threading.enumerate()) <= before)


def test_in_a_sandbox_that_forbids_pidfd_a_killed_driver_is_noticed_though_its_child_lives(tmp_path):
    program = """
        import ctypes, os, pathlib, signal, struct, subprocess, sys

        # A seccomp filter, which every descendant inherits: system call 434 fails with ENOSYS.
        steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 434), (6, 0, 0, 0x50000 | 38), (6, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        libc, no_new_privileges, set_seccomp = ctypes.CDLL(None), 38, 22
        assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
        assert libc.prctl(set_seccomp, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
        assert libc.syscall(434, os.getpid(), 0) == -1

        import aliquot

        AWAIT_EXIT = (
            "import select, sys; from aliquot._node.machine.exits import watch_exit;"
            "print('ended' if select.select([watch_exit(int(sys.argv[1]))], [], [], 20)[0] else 'lives')"
        )

        @aliquot.remote(num_gpus=1)
        class Holder:
            def pid(self, data):
                return os.getpid()

        aliquot.init(num_cpus=1, num_gpus=1, object_store_memory=100_000_000)
        holder = Holder.remote()
        worker = aliquot.get(holder.pid.remote(bytes(1_000_000)))
        sockets = [int(fd.name) for fd in pathlib.Path("/proc/self/fd").iterdir() if fd.is_socket()]
        subprocess.Popen([sys.executable, "-c", AWAIT_EXIT, str(worker)], pass_fds=sockets)
        os.kill(os.getpid(), signal.SIGKILL)
    """

    done = run_script(tmp_path, program)

    assert done.stdout == "ended\n", done.stderr
