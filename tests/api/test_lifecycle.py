import gc
import http.client
import json
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

import aliquot
from aliquot.exceptions import ObjectLostError, RaySystemError
from tests.support import Gate, is_running, run_script


@aliquot.remote
def call(function, *args):
    return function(*args)


def test_a_script_needs_no_init_no_guard_and_no_shutdown_and_sees_its_workers_prints(tmp_path):
    (tmp_path / "beside.py").write_text("GREETING = 'hello'")
    done = run_script(
        tmp_path,
        """
        import sys, aliquot, beside

        @aliquot.remote
        def greet():
            print(beside.GREETING)
            print("no newline", end="", file=sys.stderr, flush=True)

        aliquot.get(greet.remote())
        """,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("(greet pid=") and done.stdout.endswith(") hello\n")
    assert done.stderr.endswith(") no newline\n")


def test_the_client_is_left_to_load_while_the_agent_boots(tmp_path):
    script = "import sys; from aliquot import init, util; print(*sys.modules)"
    assert not {"aliquot._client.client", "cloudpickle"} & set(run_script(tmp_path, script).stdout.split())


def test_importing_aliquot_loads_nothing_heavy(tmp_path):
    heavy = "{'numpy', 'asyncio', 'click', 'rich', 'optuna', 'aiohttp', 'highspy', 'kubernetes', 'psutil'}"
    script = f"import sys; from aliquot import *; print(sorted({heavy} & set(sys.modules)))"
    assert run_script(tmp_path, script).stdout == "[]\n"


def test_shutdown_ends_every_process_wakes_waiters_and_allows_another_init(start, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    start()
    began = Gate(tmp_path / "began")
    never = call.remote(lambda: (began.open(), threading.Event().wait()))
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(aliquot.get, never)
        began.wait()
        started = set(psutil.Process().children(recursive=True)) - before
        aliquot.shutdown()
    assert isinstance(waiter.exception(), RaySystemError)
    assert not aliquot.is_initialized()
    assert [process for process in started if is_running(process.pid)] == []

    start()
    assert aliquot.get(call.remote(int, "7")) == 7
    with pytest.raises(ValueError, match="shut down"):
        call.remote(int, never)
    with pytest.raises(RuntimeError, match="ignore_reinit_error"):
        aliquot.init()


def test_init_and_shutdown_leak_no_descriptor_or_thread(start):
    def cycle():
        start()
        aliquot.get(call.remote(int))
        aliquot.shutdown()
        gc.collect()
        return psutil.Process().num_fds(), psutil.Process().num_threads()

    first, *later = [cycle() for _ in range(3)]
    assert all(descriptors <= first[0] and threads <= first[1] for descriptors, threads in later)


def test_an_embedded_runtime_opens_no_tcp_port(start):
    start()
    aliquot.get(call.remote(int))
    family = psutil.Process().children(recursive=True)
    assert [each for process in family for each in process.net_connections("inet")] == []


def test_workers_get_the_environment_and_the_device_list_as_they_were_at_init(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    monkeypatch.setenv("STAGE", "before")
    start(num_gpus=None)
    monkeypatch.setenv("STAGE", "after")
    look = call.options(num_gpus=3).remote(lambda: (os.environ["STAGE"], aliquot.get_gpu_ids()))
    assert aliquot.get(look) == ("before", ["4", "6", "7"])


def test_more_gpus_than_the_list_holds_is_refused_and_init_can_be_tried_again(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4")
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        start(num_gpus=2)
    start(num_gpus=1)
    assert aliquot.cluster_resources()["GPU"] == 1


def test_a_workers_child_process_joins_the_same_runtime(start):
    start(resources={"marker": 1})
    script = "import aliquot; aliquot.init(); print(aliquot.cluster_resources()['marker'])"
    assert aliquot.get(call.remote(subprocess.check_output, [sys.executable, "-c", script])) == b"1.0\n"


def test_a_preloaded_module_is_there_before_any_call_and_each_worker_has_its_own_random_state(start):
    start(preload=["numpy.random"])
    draw = call.options(max_calls=1)
    draws = aliquot.get([draw.remote(lambda: sys.modules["numpy.random"].random()) for _ in range(3)])
    assert len(set(draws)) == 3


def test_a_print_carries_the_name_of_the_function_that_made_it(start, capsys):
    start(num_cpus=1)
    aliquot.get([call.options(name="quiet").remote(int), call.options(name="loud").remote(print, "hello")])
    aliquot.shutdown()
    assert capsys.readouterr().out.startswith("(loud pid=")


def test_a_reference_pickled_in_one_runtime_names_nothing_in_the_next(start):
    start()
    stale = pickle.dumps(aliquot.put("old"))
    start()
    pickle.dumps(aliquot.put("new"))
    with pytest.raises(ObjectLostError, match="shut down"):
        aliquot.get(pickle.loads(stale))


def test_include_dashboard_serves_the_page_at_the_printed_link_until_shutdown(
    start, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("ALIQUOT_TOKEN_FILE", str(tmp_path / "token"))
    session = start(include_dashboard=True, dashboard_port=0, _node_name="mine")
    link, _, token = capsys.readouterr().err.split()[-1].partition("#")
    assert link == f"http://{session.dashboard_url}/"

    with closing(http.client.HTTPConnection(session.dashboard_url)) as connection:
        connection.request("GET", "/state", headers={"Authorization": f"Bearer {token}"})
        assert json.load(connection.getresponse())["nodes"][0]["name"] == "mine"
    aliquot.shutdown()

    with pytest.raises(ConnectionRefusedError):
        connection.connect()
