"""The page in a real browser. The tests share one browser and one tab, which is why they are in one file."""

import json
import os
import re
import shutil
import signal
import time
import uuid
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from click.testing import CliRunner

import aliquot
from aliquot._wire import messages, queries
from aliquot._wire.security import Security
from aliquot.cli import main
from aliquot.cluster_utils import Cluster
from aliquot.job_submission import JobSubmissionClient
from aliquot.util import placement_group
from aliquot.util.metrics import Gauge
from tests.control.harness import Rig
from tests.dashboard.serving import dashboard, fetch, view
from tests.observe.work import Holder, echo, runtime_elsewhere, started
from tests.support import eventually

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=`alert(1)`>"
DESKTOP, PHONE = {"width": 1600, "height": 1000}, {"width": 360, "height": 740}
GIB = 1 << 30


@pytest.fixture(scope="module")
def tab():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("no Chromium is on the PATH")
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=flags).new_page(viewport=DESKTOP)


@pytest.fixture
def page(tab):
    errors = []

    def note(error):
        errors.append(error.stack)

    tab.on("pageerror", note)
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    tab.remove_listener("pageerror", note)
    tab.set_viewport_size(DESKTOP)
    assert errors == []


@pytest.fixture
def show(page, link, job):
    """Opens a page that is narrowed to the test's own job, since the runtime remembers the earlier ones."""

    def show(**fields):
        fields = {"job": aliquot.get_runtime_context().get_job_id(), **fields}
        base, _, token = link.partition("#")
        address = f"{base}?{'&'.join(map('='.join, fields.items()))}"
        if page.url.startswith(base):  # Much cheaper than loading it again.
            script = "to => { history.pushState(null, '', to); dispatchEvent(new Event('popstate')) }"
            page.evaluate(script, f"{address}#{token}")
        else:
            page.goto(f"{address}#{token}")

    return show


def section(page, title):
    return page.get_by_role("region", name=title, exact=True)


def row(page, title, text):
    return section(page, title).locator("tbody tr").filter(has=page.locator("td:first-child", has_text=text))


def sideways_scroll(page):
    return page.evaluate("document.documentElement.scrollWidth - innerWidth")


def fulfil(route, data):
    route.fulfill(json={"data": data, "read_at": time.time(), "fresh_seconds": 1})


def pretend(page, name, data):
    page.route(f"**/view/{name}?*", lambda route: fulfil(route, data))


def agent_at(address):
    return psutil.Process(int(address.split("-")[2]))


@contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def command_output(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False).output


def crash(actor, *lines):
    def die(_):
        print(*lines, sep="\n")
        os._exit(7)

    with pytest.raises(aliquot.exceptions.RayActorError):
        aliquot.get(actor.__ray_call__.remote(die))


def test_without_its_token_the_page_says_so_and_asks_no_other_site(page, link):
    base, requested = link.partition("#")[0], []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{base}#wrong")
    expect(page.get_by_role("alert")).to_contain_text("needs its token")
    expect(page.locator("main")).to_have_count(0)

    page.goto(link)

    expect(section(page, "GPUs")).to_be_visible()
    assert all(url.startswith(base) for url in requested) and page.url == base


def test_a_share_comes_and_goes_and_a_named_actor_waits_under_its_name(page, show):
    actor, _ = started(num_gpus=0.6, name=MARKUP)
    _waiter = Holder.options(num_gpus=2, name="judge", priority=3).remote()
    show()

    share = page.locator(".share.actor")
    expect(share).to_contain_text(f"0.6 {MARKUP}")
    assert share.bounding_box()["width"] == pytest.approx(
        0.6 * page.locator(".bar").first.bounding_box()["width"], abs=1
    )
    expect(row(page, "Waiting", "actor judge")).to_contain_text(f"held by the actor {MARKUP}")
    expect(row(page, "Waiting", "actor judge").locator("[data-heading=Priority]")).to_have_text("3")
    assert page.locator("img").count() == 0

    aliquot.kill(actor)
    expect(share).to_contain_text(["1 judge", "1 judge"])
    expect(section(page, "Failures")).to_have_count(0)


