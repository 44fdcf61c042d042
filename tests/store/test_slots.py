"""Large values that pass between processes with no word to the agent, and arrays built in the store."""

import multiprocessing
import os

import numpy as np
import pytest

import aliquot
from aliquot._client import current
from aliquot._core import LocalBlob
from aliquot.util import empty_in_store
from tests.store.figures import stored
from tests.support import eventually

KB, MB = 1000, 1_000_000
CAPACITY = 24 * MB
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@aliquot.remote(num_cpus=0)
class Peer:
    def call(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def echo(self, value):
        return value

    def keep(self, value):
        self.kept = value

    def values_kept(self):
        return values_of(self.kept)


@pytest.fixture(scope="module")
def shared_peer(_module_runtime):
    aliquot.shutdown()
    aliquot.init(num_cpus=1, num_gpus=0, object_store_memory=CAPACITY)
    return Peer.remote()


@pytest.fixture
def peer(shared_peer):
    yield shared_peer
    aliquot.get(shared_peer.keep.remote(None))
    eventually(lambda: stored()["objects"] == stored()["pinned"] == 0)


def filled(number, size=200 * KB):
    return np.full(size, number, np.uint8)


def built(number, size=2 * MB):
    array = empty_in_store(size, np.uint8)
    array[:] = number
    return array


def values_of(array):
    return np.flatnonzero(np.bincount(array)).tolist()


def churn(peer, size=200 * KB):
    """Write over every free slot that this size fits."""
    refs = [peer.echo.remote(filled(255, size)) for _ in range(min(20, 8 * MB // size))]
    assert all(values_of(array) == [255] for array in aliquot.get(refs))


@pytest.fixture
def fork():
    """`fork(function)` forks, and returns a way to have the child call the function and end."""

    def fork(function):
        ours, theirs = multiprocessing.Pipe()
        if not (child := os.fork()):
            try:
                ours.close()
                theirs.recv()
                theirs.send(function())
            finally:
                os._exit(0)
        theirs.close()

        def ask():
            ours.send("now")
            os.waitpid(child, 0)
            return ours.recv()

        return ask

    return fork


@pytest.mark.parametrize(
    "wrap", [lambda array: [array], lambda array: [array, {1}]], ids=["plain", "pickled"]
)
def test_large_arguments_and_results_pass_without_a_request_to_the_agent(peer, monkeypatch, wrap):
    requests, asked = current.client().requests, []
    request = requests.request
    monkeypatch.setattr(requests, "request", lambda build: asked.append(build) or request(build))

    def passes_unasked(number):
        asked.clear()
        given = wrap(filled(number))
        ref = peer.echo.remote(aliquot.put(given) if number % 2 else given)
        assert values_of(aliquot.get(ref)[0]) == [number]
        return not asked and type(ref._contained[0]) is LocalBlob

    eventually(lambda: all(map(passes_unasked, range(10))))  # The first calls have the agent open slots.


def test_an_array_keeps_its_values_after_its_reference_has_gone_and_the_slots_are_reused(peer):
    churn(peer)
    here = aliquot.get(peer.echo.remote(filled(1)))
    aliquot.get([peer.keep.remote(filled(2)) for _ in range(2)])

    churn(peer)

    assert (values_of(here), aliquot.get(peer.values_kept.remote())) == ([1], [2])


def test_a_forked_child_keeps_an_array_that_its_parent_has_dropped(peer, fork):
    churn(peer)
    arrays = [aliquot.get(peer.echo.remote(filled(1)))]
    ask = fork(lambda: values_of(arrays[0]))
    arrays.clear()

    churn(peer)

    assert ask() == [1]


def test_what_a_reader_writes_shows_in_no_later_value_in_that_slot(peer):
    def send_and_spoil(number):
        pieces = aliquot.get(aliquot.put([filled(number, 90 * KB) for _ in range(3)]))
        found = values_of(pieces[-1])
        pieces[-1][:] = 255  # A small array past the first 100 KiB is a writable view.
        return found

    assert [send_and_spoil(number) for number in range(5)] == [[number] for number in range(5)]


def test_large_values_arrive_by_position_by_keyword_and_by_reference(peer):
    def look(*args, **kwargs):
        return [values_of(array) for array in (*args, *kwargs.values())]

    for _ in range(2):  # The second call of each shape takes the compiled path.
        ref = peer.call.remote(look, filled(1), aliquot.put(filled(2)), a=filled(3), b=aliquot.put(filled(4)))
        assert aliquot.get(ref) == [[1], [2], [3], [4]]
        assert values_of(aliquot.get(peer.echo.remote(value=filled(5)))) == [5]
        assert values_of(aliquot.get(peer.echo.remote(value=aliquot.put(filled(6))))) == [6]


def test_a_result_outlives_its_killed_maker_whose_own_slots_are_freed(peer):
    victim = Peer.remote()
    churn(victim)
    result = victim.echo.remote(filled(1))
    aliquot.get(victim.keep.remote(filled(2)))
    aliquot.get(victim.call.remote(lambda: setattr(np, "own", (aliquot.put(filled(3)), built(4)))))

    aliquot.kill(victim)

    eventually(lambda: (stored()["objects"], stored()["pinned"]) == (1, 0))
    churn(peer)
    assert values_of(aliquot.get(result)) == [1]


def test_values_in_slots_count_against_the_limit_and_are_spilled(peer):
    churn(peer, MB)
    refs = [peer.echo.remote(filled(number, MB)) for number in range(40)]
    aliquot.wait(refs, num_returns=len(refs))

    assert stored()["used"] <= CAPACITY
    assert stored()["spilled"] >= 16 * MB
    assert [values_of(aliquot.get(ref)) for ref in refs] == [[number] for number in range(40)]


@pytest.mark.parametrize("size", [2 * MB, CAPACITY + MB], ids=["in memory", "on disk"])
def test_an_array_built_in_the_store_is_not_copied_and_later_writes_stay_here(peer, size):
    array = built(1, size)
    ref = aliquot.put({"step": 1, "data": array.reshape(2, -1)})
    assert stored()["objects"] == 1
    array[:10] = 2

    assert values_of(aliquot.get(ref)["data"].ravel()) == [1]
    assert aliquot.get(peer.call.remote(values_of, array)) == [1, 2]
    del ref
    churn(peer, 2 * MB)
    assert values_of(array) == [1, 2]


def test_what_a_reader_writes_to_one_view_of_a_built_array_shows_in_no_other(peer):
    array = built(1)
    read_only, writable = aliquot.get(aliquot.put([array, array.view(np.recarray)]))
    writable[:] = 2

    assert values_of(read_only) == [1]


def test_a_result_built_in_the_store_is_the_blob_that_the_caller_reads(peer):
    def build_and_keep():
        np.kept = built(1)
        return np.kept

    ref = peer.call.remote(build_and_keep)
    assert values_of(aliquot.get(ref)) == [1]
    assert stored()["objects"] == 1
    aliquot.get(peer.call.remote(lambda: vars(np).pop("kept").fill(2)))
    assert values_of(aliquot.get(ref)) == [1]


def test_after_a_fork_each_side_has_its_own_copy_of_an_unsent_array(peer, fork):
    array = built(1)
    ask = fork(lambda: values_of(array))
    array[:] = 2

    assert values_of(aliquot.get(aliquot.put(array))) == [2]
    assert ask() == [1]


@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [(-1, float, ValueError), (2.5, float, TypeError), (3, object, TypeError), (2**70, "u1", ValueError)],
)
def test_empty_in_store_refuses_what_the_store_cannot_hold(shape, dtype, error):
    with pytest.raises(error):
        empty_in_store(shape, dtype)
