"""Whatever dies, nothing is left. The fixture also fails any exit that comes early, twice or never."""

import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys

import psutil
import pytest

from aliquot._node.machine import linux
from tests.node.harness import PATHS, eventually, launch, named


@pytest.mark.parametrize("ending", ["pass", "os._exit(3)", "os.killpg(0, signal.SIGKILL)"])
async def test_a_workers_tree_is_gone_before_its_exit_is_reported(node, ending):
    worker, pids = await node.tree(then=ending)
    await node.exit(worker)

    assert not any(map(psutil.pid_exists, pids))


async def test_kill_ends_one_whole_tree_and_no_other(node):
    (worker, pids), (other, other_pids) = await node.tree(), await node.tree()
    listed = node.supervisor.tree_pids(worker)
    assert listed[0] == node.supervisor.pid(worker) == pids[0]
    assert sorted(listed) == sorted(pids)

    node.supervisor.kill(worker)

    assert (await node.exit(worker)).signal == signal.SIGKILL
    assert sorted(node.supervisor.tree_pids(other)) == sorted(other_pids)


async def test_a_descendant_that_keeps_forking_into_new_sessions_is_caught(node):
    reader, writer = os.pipe()
    source = """
if os.fork():
    linger()
for step in range(100_000):
    if os.fork():
        os._exit(0)
    os.setsid()
    if step == 5:
        print("running")
"""
    worker = node.spawn(source, fds=[writer])
    await node.first_line(worker)
    node.supervisor.kill(worker)
    await node.exit(worker)

    os.set_blocking(reader, False)
    assert os.read(reader, 1) == b""  # No copy of the writing end is left.
    os.close(reader)


@pytest.mark.parametrize("victims", [["keeper"], ["server", "keeper"], ["keeper", "server"]], ids="+".join)
async def test_the_tree_of_a_killed_keeper_is_ended_and_its_neighbour_runs_on(node, victims):
    (worker, pids), (other, other_pids) = await node.tree(), await node.tree()
    keeper = psutil.Process(pids[0]).parent()
    processes = {"keeper": keeper, "server": keeper.parent()}
    for victim in victims:
        processes[victim].kill()

    assert (await node.exit(worker)).signal == signal.SIGKILL
    assert await node.run("print('fine')") == ["fine"]
    assert sorted(node.supervisor.tree_pids(other)) == sorted(other_pids)


@pytest.mark.parametrize("python", [[sys.executable], ["sh", "-c", '"$@"; sleep 600', "-", sys.executable]])
async def test_a_killed_server_is_replaced_and_its_workers_run_on(node, python):
    how = launch(python)
    worker, pids = await node.tree(how=how)
    named("forks")[0].kill()
    newcomers = [node.spawn("pass", how) for _ in range(5)]

    assert [(await node.exit(newcomer)).code for newcomer in newcomers] == [0] * 5
    assert sorted(node.supervisor.tree_pids(worker)) == sorted(pids)


async def test_a_spawn_outlives_a_server_killed_while_it_boots(node):
    before = set(psutil.Process().children())
    worker = node.spawn("pass")
    [server] = set(psutil.Process().children()) - before
    server.kill()

    assert (await node.exit(worker)).code == 0


@pytest.mark.parametrize("victim", ["worker", "keeper"])
async def test_a_spawn_passes_over_a_spare_that_died_unnoticed(node, victim):
    node.supervisor.warm(launch())
    await eventually(lambda: named("worker"))
    [spare], [process] = named("worker"), named(victim)
    process.kill()
    spare.wait(30)

    assert await node.run("print('fine')") == ["fine"]


async def test_keepers_outlast_a_sigterm_sent_to_the_whole_job(node):
    worker, pids = await node.tree()
    helpers = named("forks") + named("keeper")
    for process in helpers:
        process.terminate()

    assert await node.run("print('fine')") == ["fine"]
    assert sorted(node.supervisor.tree_pids(worker)) == sorted(pids)
    assert all(linux.is_running(process.pid) for process in helpers)


async def test_children_are_found_on_a_kernel_that_does_not_list_them(node, monkeypatch):
    monkeypatch.setattr(linux, "_KERNEL_LISTS_CHILDREN", False)
    worker, pids = await node.tree()
    assert sorted(node.supervisor.tree_pids(worker)) == sorted(pids)

    psutil.Process(pids[0]).parent().kill()
    assert (await node.exit(worker)).signal == signal.SIGKILL


@pytest.mark.parametrize("rounds", [60, pytest.param(3000, marks=pytest.mark.slow)])
async def test_every_spawn_ends_once_under_a_storm_of_kills(node, rounds):
    chance = random.Random(4)
    reader, writer = os.pipe()
    source = "os.fork() or (os.setsid(), os.fork(), linger()); time.sleep(float(os.environ['FOR']))"
    await node.run("pass")
    for _ in range(rounds):
        node.spawn(source, env={"FOR": str(chance.random() / 20)}, fds=[os.dup(writer)])
        await asyncio.sleep(chance.random() / 100)
        node.supervisor.kill(chance.choice(node.spawned[-5:]))
        if victims := named(chance.choices(["worker", "keeper", "forks"], [10, 10, 1])[0]):
            with contextlib.suppress(psutil.NoSuchProcess):
                chance.choice(victims).kill()
    for worker in node.spawned:
        await node.exit(worker)

    os.close(writer)
    os.set_blocking(reader, False)
    assert os.read(reader, 1) == b""  # Every process of every tree had a copy of the writing end.
    os.close(reader)


@contextlib.contextmanager
def agent_process(*python):
    command = [sys.executable, "-m", "tests.node.agent_stub", *python]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(PATHS)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, start_new_session=True) as agent:
        try:
            yield agent
        finally:
            agent.kill()


def all_ended(processes):
    return not any(linux.is_running(process.pid) for process in processes)


@pytest.mark.parametrize("also", [None, "forks", "keeper"])
async def test_nothing_survives_a_killed_agent(also):
    with agent_process() as agent:
        agent.stdout.readline(), agent.stdout.readline()
        agent.send_signal(signal.SIGSTOP)  # It must not get to clean up after the first victims.
        processes = psutil.Process(agent.pid).children(recursive=True)
        for process in named(also, agent.pid):
            process.kill()

    assert len(processes) >= 11
    await eventually(lambda: all_ended(processes))


async def test_a_server_that_is_slow_to_boot_does_not_survive_a_killed_agent():
    with agent_process("sh", "-c", "sleep 600; true") as agent:
        await eventually(lambda: len(psutil.Process(agent.pid).children(recursive=True)) == 2)
        processes = psutil.Process(agent.pid).children(recursive=True)

    await eventually(lambda: all_ended(processes))


async def test_nothing_below_the_agent_is_in_reach_of_its_terminal(node):
    await node.tree()
    [server] = named("forks")

    assert os.getsid(0) not in {
        os.getsid(process.pid) for process in (server, *server.children(recursive=True))
    }