def test_a_crash_comes_first_with_its_cause_and_its_last_output(page, show):
    linked = "\x1b]8;;file:///run\x1b\\step\x1b]8;;\x07 41\u202e"
    crash(started(name="learner")[0], linked, f"\x1b[31m{MARKUP}\x1b(B\x1b[m")
    show()

    failure = page.locator("main section").first.get_by_role("article")
    expect(failure).to_contain_text(re.compile(r"actor learner died.*exited with code 7"))
    failure.get_by_role("link", name="learner").click()

    expect(section(page, "Cause of death")).to_contain_text("exited with code 7")
    expect(section(page, "Output").get_by_role("log").locator("div")).to_have_text([r"step 41\u202e", MARKUP])


def test_an_actor_that_was_restarted_and_then_killed_did_not_die_of_its_crash(page, show):
    actor, _ = started(max_restarts=1)
    crash(actor)
    aliquot.kill(actor)
    show(view="actor", id=actor._actor_id.hex())

    expect(section(page, "Cause of death")).to_contain_text("kill() was called on it")
    expect(section(page, "Last failure")).to_contain_text("exited with code 7")


def test_deadlocks_and_calls_that_lack_an_argument_are_listed_and_a_stuck_actor_has_a_stack(page, show):
    (left, _), (right, _) = started(name="left"), started(name="right")
    stuck = left.__ray_call__.remote(lambda _: aliquot.get(right.get_from.remote(left)))
    _refs = [echo.options(name="evaluate").remote(stuck) for _ in range(3)]
    _late = Holder.options(name="late").remote(stuck)
    show()

    for name in ("actor left", "actor right"):
        expect(row(page, "Waiting", name)).to_contain_text("The calls wait for each other")
    expect(row(page, "Waiting", "task evaluate × 3")).to_contain_text("Waits for its argument 0")  # noqa: RUF001
    expect(row(page, "Waiting", "actor late")).to_contain_text("constructor's argument 0, which comes from")

    shared = (
        row(page, "Waiting", "actor right").get_by_role("link", name="right").evaluate("link => link.href")
    )
    page.evaluate("sessionStorage.clear()")
    page.goto(shared)
    expect(section(page, "Now")).to_contain_text("a deadlock")
    expect(section(page, "Python stack")).to_contain_text("return aliquot.get(other.pid.remote())")


def test_search_reaches_past_500_actors_and_says_when_nothing_matches(page, show):
    _actors = [Holder.options(name=f"shard-{n}", num_gpus=3).remote() for n in range(520)]
    show(view="actors")
    expect(section(page, "Actors")).to_contain_text("1 to 100 of 520")

    page.get_by_role("searchbox").fill("SHARD-519")
    expect(section(page, "Actors").locator("td:first-child")).to_have_text(["shard-519"])

    page.get_by_role("searchbox").fill("no-such-thing")
    expect(page.locator("main")).to_contain_text("Nothing matches “no-such-thing” among the actors.")
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("main")).to_have_text("Nothing matches “no-such-thing”.")

    page.get_by_role("searchbox").fill("shard-77")
    expect(row(page, "Waiting", "516 more").get_by_role("link").first).to_have_text("shard-77")


def test_selection_and_focus_stay_while_rows_come_go_and_change_places(page, show):
    (first, _), (_kept, _) = started(name="first"), started(name="kept")
    show(view="actors")
    name = section(page, "Actors").get_by_role("link", name="first")
    name.focus()
    row(page, "Actors", "kept").get_by_text("Holder").evaluate(
        "cell => getSelection().selectAllChildren(cell)"
    )

    aliquot.kill(first)
    _pending = Holder.options(name="pending", num_gpus=3).remote()

    expect(section(page, "Actors").locator("td:first-child")).to_have_text(["pending", "kept", "first"])
    expect(name).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "Holder"


