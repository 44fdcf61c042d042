"""Starting workers, and what they find when they start."""

import contextlib
import errno
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from aliquot._node.forking.launch import prestart
from aliquot._node.processes import pool
from aliquot._node.processes.supervisor import Exit, needs_fresh_interpreter
from tests.node.harness import ENTRY, eventually, launch, named


async def test_a_worker_gets_its_environment_and_directory_and_the_next_one_does_not(node, tmp_path):
    how = launch(env={"KEPT": "1", "DROPPED": "2"})
    source = "print(*map(os.environ.get, ['KEPT', 'DROPPED', 'ADDED']), os.getcwd())"
    changes = {"DROPPED": None, "ADDED": "é"}

    assert await node.run(source, how, env=changes, cwd=str(tmp_path)) == [f"1 None é {tmp_path}"]
    assert await node.run(source, how) == [f"1 2 None {os.getcwd()}"]


async def test_a_worker_holds_only_its_streams_and_the_descriptors_it_was_given(node):
    reader, writer = os.pipe()
    source = (
        "os.write(fds[0], b'hello'); "
        "print(len(os.listdir('/proc/self/fd')), os.get_inheritable(fds[0]), os.readlink('/proc/self/fd/0'))"
    )

    assert await node.run(source, fds=[writer]) == ["5 False /dev/null"]  # The listing takes one.
    with open(reader, "rb") as pipe:
        assert pipe.read() == b"hello"


async def test_a_worker_starts_with_a_fresh_interpreters_signals_in_a_session_of_its_own(node):
    source = """
print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1), os.getsid(0) == os.getpid())
print(signal.getsignal(signal.SIGINT).__name__, subprocess.run(['sh', '-c', 'exit 3']).returncode)
"""
    assert await node.run(source) == ["set() -1 True", "default_int_handler 3"]


async def test_the_kernel_would_rather_kill_a_worker_than_its_keeper(node):
    source = "for pid in os.getpid(), os.getppid(): print(int(open(f'/proc/{pid}/oom_score_adj').read()))"

    assert await node.run(source) == ["1000", Path("/proc/self/oom_score_adj").read_text().strip()]


async def test_a_payload_and_an_environment_larger_than_a_socket_buffer_arrive(node):
    source = f"print(len('{'x' * 3_000_000}'), len(os.environ['BIG']))"

    assert await node.run(source, env={"BIG": "y" * 500_000}) == ["3000000 500000"]


async def test_an_exit_gives_the_code_or_signal_and_the_end_of_stderr(node):
    sources = ["sys.exit(7)", "os.kill(os.getpid(), signal.SIGTERM)", "1 / 0", "sys.exit('no disk')"]
    exits = [await node.exit(node.spawn(source)) for source in sources]

    assert [(exit.code, exit.signal) for exit in exits] == [(7, None), (None, 15), (1, None), (1, None)]
    assert exits[2].stderr_tail.endswith("ZeroDivisionError: division by zero")
    assert exits[3].stderr_tail == "no disk"


async def test_kill_is_fine_before_the_start_and_after_the_end(node):
    reader, writer = os.pipe()
    worker = node.spawn("linger()", fds=[writer])
    node.supervisor.kill(worker)
    node.supervisor.kill(worker)

    assert worker not in node.exits
    assert await node.exit(worker) == Exit(0, None, signal.SIGKILL, "", None)
    node.supervisor.kill(worker)
    assert (node.supervisor.pid(worker), node.supervisor.tree_pids(worker)) == (None, [])
    with open(reader, "rb") as pipe:
        assert pipe.read() == b""


async def test_a_late_kill_does_not_hit_the_keepers_next_worker(node):
    for _ in range(20):
        ending = node.spawn("print('done')")
        await node.first_line(ending)
        node.supervisor.kill(ending)
        assert await node.run("print('alive')") == ["alive"]


async def test_a_burst_of_workers_leaves_one_spare(node, monkeypatch):
    monkeypatch.setattr(pool, "_QUIET_AFTER", 0.05)
    workers = [node.spawn("print(os.getpid())") for _ in range(60)]
    pids = [(await node.exit(worker)).pid for worker in workers]

    assert [node.lines[worker, 1] for worker in workers] == [[str(pid)] for pid in pids]
    await eventually(lambda: len(named("keeper")) == len(named("worker")) == 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cwd": "/no/such/place"}, "'/no/such/place' cannot be entered: No such file"),
        ({"env": {"A=B": "1"}}, "'A=B' cannot be set"),
        ({"env": {"A": 1}}, "'A' cannot be set"),
        ({"how": launch(["/no/such/python"])}, "`/no/such/python` cannot be run: No such file"),
        ({"how": launch([])}, "the command is empty"),
        ({"how": launch(env={"A": "\0"})}, "null byte"),
        (
            {"how": launch(["sh", "-c", "echo no such project >&2; exit 2"])},
            "code 2 before.*\nno such project",
        ),
        ({"how": launch(["sh", "-c", "kill -9 $$"])}, "killed again and again"),
    ],
)
async def test_a_worker_that_cannot_start_says_why(node, options, words):
    exit = await node.exit(node.spawn("print('ran')", **options))

    assert (exit.code, exit.signal) == (None, None)
    assert re.search(words, exit.start_error)


