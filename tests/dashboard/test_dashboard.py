import json
import shutil
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from click.testing import CliRunner
from prometheus_client import parser

import aliquot
from aliquot.cli import main
from aliquot.util import placement_group
from tests.observe.work import echo, inside, runtime_elsewhere, started
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("job")


@pytest.fixture(scope="module")
def link(address):
    command = [sys.executable, "-m", "aliquot", "dashboard", "--port", "0", "--address", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()
        server.terminate()


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("no Chromium is on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        errors = []
        page.on("pageerror", errors.append)
        yield page
    assert errors == []


def fetch(link, path, token=None, method="GET"):
    base, _, own = link.partition("#")
    headers = {} if token == "" else {"Authorization": f"Bearer {token or own}"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(base + path, headers=headers, method=method)) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def test_every_fact_takes_the_token_and_nothing_can_be_changed(link):
    assert link.startswith("http://127.0.0.1:")
    for path in ("state", "metrics"):
        assert [fetch(link, path, token)[0] for token in ("", "wrong", "é", None)] == [401, 401, 401, 200]
        assert fetch(link, path, method="POST")[0] == 405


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


def test_the_page_sees_a_share_appear_and_go_and_shows_its_name_as_text(page, link):
    name, requested = "<img src=x onerror=alert(1)>", []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(link)
    page.get_by_text("2 of 2 GPUs free").wait_for()

    actor, _ = started(num_gpus=0.6, name=name)
    _ref = echo.options(num_gpus=2).remote()

    share, bar = page.locator(".share.actor"), page.locator(".bar").first
    assert share.inner_text() == f"0.6 {name}"
    assert share.bounding_box()["width"] == pytest.approx(0.6 * bar.bounding_box()["width"], abs=1)
    page.locator("#waiting").get_by_text(f"held by the actor {name}").wait_for()
    assert page.locator("img").count() == 0

    aliquot.cancel(_ref)
    aliquot.kill(actor)
    page.get_by_text("2 of 2 GPUs free").wait_for()
    assert page.locator(".share").count() == 0
    base, _, token = link.partition("#")
    assert all(url.startswith(base) for url in requested) and token not in page.url


def test_without_its_token_the_page_says_so_and_shows_nothing(page, link):
    page.goto(link.partition("#")[0])

    assert "needs its token" in page.get_by_role("alert").inner_text()
    assert page.locator(".node").count() == 0


def test_64_nodes_of_8_gpus_fit_one_screen_and_one_opens_at_a_click(page, link):
    state = json.loads(fetch(link, "state")[1])
    node = state["nodes"][0]
    state["nodes"] = [
        node | {"node_id": str(n), "name": f"node-{n}", "gpus": node["gpus"] * 4} for n in range(64)
    ]
    page.route("**/state", lambda route: route.fulfill(json=state | {"waiting": []}))
    page.set_viewport_size({"width": 1600, "height": 1000})
    page.goto(link)

    last = page.locator(".node").nth(63)
    assert last.bounding_box()["y"] + last.bounding_box()["height"] < 1000
    last.click()
    assert last.locator(".gpu-id:visible").count() == 8