def test_rows_say_whose_they_are_and_a_job_can_be_picked(page, show, address):
    first_job = aliquot.get_runtime_context().get_job_id()
    started(name="twin", lifetime="detached", namespace="one")
    aliquot.shutdown()
    aliquot.init(address)
    second_job, (_twin, pid) = aliquot.get_runtime_context().get_job_id(), started(name="twin")
    Gauge("loss").set(0.25)
    show(job="", q="twin")

    owners = section(page, "Actors").locator("td[data-heading=Job]")
    expect(owners).to_have_text([re.compile(f"#{id[-4:]}$") for id in (first_job, second_job)])
    page.get_by_role("combobox", name="Job").select_option(second_job)
    expect(section(page, "Actors").locator("td[data-heading=Pid]")).to_have_text([str(pid)])

    owners.get_by_role("link").click()
    expect(row(page, "Metrics", "loss")).to_contain_text("0.25")
    aliquot.kill(aliquot.get_actor("twin", namespace="one"))


def test_64_gpus_and_long_names_can_be_read_on_a_phone(page, show, link):
    _group = placement_group([{"GPU": 1}], name="g" * 80)
    _waiter = Holder.options(name="w" * 200, num_gpus=3).remote()
    crash(Holder.options(name="a" * 200).remote(), "x" * 400)
    status = eventually(lambda: "w" * 200 in str(status := view(link, "status")) and status)
    node = status["nodes"][0]
    gpus = [node["gpus"][0] | {"id": str(n)} for n in range(64)]
    pretend(page, "status", status | {"nodes": [node | {"gpus": gpus}]})
    page.set_viewport_size(PHONE)
    show()

    for title in ("Failures", "Waiting", "Actors", "Placement groups", "Jobs"):
        expect(section(page, title).locator("td, article").first).to_be_visible()
    last_gpu = page.locator(".gpu", has_text="GPU 63")
    assert last_gpu.bounding_box()["width"] > 120 and sideways_scroll(page) == 0


@pytest.mark.slow
def test_64_nodes_fit_a_screen(page, show, link):
    status = view(link, "status")
    node = status["nodes"][0]
    gpus = [node["gpus"][0] | {"id": str(n)} for n in range(8)]
    nodes = [node | {"node_id": str(n), "name": f"node-{n}", "gpus": gpus} for n in range(64)]
    pretend(page, "status", status | {"nodes": nodes, "waiting": []})
    show()

    tile = page.get_by_role("link", name="node-63")
    assert tile.bounding_box()["y"] + tile.bounding_box()["height"] < DESKTOP["height"]
    tile.click()
    expect(section(page, "GPUs").get_by_role("heading", level=3)).to_have_count(8)


def test_a_lost_node_is_shown_with_what_it_took(page, show, link):
    rig = Rig(CPU=1)
    rig.add_node("far", GPU=2)
    actor = rig.create_actor(GPU=1)
    rig.wait(60)
    rig.report("far", messages.NodeLost("its agent died"))
    pretend(page, "failures", rig.ask(queries.Search("failures")))
    pretend(page, "status", view(link, "status") | {"lost_nodes": rig.ask(queries.Status({}))["lost_nodes"]})
    show()

    expect(section(page, "Failures")).to_contain_text(
        re.compile(f"far was lost.*1 actor: {actor.name}.*2 GPUs")
    )
    expect(page.locator(".node.lost")).to_contain_text(re.compile("Lost at .*with 2 GPUs. Its agent died"))


def test_an_open_page_keeps_its_output_when_the_runtime_forgets_it(page, show):
    def answer(route):
        is_first = "after=" not in route.request.url
        lines = [{"key": 0, "text": "epoch 1"}] if is_first else []
        fulfil(route, {"lines": lines, "cursor": 1, "is_cut": not is_first})

    page.route("**/view/output?*", answer)
    show(view="job", id=aliquot.get_runtime_context().get_job_id())

    expect(page.get_by_role("log").locator("div")).to_have_text(["epoch 1", "… lines may be missing here …"])


