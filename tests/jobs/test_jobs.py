import http.client
import json
import sys
import textwrap
from contextlib import closing, suppress

import psutil
import pytest

import aliquot
from aliquot.cluster_utils import Cluster
from aliquot.exceptions import AuthenticationError
from aliquot.job_submission import JobStatus, JobSubmissionClient
from tests.cli.launching import ray, started_head
from tests.support import Gate, eventually, is_running


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    aliquot.shutdown()
    with started_head(tmp_path_factory.mktemp("head"), CUDA_VISIBLE_DEVICES="3,5") as head:
        yield head
        aliquot.shutdown()


@pytest.fixture(scope="module")
def client(head):
    return JobSubmissionClient()


def ended(client, job):
    return eventually(lambda: (found := client.get_job_info(job)).status.is_terminal() and found)


def first_line(client, job):
    return eventually(lambda: (log := client.get_job_logs(job)).endswith("\n") and log).splitlines()[0]


def head_processes(head, label):
    found = []
    for process in psutil.process_iter(["cmdline"]):
        with suppress(psutil.Error):  # Those of other tests come and go.
            is_labelled = label in (process.info["cmdline"] or ())
            if is_labelled and process.environ().get("XDG_STATE_HOME") == str(head.folder):
                found.append(process)
    return found


def send(head, method, path, token=None, body=None):
    with closing(http.client.HTTPConnection(head.url.removeprefix("http://"))) as connection:
        connection.request(method, path, body, {"Authorization": f"Bearer {token}"} if token else {})
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_a_job_runs_in_a_copy_of_its_folder_and_its_environment_reaches_its_workers(head, client, tmp_path):
    files = {
        "env.yaml": "\ufeffexcludes: ['*.bin']\r\nenv_vars:\r\n  FROM_JOB: ${FROM_JOB}a\r\n"
        f"py_modules: [{tmp_path}/lib]\r\n",
        "lib/__init__.py": "WORD = 'lib'",
        "project/weights.bin": "",
        "project/train.py": """
            import os, sys, lib, ray
            ray.init(runtime_env={"env_vars": {"FROM_INIT": "b"}})

            @ray.remote(num_gpus=1, num_cpus=2)
            def look():
                names = "FROM_JOB", "FROM_INIT", "OMP_NUM_THREADS"
                return *map(os.environ.get, names), lib.WORD, *os.listdir()

            print("saw", os.environ["CUDA_VISIBLE_DEVICES"], *ray.get(look.remote()), sys.argv[1:])
        """,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    flags = (
        f"--address={head.url}",
        f"--runtime-env={tmp_path}/env.yaml",
        "--working-dir",
        tmp_path / "project",
    )

    done = ray(
        "job", "submit", *flags, "--submission-id=train", "--", sys.executable, "-B", "train.py", "$a b"
    )

    assert done.exit_code == 0, done.output
    assert "saw 3,5 a b 2 lib train.py ['$a b']\nJob 'train' succeeded\n" in done.stdout
    job = client.get_job_info("train")
    assert client.get_job_info(job.job_id) == job == client.list_jobs()[0]
    assert not list(head.folder.rglob("upload-*"))


def test_a_job_is_told_that_the_heads_folder_was_deleted(tmp_path, monkeypatch):
    from aliquot._jobs.request import parse_request
    from aliquot._jobs.runner import Runner

    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(ValueError, match="Give the job a working_dir"):
        Runner(parse_request({"entrypoint": "true"})).register("unused", "unused.log")


def test_a_failed_job_keeps_its_log_and_its_id_until_it_is_deleted(client):
    id = "née 100% ?"
    done = ray(
        "job", "submit", "--submission-id", id, "--", "sh", "-c", r"printf 'a\377\n' >/dev/stderr; exit 3"
    )

    job = client.get_job_info(id)
    assert (done.exit_code, job.status, job.driver_exit_code) == (1, "FAILED", 3)
    assert ray("job", "logs", id).stdout == "a\ufffd\n" and job.message.endswith("code 3.\na\ufffd")
    assert f"Job '{id}' failed" in ray("job", "status", id).stdout
    assert id in ray("job", "list").stdout
    assert not client.stop_job(id)
    with pytest.raises(RuntimeError, match="already exists"):
        client.submit_job(entrypoint="true", submission_id=id)

    assert client.delete_job(id)
    with pytest.raises(RuntimeError, match="There is no job"):
        client.get_job_logs(id)


def test_stop_lets_a_job_save_kills_what_stays_and_frees_its_gpus_for_the_next(head, client):
    script = """
        (trap '' TERM; exec setsid sleep 600) & stubborn=$!
        trap 'echo saved' TERM; echo $stubborn $CUDA_VISIBLE_DEVICES; wait
    """
    brief = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "0.5"}}
    first = client.submit_job(entrypoint=script, entrypoint_num_gpus=2, runtime_env=brief)
    stubborn, devices = first_line(client, first).split()
    second = client.submit_job(entrypoint="echo $CUDA_VISIBLE_DEVICES", entrypoint_num_gpus=1)
    assert (devices, client.get_job_status(second)) == ("3,5", JobStatus.PENDING)
    with pytest.raises(RuntimeError, match="is RUNNING"):
        client.delete_job(first)

    assert ray("job", "stop", first).stdout == f"Job '{first}' was stopped\n"

    assert client.get_job_logs(first).endswith("saved\n")
    assert ended(client, second).status == JobStatus.SUCCEEDED
    assert client.get_job_logs(second) in ("3\n", "5\n")
    assert not is_running(int(stubborn))


