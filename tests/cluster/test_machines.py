import os
import sys

import pytest
from click.testing import CliRunner

from aliquot.cli import main
from tests.certificates import tls_environment
from tests.cluster.machines import ALIQUOT, SMALL
from tests.support import eventually

HEAD = "10.99.0.1:7379"


def two_nodes(here, there):
    head = here.start_agent("--head", "--host=10.99.0.1", '--resources={"here": 9}')
    return head, there.start_agent("--address", HEAD, '--resources={"there": 9}')


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_start_auto_and_stop_leave_nothing_and_spare_an_embedded_runtime(here):
    embedded = here.spawn(
        sys.executable,
        "-uc",
        "import aliquot as a; a.init(num_cpus=1); print(); input(); print(a.cluster_resources()['CPU'])",
    )
    embedded.stdout.readline()
    assert "127.0.0.1:7379" in here.check(*ALIQUOT, "start", "--head", *SMALL)
    here.check(
        *ALIQUOT, "start", "--address=localhost:7379", *SMALL, "--num-gpus=3", '--labels={"zone": "b"}'
    )
    source = """
        import aliquot
        aliquot.init(address="auto")
        count = aliquot.remote(num_gpus=3, label_selector={"zone": "b"})(lambda: len(aliquot.get_gpu_ids()))
        print(aliquot.cluster_resources()["CPU"], aliquot.get(count.remote()))
    """
    assert here.check(*here.script(source)) == "4.0 3\n"
    assert "already in use" in here.run(*ALIQUOT, "start", "--head").stderr

    assert here.check(*ALIQUOT, "stop") == "Stopped 2 agents.\n"

    assert embedded.communicate("\n")[0] == "1.0\n"
    eventually(lambda: not here.processes())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--head to start a cluster"),
        (["--head", "--resources", "{a: 1}"], "not a JSON object"),
        (["--head", "--num-cpus=-1"], "num_cpus"),
        (["--head", "--host=10.99.0.7"], "--host must be this machine's"),
        (["--address=127.0.0.1"], "HOST:PORT"),
        (["--address=127.0.0.1:7379"], "Copy the head's token"),
    ],
)
def test_start_refuses_bad_settings_with_the_fix(tmp_path, options, message):
    runner = CliRunner(env={"ALIQUOT_TOKEN": None, "ALIQUOT_TOKEN_FILE": str(tmp_path / "token")})
    done = runner.invoke(main, ["start", "--block", *options], catch_exceptions=False)
    assert done.exit_code
    assert message in done.output


def test_stop_with_an_address_that_is_no_head_names_the_heads_and_stops_nothing(here):
    assert "No other machine can reach" in here.check(*ALIQUOT, "start", "--head", *SMALL)
    assert "Give one of: 127.0.0.1:7379" in here.run(*ALIQUOT, "stop", "--address=127.0.0.1:7400").stderr
    assert here.check(*ALIQUOT, "stop") == "Stopped 1 agent.\n"


def test_nodes_announce_addresses_that_the_other_machines_can_reach(here, there):
    there.check("ip", "addr", "add", "10.98.0.2/32", "dev", "lo")  # Listed first, and with no route to it.
    here.start_agent("--head", "--host=0.0.0.0")
    here.start_agent("--address=localhost:7379")
    there.start_agent("--address", HEAD, "--host=0.0.0.0")
    source = """
        import aliquot
        aliquot.init(address="auto")
        print(*(node["NodeManagerAddress"] for node in aliquot.nodes()))
    """
    assert here.check(*here.script(source)) == "10.99.0.1 10.99.0.1 10.99.0.2\n"


def test_a_node_and_a_driver_with_another_token_are_refused(here, there):
    here.start_agent("--head", "--host=0.0.0.0")
    there.environ["ALIQUOT_TOKEN"] = "the token of another cluster"
    assert "is not the one" in there.run(*ALIQUOT, "start", "--address", HEAD).stderr
    refused = there.run(sys.executable, "-c", f"import aliquot; aliquot.init({HEAD!r})")
    assert "ConnectionError: The token in ALIQUOT_TOKEN is not the one" in refused.stderr