def test_after_the_end_a_list_has_the_overviews_rows_and_the_banner_has_their_age(page, show, link):
    _actors = [Holder.options(name=f"shard-{n}", num_gpus=3).remote() for n in range(12)]
    show()
    expect(section(page, "Actors")).to_contain_text("See all 12")
    pulse = json.loads(fetch(link, "pulse")[1])
    later = {"condition": "ended", "seen_at": pulse["now"] + 600, "missed_at": pulse["now"] + 601}
    page.route("**/pulse", lambda route: route.fulfill(json=pulse | later))
    expect(page.get_by_role("alert")).to_contain_text(re.compile("Ended at .* it was read between"))

    page.get_by_role("link", name="See all 12").click()

    expect(section(page, "Actors")).to_contain_text(re.compile("shard-9.*Only 10 rows had been read"))


def test_a_nodes_page_draws_each_gpus_hour_and_its_faults(page, show, link):
    _actor = started(name="greedy", num_gpus=0.25)
    status, now = view(link, "status"), time.time()
    node = status["nodes"][0]
    greedy = {"kind": "actor", "name": "greedy", "share": 0.25, "worker_id": "1", "group": None, "job_id": ""}
    greedy |= {"memory_used": 30 * GIB, "budget": 20 * GIB, "over_share": True}
    node["gpus"][0] |= {"shares": [greedy], "memory_used": 40 * GIB, "memory_total": 80 * GIB}
    node["gpus"][1] |= {"failure": "it has fallen off the bus (Xid 79)"}
    pretend(page, "status", status)
    readings = [[2500, 0, 5000, 9000, True, False], [0, 0, -1, -1, False, True]]
    pretend(page, "gpus", [[now - 3590 + 10 * n, readings] for n in range(360)])
    show(view="node", id=node["node_id"])

    first, second = (section(page, "GPUs").locator(".node").nth(n) for n in range(2))
    expect(first).to_contain_text("greedy is over its budget on GPU 0: it uses 30 GiB of 20 GiB")
    expect(first.locator("figcaption span")).to_contain_text(["0.25 held", "50% of memory", "90% busy"])
    expect(second).to_contain_text("GPU 1 has failed, and gets no work: it has fallen off the bus")
    plot, held = first.locator("svg").bounding_box(), first.locator(".area.held").bounding_box()
    assert (held["width"], held["height"]) == pytest.approx((plot["width"], plot["height"] / 4), abs=3)


@pytest.mark.slow
def test_a_stalled_connection_marks_the_page_stale_until_it_moves_again(page, show):
    show()
    expect(page.get_by_role("status")).to_have_text("Live")
    held = []
    page.route("**/pulse", lambda route: held.append(route))

    expect(page.get_by_role("alert")).to_contain_text("No answer since")
    expect(page.locator("main.old")).to_contain_text("GPU 0")

    held[0].continue_()
    page.unroute("**/pulse")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_frozen_an_ended_and_a_new_runtime_are_each_announced(page):
    scope = {"ALIQUOT_SCOPE": uuid.uuid4().hex}
    alert, old = page.get_by_role("alert"), page.locator("main.old")
    with ExitStack() as first_runtime, ExitStack() as stack:
        agent = agent_at(
            first_runtime.enter_context(runtime_elsewhere(scope, num_cpus=1, _node_name="before"))
        )
        server, link = stack.enter_context(dashboard(env=scope))
        page.goto(link)
        expect(page.locator(".node")).to_contain_text("before")

        with frozen(agent):
            assert "aliquot_up 0.0" in fetch(link, "metrics")[1]
            expect(alert).to_contain_text("No answer since")
        expect(alert).to_have_count(0)

        first_runtime.close()
        expect(alert).to_contain_text(re.compile(r"Ended (at|between) \d\d:\d\d:\d\d"))
        page.reload()
        expect(old).to_contain_text("before")

        agent = agent_at(stack.enter_context(runtime_elsewhere(scope, num_cpus=1, _node_name="after")))
        expect(alert).to_contain_text("This is a new runtime")
        expect(page.locator("main:not(.old) .node")).to_contain_text("after")

        with frozen(agent):
            page.wait_for_event("request", lambda request: request.url.endswith("/pulse"))
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 0
        expect(alert.first).to_contain_text("The runtime may still be running")