@contextlib.contextmanager
def descriptors_left(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 50, limits[1]))
    held = []
    try:
        with contextlib.suppress(OSError):
            while True:
                held.append(os.dup(0))
        for _ in range(count):
            os.close(held.pop())
        yield
    finally:
        for fd in held:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_running_out_of_descriptors_fails_only_the_workers_that_found_none(node):
    survivor, _ = await node.tree()
    errors = set()
    for count in range(12):
        with descriptors_left(count):
            workers = [node.spawn("pass") for _ in range(3)]
            errors |= {(await node.exit(worker)).start_error for worker in workers}

    assert all("out of file descriptors" in error for error in errors - {None})
    assert len(errors) == 2
    assert await node.run("print('fine')") == ["fine"]
    assert survivor not in node.exits


@pytest.mark.parametrize("forker", ["aliquot-forks", "aliquot-keeper"])
async def test_running_out_of_processes_fails_only_that_worker(node, tmp_path, forker):
    full = tmp_path / "full"
    full.touch()
    (tmp_path / "scarce.py").write_text(f"""
import os, pathlib
def fork(real=os.fork):
    if os.path.exists({str(full)!r}) and pathlib.Path("/proc/self/comm").read_text() == "{forker}\\n":
        raise OSError({errno.EAGAIN}, "no more")
    return real()
os.fork = fork
""")
    how = launch(paths=[tmp_path], preload=("scarce",))
    workers = [node.spawn("pass", how) for _ in range(12)]

    assert all(["out of processes" in (await node.exit(worker)).start_error for worker in workers])
    full.unlink()
    assert await node.run("print('fine')", how) == ["fine"]


async def test_an_interpreter_without_aliquot_finds_it_last_and_sys_path_first(node, tmp_path):
    how = launch([sys.executable, "-I"], paths=[tmp_path])
    how = type(how)(how.python, how.env, how.sys_path[:-1])

    assert await node.run("print(sys.path[0], any('_node' in path for path in sys.path))", how) == [
        f"{tmp_path} False"
    ]


async def test_a_wrapper_that_stays_and_closes_descriptors_can_run_the_interpreter(node):
    wrapper = "import os, subprocess, sys; os.environ['WRAPPED'] = 'yes'; subprocess.run(sys.argv[1:])"
    how = launch([sys.executable, "-c", wrapper, sys.executable])

    assert await node.run("print(os.environ['WRAPPED'])", how) == ["yes"]


async def test_a_retired_server_ends_with_its_last_worker_and_comes_back_on_demand(node):
    worker, _ = await node.tree()
    [server] = named("forks")
    node.supervisor.retire(launch())
    assert await node.run("print('still served')") == ["still served"]

    node.supervisor.kill(worker)
    await eventually(lambda: not server.is_running() and not named("keeper"))
    assert await node.run("print('again')") == ["again"]


async def test_a_prestarted_server_is_the_one_that_serves(node):
    before = set(psutil.Process().children())
    fd = prestart(ENTRY, launch())
    [server] = set(psutil.Process().children()) - before
    node.supervisor.adopt(launch(), fd)

    assert await node.run("print(os.getsid(os.getppid()))") == [str(server.pid)]


async def test_close_ends_running_waiting_and_booting_workers_but_no_other_child(node):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as bystander:
        running, _ = await node.tree()
        booting = node.spawn("pass", launch(["sh", "-c", "sleep 600"]))
        await node.supervisor.close()

        assert node.exits[running].signal == node.exits[booting].signal == signal.SIGKILL
        assert bystander.poll() is None
    assert "shutting down" in (await node.exit(node.spawn("pass"))).start_error


def test_only_variables_read_at_start_up_need_a_fresh_interpreter():
    assert all(map(needs_fresh_interpreter, ["LD_PRELOAD", "PYTHONHASHSEED", "MALLOC_ARENA_MAX", "TZ"]))
    assert not any(map(needs_fresh_interpreter, ["PYTORCH_JIT", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"]))


async def test_an_idle_fork_server_ends_unless_it_is_kept_warm(node, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.01)
    kept, idle = launch(env={"WHICH": "kept"}), launch(env={"WHICH": "idle"})
    node.supervisor.warm(kept)
    await node.run("pass", kept)
    await node.run("pass", idle)

    await eventually(lambda: len(named("forks")) == 1)

    assert named("forks")[0].environ()["WHICH"] == "kept"
    assert await node.run("print('again')", idle) == ["again"]


async def test_another_version_of_python_or_of_aliquot_is_refused_by_name(node, tmp_path):
    (tmp_path / "aliquot.py").write_text("__version__ = '0.0.7'")
    old_aliquot = node.spawn("pass", launch(paths=[tmp_path]))
    old_python = node.spawn("pass", launch()._replace(python_version="3.2"))

    assert "has aliquot 0.0.7, but the runtime is" in (await node.exit(old_aliquot)).start_error
    assert "but the driver runs Python 3.2" in (await node.exit(old_python)).start_error
