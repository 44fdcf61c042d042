import asyncio
import functools

import pytest

import aliquot
from aliquot.exceptions import RayTaskError

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote
def count(up_to, then=None):
    for number in range(up_to):
        yield [number] * (100_000 if number == 1 else 1)  # One of them is large enough for the store.
    if then is not None:
        raise then


def firsts(refs):
    return [value[0] for value in aliquot.get(list(refs))]


def test_a_dynamic_call_gives_a_reference_for_each_item():
    dynamic = count.options(num_returns="dynamic")
    refs = aliquot.get(dynamic.remote(3))
    assert isinstance(refs, aliquot.DynamicObjectRefGenerator)
    assert (len(refs), firsts(refs)) == (3, [0, 1, 2])
    assert len(aliquot.get(dynamic.remote(0))) == 0
    assert aliquot.get(aliquot.remote(firsts).remote(dynamic.remote(2))) == [0, 1]


def test_an_async_generator_can_be_dynamic_or_counted():
    @aliquot.remote
    class Source:
        async def items(self):
            yield [0]
            yield [1]

    items = Source.remote().items
    assert firsts(aliquot.get(items.options(num_returns="dynamic").remote())) == [0, 1]
    assert firsts(items.options(num_returns=2).remote()) == [0, 1]


def test_only_a_generator_can_be_dynamic():
    with pytest.raises(ValueError, match="only for generators"):
        aliquot.remote(num_returns="dynamic")(lambda: [1]).remote()


def test_items_before_an_error_stay_good():
    *good, bad = aliquot.get(count.options(num_returns="dynamic").remote(2, KeyError("late")))
    counted = count.options(num_returns=4).remote(2, KeyError("late"))
    assert firsts(good) == firsts(counted[:2]) == [0, 1]
    for ref in (bad, *counted[2:]):
        with pytest.raises(KeyError, match="late") as caught:
            aliquot.get(ref)
        assert isinstance(caught.value, RayTaskError)


def test_a_counted_generator_fills_its_references_in_order():
    assert aliquot.get(count.options(num_returns=1).remote(1)) == [0]
    assert firsts(count.options(num_returns=2).remote(3)) == [0, 1]
    first, missing = count.options(num_returns=2).remote(1)
    assert aliquot.get(first) == [0]
    with pytest.raises(ValueError, match="num_returns=2, but it yielded 1"):
        aliquot.get(missing)


def test_an_error_that_may_be_retried_starts_the_generator_again(tmp_path):
    @aliquot.remote(num_returns="dynamic", retry_exceptions=[OSError])
    def flaky():
        yield [0]
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise OSError
        yield [1]

    assert firsts(aliquot.get(flaky.remote())) == [0, 1]


def test_what_a_decorator_makes_of_a_generator_is_the_result():
    def letters():
        yield from "ab"

    async def async_letters():
        for letter in "ab":
            yield letter

    async def drain():
        return [letter async for letter in async_letters()]

    as_list = functools.wraps(letters)(lambda: list(letters()))
    drained = functools.wraps(async_letters)(lambda: asyncio.run(drain()))
    passed_on = functools.wraps(letters)(lambda: letters())
    assert aliquot.get([aliquot.remote(each).remote() for each in (as_list, drained)]) == [["a", "b"]] * 2
    assert aliquot.get(aliquot.remote(passed_on, num_returns=2).remote()) == ["a", "b"]