@pytest.mark.parametrize("tls", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_code_and_objects_cross_to_a_machine_with_one_port_and_leave_nothing(here, there, tmp_path, tls):
    settings = tls_environment(tmp_path / "tls") if tls else {}
    here.environ |= settings
    there.environ |= settings
    two_nodes(here, there)
    files = {
        "helper.py": "WORD = 'beside'",
        "job/data.txt": "working",
        "job/skip.bin": "",
        "x/lib/a.py": "N = 7",
    }
    write(here.folder, files)
    source = """
        import os, socket, aliquot, helper, psutil
        folder = os.path.dirname(__file__)
        env = {"working_dir": folder + "/job", "py_modules": [folder + "/x/lib"], "excludes": ["*.bin"]}
        aliquot.init(address="auto", runtime_env=env)

        @aliquot.remote
        def look(data):
            import lib.a
            seen = socket.gethostname(), helper.WORD, open("data.txt").read(), *os.listdir(), lib.a.N
            return seen, data[::-1], psutil.net_connections()

        @aliquot.remote(resources={"there": 1})
        def ask_back():
            return aliquot.get(look.options(resources={"here": 1}).remote(b""))[0][:3]

        data = os.urandom(5_000_000)
        seen, back, sockets = aliquot.get(look.options(resources={"there": 1}).remote(data))
        print(*seen, back == data[::-1], sum(each.status == "LISTEN" for each in sockets))
        print(*aliquot.get(ask_back.remote()))
    """
    assert here.check(*here.script(source)) == "there beside working data.txt 7 True 1\nhere beside working\n"
    eventually(lambda: not list((there.folder / "tmp").rglob("*.*")))


@pytest.mark.slow
def test_copies_of_code_go_with_a_killed_agent(here, there):
    _, node = two_nodes(here, there)
    source = """
        import aliquot
        aliquot.init(address="auto")
        print(aliquot.get(aliquot.remote(resources={"there": 1})(lambda: 1).remote()), flush=True)
        input()
    """
    here.spawn(*here.script(source)).stdout.readline()
    assert list((there.folder / "tmp").rglob("script.py"))

    node.kill()

    eventually(lambda: not there.processes())
    assert not os.listdir(there.folder / "tmp")


def test_a_driver_with_no_agent_brings_one_and_its_detached_actor_keeps_its_code(here, there):
    here.start_agent("--head", "--host=10.99.0.1")
    write(there.folder, {"helper.py": "WORD = 'kept'"})
    creator = f"""
        import aliquot
        aliquot.init({HEAD!r}, namespace="shared")

        @aliquot.remote(num_cpus=0, resources=dict(later=1))
        class Keeper:
            def word(self):
                import helper
                return helper.WORD

        host = aliquot.remote(num_cpus=0)(lambda data: (__import__("socket").gethostname(), len(data)))
        print(len(aliquot.nodes()), *aliquot.get(host.remote(bytes(1_000_000))))
        Keeper.options(name="keeper", lifetime="detached").remote()
    """
    assert there.check(*there.script(creator)) == "1 here 1000000\n"
    assert not there.processes()
    here.start_agent("--address", HEAD, '--resources={"later": 1}')
    user = """
        import aliquot
        aliquot.init("auto", namespace="shared")
        print(len(aliquot.nodes()), aliquot.get(aliquot.get_actor("keeper").word.remote()))
    """
    assert here.check(*here.script(user)) == "2 kept\n"


@pytest.mark.slow
def test_a_cut_off_node_ends_its_workers_before_they_restart_elsewhere_and_then_rejoins(here, there):
    here.start_agent("--head", "--host=10.99.0.1", "--num-cpus=0", "--node-lease=4")
    node = there.start_agent("--address", HEAD)
    source = """
        import os, socket, aliquot
        aliquot.init(address="auto")

        @aliquot.remote(num_cpus=1, max_restarts=1, max_task_retries=1)
        class Resident:
            def look(self, rival):
                return socket.gethostname(), os.getpid(), os.path.exists(f"/proc/{rival}")

        actor = Resident.remote()
        host, pid, _ = aliquot.get(actor.look.remote(0))
        large = aliquot.get(actor.__ray_call__.remote(lambda _: [aliquot.put(bytes(1_000_000))]))[0]
        print(host, flush=True)
        input()
        moved = actor.look.remote(pid)
        try:
            aliquot.get(large)
        except aliquot.exceptions.ObjectLostError:
            print("lost", *aliquot.get(moved)[::2])
    """
    driver = here.spawn(*here.script(source))
    assert driver.stdout.readline() == "there\n"
    here.start_agent("--address", HEAD)

    there.check("ip", "link", "set", "wire", "down")

    assert driver.communicate("\n", timeout=60)[0] == "lost here False\n"
    assert "its head has not answered" in node.stderr.readline()
    assert [each.pid for each in there.processes()] == [node.pid]
    there.check("ip", "link", "set", "wire", "up")
    assert "has joined the cluster at 10.99.0.1:7379 again" in node.stderr.readline()


@pytest.mark.slow
def test_a_launch_script_for_two_machines_runs_with_rays_default_ports(here, there):
    ray = [*ALIQUOT, "run", "--", "ray"]
    here.check(*ray, "start", "--head", "--dashboard-host=0.0.0.0", *SMALL)
    there.check(
        *ray, "start", "--address=10.99.0.1:6379", "--node-ip-address=10.99.0.2", "--labels=at=there", *SMALL
    )
    source = """
import ray, socket
on_head = ray.remote(resources={"node:10.99.0.1": 0.1})(lambda: (socket.gethostname(), open("data").read()))
print(socket.gethostname(), *ray.get(on_head.remote()))
"""
    write(there.folder, {"job/train.py": source, "job/data": "sent"})
    flags = f"--working-dir={there.folder}/job", '--entrypoint-label-selector={"at": "there"}'

    output = there.check(*ray, "job", "submit", "--submission-id=far", *flags, "--", "python", "train.py")

    assert "there here sent\n" in output
    there.check(*ray, "stop")
    assert here.check(*ray, "job", "logs", "--address=http://127.0.0.1:8265", "far") == "there here sent\n"
    here.check(*ray, "stop", "--force")
    assert here.processes() == there.processes() == []


@pytest.mark.slow
def test_a_head_with_tls_keeps_its_http_port_to_itself_and_another_machine_is_told_so(here, there, tmp_path):
    settings = tls_environment(tmp_path / "tls")
    here.environ |= settings
    there.environ |= settings
    assert "SSH tunnel" in here.run(*ALIQUOT, "start", "--head", "--dashboard-host=0.0.0.0").stderr
    two_nodes(here, there)
    assert "only on its own machine, here" in there.run(*ALIQUOT, "job", "list").stderr
