import pickle

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import aliquot
from aliquot.util.metrics import Counter, Gauge, Histogram
from aliquot.util.prometheus import Collector
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("runtime")


def scraped(name, by=None, **options):
    """The values of a name on the page: sorted, or in a dict by one label."""
    registry = CollectorRegistry()
    registry.register(Collector(**options))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return {each.labels[by]: each.value for each in samples} if by else sorted(each.value for each in samples)


def test_counters_add_up_and_gauges_keep_the_last_value_for_each_tag():
    tokens = Counter("vllm:tokens", tag_keys=("model",)).set_default_tags({"model": "small"})
    waiting = Gauge("waiting")
    for value in (3, np.float32(4), np.int64(1)):
        tokens.inc(value)
        waiting.set(value)
    tokens.inc(tags={"model": 'a "big"\none'})
    waiting.set(None)

    assert scraped("ray_vllm_tokens_total", by="model") == {"small": 8, 'a "big"\none': 1}
    assert scraped("ray_waiting") == [1]


@pytest.mark.parametrize("name", ["ray_local", "aliquot_nodes"])
def test_a_series_is_on_one_nodes_page_alone(name):
    Gauge("local").set(1)

    assert scraped(name, node_id=aliquot.nodes()[0]["NodeID"]) == [1]
    assert scraped(name, node_id="another") == []


def test_a_histogram_counts_a_value_on_a_boundary_below_it():
    delay = Histogram("delay", boundaries=[5, 1])
    for value in (0.5, 1, 3, 9):
        delay.observe(value)

    assert scraped("ray_delay_bucket", by="le") == {"1.0": 2, "5.0": 3, "+Inf": 4}
    assert scraped("ray_delay_count") + scraped("ray_delay_sum") == [4, 13.5]


def test_gpu_tasks_whose_processes_end_at_once_lose_no_count():
    batches = Counter("batches")

    aliquot.get([aliquot.remote(lambda: batches.inc()).options(num_gpus=1).remote() for _ in range(4)])

    eventually(lambda: scraped("ray_batches_total") == [4])


def test_each_actor_has_its_own_gauge_until_it_dies():
    @aliquot.remote(num_cpus=0)
    class Engine:
        def __init__(self, queued):
            Gauge("queued").set(queued)

    engines = [Engine.remote(2), Engine.remote(5)]
    eventually(lambda: scraped("ray_queued") == [2, 5])

    aliquot.kill(engines[0])

    eventually(lambda: scraped("ray_queued") == [5])


def test_a_metric_keeps_its_default_tags_when_it_is_sent():
    delay = Histogram("delay", "Seconds", [1], ("a",)).set_default_tags({"a": "x"})

    assert pickle.loads(pickle.dumps(delay)).info == {
        "name": "delay",
        "description": "Seconds",
        "tag_keys": ("a",),
        "default_tags": {"a": "x"},
        "boundaries": [1],
    }


@pytest.mark.parametrize(
    ("mistake", "error", "complaint"),
    [
        (lambda: Gauge(""), ValueError, "name is empty"),
        (lambda: Gauge("x", tag_keys="a"), TypeError, "tuple of strings"),
        (lambda: Gauge("x").set("1"), TypeError, "must be a number"),
        (lambda: Gauge("x", tag_keys=("a",)).set(1), ValueError, r"Missing value for tag key\(s\): a"),
        (lambda: Gauge("x", tag_keys=("a",)).set(1, {"a": 1}), TypeError, "must be strings"),
        (lambda: Gauge("x").set_default_tags({"a": "b"}), ValueError, "no tag 'a'"),
        (lambda: Counter("x").inc(0), ValueError, "above 0"),
        (lambda: Counter("x").inc(float("nan")), ValueError, "above 0"),
        (lambda: Histogram("x"), ValueError, "needs boundaries"),
        (lambda: Histogram("x", boundaries=[0, 1]), ValueError, "needs boundaries"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(mistake, error, complaint):
    with pytest.raises(error, match=complaint):
        mistake()


def test_a_name_that_prometheus_cannot_take_warns_and_records_nothing():
    with pytest.warns(UserWarning, match="Invalid metric name"):
        Gauge("per-step").set(1)

    assert scraped("ray_per_step") == []


def test_what_is_recorded_before_init_arrives_after_it(start):
    aliquot.shutdown()
    Counter("early").inc(2)
    assert not aliquot.is_initialized()

    start()

    assert scraped("ray_early_total") == [2]
