import itertools

import pytest

import aliquot
from aliquot.util import as_completed, map_unordered
from tests.support import Gate

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote
def run(value):
    return value() if callable(value) else value


def test_a_result_comes_past_a_slow_call_and_each_comes_once(tmp_path):
    gate = Gate(tmp_path / "gate")
    refs = [run.remote(gate.wait), run.remote("quick")]
    results = as_completed(refs, chunk_size=1)

    assert next(results) == "quick"
    gate.open()
    assert list(results) == [None]
    assert list(as_completed(refs, yield_obj_refs=True)) == refs


def test_a_failure_does_not_swallow_the_results_before_it_in_its_chunk():
    results = as_completed([run.remote("kept"), run.remote(lambda: 1 / 0)])

    assert next(results) == "kept"
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_unordered_reads_an_endless_input_only_as_far_as_its_backpressure():
    numbers = itertools.count()
    results = map_unordered(run, numbers, backpressure_size=4, chunk_size=1, timeout=0)

    assert len(set(itertools.islice(results, 10))) == 10
    assert next(numbers) == 13
    assert sorted(map_unordered(run, range(25), backpressure_size=None)) == list(range(25))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: as_completed([], chunk_size=0), "chunk_size must be 1 or more"),
        (lambda: as_completed([], num_returns=2), "instead of num_returns"),
        (lambda: map_unordered(run, [], backpressure_size=0), "backpressure_size must be positive"),
        (lambda: map_unordered(abs, []), "takes a remote function"),
    ],
)
def test_a_wrong_argument_is_refused_before_the_first_result_is_read(call, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        call()
