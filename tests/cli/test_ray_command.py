import json
import signal
import socket
import urllib.error
import urllib.request

import psutil
import pytest
import yaml

import aliquot
from aliquot._wire import local
from aliquot.job_config import JobConfig
from tests.cli.launching import ray, start_node, started_head
from tests.support import eventually, is_running

UNITS = '--resources={"worker_units": 8}'


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "labels.yaml").write_bytes(b"\xef\xbb\xbfrack: r1\r\nzone: z\r\n")
    flags = "--num-gpus=2", UNITS, "--min-worker-port=1", "--max-worker-port=2", "--disable-usage-stats"
    with started_head(folder, *flags) as head:
        labels = "--labels=zone=b", f"--labels-file={folder}/labels.yaml"
        flags = f"--address={head.address}", "--num-gpus=0", UNITS, "--node-name=second", "--dashboard-port=1"
        head.second = start_node(*flags, *labels, RAY_AUTH_SKIP_METRICS="1")
        yield head


@pytest.fixture
def cluster(_cluster):
    aliquot.shutdown()
    yield _cluster
    aliquot.shutdown()


def agents():
    pids = []
    for address in local.find_started():
        with local.connect(address) as sock:
            pids.append(local.peer_pid(sock))
    return list(map(psutil.Process, pids))


def test_flags_without_effect_are_named(cluster):
    assert "--min-worker-port, --max-worker-port have no effect" in cluster.notes
    assert "--disable-usage-stats has no effect" in cluster.notes
    assert "--dashboard-port has no effect: only a head" in cluster.second.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("start", "Give --head"),
        ("start --head --autoscaling-config=x", "does not support --autoscaling-config"),
        ("start --head --enable-resource-isolation", "does not support --enable-resource-isolation"),
        ("start --head --labels=zone", "zone=a,rack=2"),
        ("start --head --labels-file=/no/such/file", "No such file"),
        ("start --address=somewhere", "HOST:PORT"),
        ("up cluster.yaml", "does not support `ray up`"),
        ("stauts", "Did you mean 'status'?"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(words, message):
    result = ray(*words.split())
    assert result.exit_code and message in result.output


def test_a_bare_init_joins_the_started_head_and_says_so_in_one_line(cluster, capsys):
    session = aliquot.init()

    (line,) = capsys.readouterr().err.splitlines()
    assert cluster.address in line
    assert aliquot.cluster_resources()["worker_units"] == 16
    assert f"http://{session.dashboard_url}" == cluster.url


def test_an_init_that_gives_its_own_resources_starts_its_own_runtime(cluster, start):
    start(num_cpus=1)
    assert "worker_units" not in aliquot.cluster_resources()


def test_a_temporary_folder_does_not_keep_init_from_joining(cluster, tmp_path):
    with pytest.warns(UserWarning, match="_temp_dir can have no effect"):
        aliquot.init(_temp_dir=str(tmp_path), include_dashboard=False)
    assert len(aliquot.nodes()) == 2


def test_status_has_the_lines_that_scripts_read(cluster):
    aliquot.init()
    _holder = aliquot.util.placement_group([{"GPU": 0.5}])
    _waiting = aliquot.remote(num_gpus=4)(lambda: 0).remote()

    lines = eventually(lambda: "pending tasks" in (text := ray("status").output) and text).splitlines()

    assert {" 0.0/16.0 worker_units", " 0.5/2.0 GPU"} <= set(lines)
    assert sum("node_" in line for line in lines) == 2
    assert " {'CPU': 1.0, 'GPU': 4.0}: 1+ pending tasks/actors" in lines


def test_every_form_of_ray_address_finds_the_cluster(cluster, monkeypatch):
    for address in ("auto", cluster.address, cluster.url):
        monkeypatch.setenv("RAY_ADDRESS", address)
        assert "/16.0 worker_units" in ray("status").output
    with pytest.raises(ValueError, match="where jobs are submitted"):
        aliquot.init()
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    assert "Ray Client" in ray("status").output


def test_list_gives_names_labels_and_metadata_in_each_format(cluster):
    aliquot.init(job_config=JobConfig(metadata={"team": "rl"}, ray_namespace="shared"))

    (node,) = json.loads(ray("list", "nodes", "--format=json", "-f", "node_name=second").stdout)
    jobs = yaml.safe_load(ray("list", "jobs", "--detail", "-f", "status=RUNNING").stdout)

    assert {"zone": "b", "rack": "r1"}.items() <= node["labels"].items()
    assert [job["metadata"] for job in jobs] == [{"team": "rl"}]
    assert aliquot.get_runtime_context().namespace == "shared"
    assert ray("list", "placement-groups").stdout.startswith("ID")
    assert "total_actors: 0" in ray("summary", "actors").stdout


def test_each_node_has_a_metrics_port_that_takes_the_token_unless_told_not_to(cluster):
    aliquot.init()
    ports = {node["NodeName"]: node["MetricsExportPort"] for node in aliquot.nodes()}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    with opener.open(f"http://127.0.0.1:{ports.pop('second')}/metrics") as page:
        assert b'node="second"' in page.read()
    with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
        opener.open(f"http://127.0.0.1:{ports.popitem()[1]}/metrics")
    refusal.value.close()


def test_slurms_warning_signals_leave_the_nodes_running(cluster):
    for agent in agents():
        agent.send_signal(signal.SIGUSR1)
        agent.send_signal(signal.SIGUSR2)
    aliquot.init()
    on_second = aliquot.remote(label_selector={"zone": "b"})(lambda: signal.getsignal(signal.SIGUSR1))
    assert aliquot.get(on_second.remote()) == signal.SIG_DFL


def test_another_scope_neither_finds_nor_stops_the_cluster(cluster, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("ALIQUOT_SCOPE", f"not {cluster.address}")
        assert (ray("status").exit_code, ray("stop", "--force").exit_code) == (1, 0)
    assert ray("health-check").exit_code == 0


def test_stop_returns_once_every_process_and_port_is_gone(cluster):
    """The module's last test, as it ends the cluster."""
    processes = [each for agent in agents() for each in (agent, *agent.children(recursive=True))]

    assert ray("stop", "--force").stdout == "Stopped 2 agents.\n"

    assert not any(is_running(process.pid) for process in processes)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(cluster.url.rpartition(":")[2])))
    assert ray("status").exit_code == 1
