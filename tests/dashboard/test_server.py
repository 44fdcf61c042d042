import json

import pytest
from click.testing import CliRunner
from prometheus_client import parser

from aliquot.cli import main
from aliquot.dashboard._jobs import _program
from aliquot.util import placement_group
from aliquot.util.metrics import Gauge
from tests.dashboard.serving import fetch, view
from tests.observe.work import echo, inside, runtime_elsewhere, started
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("job")


def test_every_fact_takes_the_token_and_nothing_can_be_changed(link):
    assert link.startswith("http://127.0.0.1:")
    for path in ("state", "metrics", "pulse", "view/output", "view/stacks", "view/jobs"):
        assert [fetch(link, path, token)[0] for token in ("", "wrong", "é", None)] == [401, 401, 401, 200]
        assert fetch(link, path, method="POST")[0] == 405


@pytest.mark.parametrize(
    ("path", "start"), [("", "<!doctype html>"), ("page.css", ":root"), ("page.js", "//")]
)
def test_the_pages_own_files_need_no_token(link, path, start):
    status, text = fetch(link, path, token="")

    assert status == 200 and text.startswith(start)


def test_metrics_follow_the_shares(link):
    group = placement_group([{"GPU": 0.75}])
    _actor = started(num_gpus=0.5, scheduling_strategy=inside(group))
    _ref = echo.options(num_gpus=3).remote()

    def scrape():
        families = parser.text_string_to_metric_families(fetch(link, "metrics")[1])
        return {
            (
                sample.name,
                *(sample.labels[key] for key in ("gpu", "state", "kind") if key in sample.labels),
            ): sample.value
            for family in families
            for sample in family.samples
        }

    found = eventually(lambda: (found := scrape())["aliquot_waiting", "task"] and found)
    assert [found["aliquot_gpu_share", "0", part] for part in ("held", "reserved", "free")] == [
        0.5,
        0.25,
        0.25,
    ]
    assert (found[("aliquot_up",)], found["aliquot_actors", "ALIVE"]) == (1, 1)


def test_a_collector_whose_runtime_has_ended_reports_that_it_is_down():
    from aliquot.util.prometheus import Collector

    with runtime_elsewhere(num_cpus=1) as address:
        assert Collector(address).collect()[0].samples[0].value == 1

    assert [(family.name, family.samples[0].value) for family in Collector(address).collect()] == [
        ("aliquot_up", 0)
    ]


def test_a_taken_port_and_a_short_token_are_refused(link, address):
    def refusal(port, **env):
        return CliRunner(env=env).invoke(main, ["dashboard", "--port", port, "--address", address]).output

    assert "Address already in use. Choose another" in refusal(link.split(":")[2].partition("/")[0])
    assert "at least 16" in refusal("0", ALIQUOT_DASHBOARD_TOKEN="secret")


def test_the_state_lists_the_actors_and_groups_beside_the_status(link):
    _actor, _group = started(name="listed"), placement_group([{"CPU": 1}], name="reserved")

    state = eventually(lambda: (state := json.loads(fetch(link, "state")[1]))["groups"] and state)

    assert (state["version"], len(state["nodes"]), state["waiting"]) == (1, 1, [])
    assert [row["name"] for row in state["actors"] + state["groups"]] == ["listed", "reserved"]


@pytest.mark.parametrize(
    "query", ["actors?id=learner", "actors?skip=-1", "output?jobs=x", "output?after=1e9"]
)
def test_a_wrong_parameter_is_refused_by_its_value(link, query):
    status, text = fetch(link, f"view/{query}")

    assert status == 400 and repr(query.partition("=")[2]) in text


def test_a_metric_that_is_not_a_number_leaves_the_view_valid_json(link):
    Gauge("diverged").set(float("nan"))

    assert eventually(lambda: view(link, "metrics?text=diverged")["rows"])[0]["values"] == ["NaN"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/env/bin/python -u jobs/train.py --config other.py", "train.py"),
        ("python -m verl.trainer.main_ppo lr=1", "verl.trainer.main_ppo"),
        ("/env/bin/python -c import train.py", "python"),
        ("", "driver"),
    ],
)
def test_a_driver_is_named_after_its_program(command, name):
    assert _program(command) == name