def test_a_job_that_waits_can_be_stopped(client):
    job = client.submit_job(entrypoint="true", entrypoint_resources={"absent": 1})
    assert client.stop_job(job)
    assert ended(client, job).status == JobStatus.STOPPED


async def test_a_job_and_its_log_outlive_the_http_server(head, client, tmp_path):
    gate = Gate(tmp_path / "go")
    job = client.submit_job(entrypoint=f"echo one; until [ -e {gate.path} ]; do sleep 0.02; done; echo two")
    first_line(client, job)
    (server,) = head_processes(head, "aliquot-http")
    server.kill()
    eventually(lambda: not server.is_running())
    gate.open()

    assert "".join([text async for text in client.tail_job_logs(job)]) == "one\ntwo\n"
    assert client.get_job_status(job) == JobStatus.SUCCEEDED


def test_a_job_whose_runner_is_killed_fails_and_leaves_nothing(head, client):
    eventually(lambda: not head_processes(head, "aliquot-job"))
    job = client.submit_job(entrypoint="echo $$; exec sleep 600")
    pid = int(first_line(client, job))
    (runner,) = head_processes(head, "aliquot-job")

    runner.kill()

    assert "runner process" in ended(client, job).message
    eventually(lambda: not is_running(pid))


def test_only_the_clusters_token_changes_anything_or_shows_a_job(head, client, monkeypatch):
    token = (head.folder / "aliquot" / "token").read_text().strip()
    before = client.list_jobs()
    routes = [
        ("POST", "/api/jobs/"),
        ("POST", "/api/jobs/x/stop"),
        ("DELETE", "/api/jobs/x"),
        ("PUT", "/api/packages/x.zip"),
        ("GET", "/api/jobs/"),
        ("GET", "/api/jobs/x/logs"),
    ]
    for given in (None, head.view_token):
        assert {send(head, *route, given, '{"entrypoint": "true"}')[0] for route in routes} == {401}
    assert [send(head, "GET", "/state", given)[0] for given in (None, head.view_token)] == [401, 200]
    assert send(head, "GET", "/api/version")[0] == 200
    assert len(json.loads(send(head, "GET", "/api/jobs/", token)[1])) == len(before)

    monkeypatch.setenv("ALIQUOT_TOKEN", "the token of another cluster")
    with pytest.raises(AuthenticationError, match="token file"):
        JobSubmissionClient(head.url).list_jobs()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{", "Expecting"),
        ("[]", "JSON object"),
        ('{"entrypoint": " "}', "must be a command"),
        ('{"entrypoint": "true", "submission_id": "../x"}', "no '/'"),
        ('{"entrypoint": "true", "entrypoint_num_gpu": 1}', "Did you mean 'entrypoint_num_gpus'?"),
        ('{"entrypoint": "true", "metadata": {"a": 1}}', "dict of strings"),
        ('{"entrypoint": "true", "runtime_env": {"working_dir": "upload://.."}}', "not on the head"),
    ],
)
def test_a_wrong_submission_is_refused_with_its_cause(head, body, message):
    token = (head.folder / "aliquot" / "token").read_text().strip()
    status, text = send(head, "POST", "/api/jobs/", token, body)
    assert status == 400 and message in text


@pytest.mark.slow
def test_a_job_whose_node_is_lost_fails_and_keeps_its_log(head):
    with Cluster(initialize_head=True, head_node_args={"dashboard_port": 0}) as cluster:
        node = cluster.add_node(resources={"far": 1}, min_worker_port=0)
        client = JobSubmissionClient(f"http://{cluster.webui_url}")
        job = client.submit_job(entrypoint="echo began; sleep 600", entrypoint_resources={"far": 1})
        first_line(client, job)

        cluster.remove_node(node, allow_graceful=False)

        assert "lost with its node" in ended(client, job).message
        assert client.get_job_logs(job).startswith("began\n")
