"""The hooks of Ray's libraries that need no installed Ray. `tests/libraries` runs the libraries."""

import math
import os
import queue
from types import SimpleNamespace

import pytest

import aliquot
from aliquot._ray.hooks import cluster, members, network, objects, series, session, small, token
from aliquot.exceptions import ObjectRefStreamEndOfStreamError
from aliquot.experimental import get_local_object_locations
from aliquot.util import state

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote
class Keeper:
    def keep(self, refs):
        self.refs = refs

    def count(self, first, error=None):
        yield first
        if error:
            raise error


def test_an_object_is_out_of_scope_only_when_other_processes_have_let_go_too():
    freed, keeper, kept, dropped = queue.SimpleQueue(), Keeper.remote(), aliquot.put([1]), aliquot.put([2])
    names = [ref.binary() for ref in (dropped, kept)]
    for ref in (kept, dropped):
        objects.add_object_out_of_scope_callback(ref, freed.put)
    aliquot.get(keeper.keep.remote([kept]))

    del kept, ref, dropped
    assert freed.get(timeout=30) == names[0]
    aliquot.get(keeper.__ray_ready__.remote())
    assert freed.empty()
    keeper.keep.remote(None)
    assert freed.get(timeout=30) == names[1]


def test_a_streams_next_items_have_references_before_they_exist():
    keeper = Keeper.remote()
    stream, failing = keeper.count.remote("a"), keeper.count.remote("a", KeyError("b"))

    first, past_the_end = members._get_next_ref_n(stream, 2)
    _, error = members._get_next_ref_n(failing, 2)

    assert aliquot.get(first) == "a"
    with pytest.raises(ObjectRefStreamEndOfStreamError):
        aliquot.get(past_the_end)
    with pytest.raises(KeyError):
        aliquot.get(error)
    assert not stream.is_finished()
    members._consume_next_ref_n(stream, 1)
    assert stream.is_finished()


def test_only_datas_generators_are_sent_how_long_an_item_took():
    def echo():
        yield (yield "first")

    datas = type(echo)(echo.__code__, {"__name__": "ray.data.operators"})

    assert list(objects.with_stats(echo())) == ["first", None]
    assert list(objects.with_stats(datas()))[1].object_creation_dur_s > 0


def test_an_objects_size_and_node_are_known_without_asking():
    small, large = aliquot.put(b"x" * 100), aliquot.put(b"x" * 1_000_000)

    found = get_local_object_locations([small, large])

    assert (found[small]["node_ids"], found[small]["object_size"]) == ([], 100)
    assert found[large]["node_ids"] == [aliquot.get_runtime_context().get_node_id()]
    assert 1_000_000 <= found[large]["object_size"] < 1_001_000


def test_an_actors_labels_are_listed():
    keeper = Keeper.options(_labels={"operator": "read"}).remote()

    assert state.get_actor(keeper._actor_id.hex()).labels == {"operator": "read"}
    with pytest.raises(TypeError, match=r"_labels\['operator'\] must be a string"):
        Keeper.options(_labels={"operator": 1})


def test_the_token_is_shared_by_the_runtimes_processes_and_no_other_passes():
    ask = Keeper.remote().__ray_call__.remote
    headers = aliquot.get(
        ask(lambda _: token.AuthenticationTokenLoader.instance().get_token_for_http_header())
    )

    assert token.validate_authentication_token(headers["authorization"])
    assert not any(map(token.validate_authentication_token, ["", "Bearer ", "Bearer é"]))


def test_the_sessions_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))

    logs = session.this_node().get_logs_dir_path()

    [folder] = tmp_path.iterdir()
    assert logs == str(folder / "logs") and os.stat(folder).st_mode & 0o777 == 0o700


def test_a_cluster_without_an_autoscaler_has_no_node_types():
    assert cluster.get_cluster_config() is cluster.get_max_resources_from_cluster_config() is None


def test_a_deployments_bundles_are_checked_without_reserving_them():
    small.validate_placement_group([{"GPU": 1000}], "PACK", "detached", [{"zone": "a"}])

    for wrong in [([],), ([{"CPU": 1}], "CRAM"), ([{"CPU": 1}], "PACK", None, [{}, {}])]:
        with pytest.raises(ValueError):
            small.validate_placement_group(*wrong)


def points(*pairs):
    return [SimpleNamespace(timestamp=time, value=value) for time, value in pairs]


@pytest.mark.parametrize(
    ("start", "end", "mean"), [(-math.inf, -math.inf, 3), (0, 4, 2), (2, 6, 5), (8, 9, 6), (3, 3, None)]
)
def test_a_gauges_mean_weighs_each_value_by_how_long_it_held(start, end, mean):
    assert series.time_weighted_average_cython(points((1, 0), (2, 2), (3, 6)), start, end, 1 + 1 / 3) == (
        mean and pytest.approx(mean)
    )


def test_gauges_add_up_at_each_change():
    several = [points((1, 1), (3, 0)), points((1.001, 2), (2, 2), (4, 5))]

    assert series.merge_instantaneous_total_cython(several) == [(1, 3), (3, 2), (4, 5)]


@pytest.mark.parametrize("host", ["10.0.0.1", "node", "::1"])
def test_an_address_is_read_as_it_was_built(host):
    assert network.parse_address(network.build_address(host, 80)) == (host, "80")
    assert network.parse_address(host) is None