@pytest.mark.slow
def test_a_heads_page_shows_a_draining_and_a_lost_node_and_follows_a_submitted_jobs_log(
    page, tmp_path, monkeypatch
):
    monkeypatch.setenv("ALIQUOT_TOKEN", uuid.uuid4().hex)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    aliquot.shutdown()
    with Cluster(initialize_head=True, connect=True, head_node_args={"dashboard_port": 0}) as cluster:
        node = cluster.add_node(num_gpus=1, node_name="doomed")
        _actor = started(name="rollout", num_gpus=1)
        link = f"http://{cluster.webui_url}/#{Security.from_environment().view_token}"
        command = f"echo begun; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo 'KeyError: lr'; exit 3"
        JobSubmissionClient(f"http://{cluster.webui_url}").submit_job(
            entrypoint=command, submission_id="sweep", runtime_env={"env_vars": {"KEY": "hunter2"}}
        )
        command_output("drain", "doomed", "--no-wait", "--deadline=600", "--reason=new fans")
        page.goto(link)

        expect(page.locator(".node", has_text="doomed")).to_contain_text(re.compile("draining.*New fans"))
        assert re.search(r"! draining, until .*: new fans", command_output("status"))
        assert re.search(r'aliquot_node_draining{node="doomed".*} 1.0', fetch(link, "metrics")[1])

        cluster.remove_node(node, allow_graceful=False)

        expect(section(page, "Failures")).to_contain_text(
            re.compile("doomed was lost.*1 actor: rollout.*1 GPU")
        )
        expect(page.locator(".node", has_text="doomed")).to_contain_text("Lost at")
        assert re.search(r"Lost nodes\s+doomed, at ", command_output("status"))

        section(page, "Jobs").get_by_role("link", name="sweep").click()
        lines = section(page, "Output").get_by_role("log").locator("div")
        expect(lines).to_have_text(["begun"])
        (tmp_path / "go").touch()
        expect(lines).to_have_text(["begun", "KeyError: lr"])
        expect(section(page, "Failures")).to_contain_text("failed with exit code 3")
        assert "hunter2" not in fetch(link, "view/jobs")[1]

    expect(page.get_by_role("alert")).to_contain_text("Ended")


@pytest.mark.slow
def test_a_programs_own_page_announces_its_end_and_the_next_program(
    page, start, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("ALIQUOT_TOKEN_FILE", str(tmp_path / "token"))
    address = start(include_dashboard=True, dashboard_port=0, _node_name="before").dashboard_url
    page.goto(capsys.readouterr().err.split()[-1])
    expect(page.locator(".node")).to_contain_text("before")

    aliquot.shutdown()
    expect(page.get_by_role("alert")).to_contain_text("Ended")
    expect(page.locator("main.old .node")).to_contain_text("before")

    start(include_dashboard=True, dashboard_port=int(address.rpartition(":")[2]), _node_name="after")
    expect(page.get_by_role("alert")).to_contain_text("This is a new runtime")
    expect(page.locator("main:not(.old) .node")).to_contain_text("after")


@pytest.mark.slow
def test_a_restarted_head_is_announced_with_its_time_and_counted(page, tmp_path, monkeypatch):
    monkeypatch.setenv("ALIQUOT_TOKEN", uuid.uuid4().hex)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    aliquot.shutdown()
    with Cluster(initialize_head=True, head_node_args={"dashboard_port": 0}) as cluster:
        cluster.add_node(node_name="survivor")
        link = f"http://{cluster.webui_url}/#{Security.from_environment().view_token}"
        port = int(cluster.webui_url.rpartition(":")[2])
        page.goto(link)
        expect(section(page, "Nodes")).to_contain_text("survivor")

        cluster.remove_node(cluster.head_node, allow_graceful=False)
        killed_at = time.time()
        cluster.add_node(dashboard_port=port)

        expect(page.get_by_role("alert")).to_contain_text("The head was restarted")
        expect(page.locator("main:not(.old)")).to_contain_text(re.compile("head restarted at.*survivor"))
        assert killed_at < view(link, "status")["head"]["started_at"] < time.time()
        assert "aliquot_head_restarts 1.0" in fetch(link, "metrics")[1]
