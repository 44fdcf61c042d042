"""Small things that frameworks take from Ray's insides."""

import importlib
import io
import threading
from types import SimpleNamespace

import pytest

from aliquot._ray import installed, names
from aliquot._ray.hooks.table import BORROWED
from tests.support import eventually


def test_every_name_in_the_table_can_be_imported(alias):
    for module, held in names.MODULES.items():
        if installed.folder() and (installed.library_of(module) or module in BORROWED):  # It is Ray's own.
            continue
        for name in held.keys() - {"TagKey"}:  # That one comes from an installed Ray.
            assert getattr(importlib.import_module(module), name) == names.load(module, name)
    for module, twin in names.MOVED.items():
        assert importlib.import_module(module) is importlib.import_module(twin)


def test_a_process_knows_whether_it_is_a_worker(ray, probe):
    assert ray.get_runtime_context().worker.mode == ray.SCRIPT_MODE
    assert probe()(lambda: ray.get_runtime_context().worker.mode) == ray.WORKER_MODE != ray.SCRIPT_MODE


def test_the_actor_table_says_where_an_actor_is(ray):
    from ray._private.state import actors

    @ray.remote
    class Udf:
        async def run(self):
            return ray.get_runtime_context().get_node_id()

    udf = Udf.remote()
    node, id = ray.get(udf.run.remote()), udf._actor_id.hex()

    assert actors(id)["Address"] == {"NodeID": node, "IPAddress": ray.util.get_node_ip_address()}
    assert id in actors(actor_state_name="ALIVE") and id not in actors(actor_state_name="DEAD")
    assert ray._private.async_compat.has_async_methods(Udf.__ray_actor_class__)
    assert not ray._private.async_compat.has_async_methods(dict)


def test_the_key_value_store_answers_under_rays_names(ray):
    from ray.experimental import internal_kv

    assert internal_kv._internal_kv_initialized()
    assert internal_kv._internal_kv_put(b"key", b"value", namespace="ours") is False
    assert ray.util.kv.get("key", namespace="ours") == b"value"


@pytest.mark.skipif(bool(installed.folder()), reason="an installed Ray has its own Serve")
def test_an_engine_learns_that_it_is_not_a_replica_of_serve(alias):
    from ray import serve

    with pytest.raises(serve.exceptions.RayServeException):
        serve.get_replica_context()


def test_the_timer_averages_over_its_window(alias):
    timer = alias.util.timer._Timer(window_size=2)
    assert timer.mean == timer.mean_throughput == 0
    for seconds in (100, 1, 3):
        timer.push(seconds)
        timer.push_units_processed(10)

    assert (timer.count, timer.mean, timer.mean_throughput) == (3, 2, 5)


def test_log_once_lets_each_key_through_until_it_is_reset(alias):
    assert [alias.util.log_once(key) for key in "aab"] == [True, False, True]
    alias.util.debug.reset_log_once("a")
    assert [alias.util.log_once(key) for key in "ab"] == [True, False]


def test_a_log_monitor_publishes_what_workers_print_until_shutdown(ray, probe):
    from ray._private.log_monitor import LogMonitor, is_proc_alive
    from ray._private.worker import print_worker_logs

    log = io.StringIO()
    publisher = SimpleNamespace(publish_logs=lambda batch: print_worker_logs(batch, log))
    monitor = LogMonitor(
        node_ip_address="", logs_dir="", gcs_client=publisher, is_proc_alive_fn=is_proc_alive
    )
    thread = threading.Thread(target=monitor.run, daemon=True)
    thread.start()

    probe()(lambda: print("loaded"))

    assert eventually(log.getvalue).startswith("(Probe")
    assert log.getvalue().endswith(") loaded\n")
    ray.shutdown()
    thread.join()
