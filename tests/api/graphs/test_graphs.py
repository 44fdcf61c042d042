import asyncio
import collections
import dataclasses
import pickle
import sys

import pytest

import aliquot
from aliquot.dag import InputNode, MultiOutputNode
from aliquot.exceptions import (
    ActorDiedError,
    RayCgraphCapacityExceeded,
    RayChannelError,
    RayChannelTimeoutError,
)
from tests.support import Gate

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote
def pair(first, second=None):
    return first, second


@aliquot.remote
class Log:
    def __init__(self, *entries):
        self.entries = list(entries)

    def add(self, entry):
        self.entries.append(entry)
        return list(self.entries)

    def call(self, function):
        return function()

    @aliquot.method(num_returns=2)
    def split(self, number):
        return divmod(number, 10)


@pytest.fixture(scope="module")
def _log():
    return []


@pytest.fixture
def log(_log):
    _log[:] = _log or [Log.remote()]
    _log[0].__ray_call__.remote(lambda self: self.entries.clear())
    return _log[0]


def test_binding_runs_nothing_and_a_shared_node_runs_once_for_each_input(log):
    with InputNode() as given:
        shared = log.add.bind(given)
        graph = pair.bind(shared, second=shared)
    assert aliquot.get(graph.execute("a")) == (["a"], ["a"])
    assert aliquot.get(graph.execute("b")) == (["a", "b"], ["a", "b"])


def test_parts_of_the_input_are_arguments_or_parts_of_a_single_one():
    with InputNode() as given:
        graph = pair.bind(given[0], given["size"])
    assert aliquot.get(graph.execute("x", size=3)) == ("x", 3)
    assert aliquot.get(graph.execute({0: "y", "size": 4})) == ("y", 4)
    with pytest.raises(ValueError, match="'size'"):
        graph.execute("x", "y")
    assert aliquot.get(pair.bind(given.imag).execute(2j)) == (2, None)


def test_a_node_inside_a_container_arrives_as_a_reference():
    nested, _ = aliquot.get(pair.bind({"inner": [pair.bind(1)]}).execute())
    assert aliquot.get(nested["inner"]) == [(1, None)]


def test_a_bound_class_is_created_for_each_run_and_gets_its_calls_in_order():
    actor = Log.bind(pair.bind(0))
    actor.add.bind(1)
    last = actor.add.options(name="last").bind(2)
    assert (last.get_options(), last.get_args()) == ({"name": "last"}, (2,))
    assert aliquot.get([last.execute(), last.execute()]) == [[(0, None), 1, 2]] * 2


def test_a_graph_runs_in_another_process_and_may_be_deeper_than_the_stack(log):
    graph = pair.bind(pair.bind(1))
    assert aliquot.get(aliquot.remote(lambda node: aliquot.get(pair.bind(node).execute())).remote(graph))
    node = 0
    for _ in range(sys.getrecursionlimit() + 10):
        node, _ = log.split.bind(node)
    assert aliquot.get(node.execute()) == 0


def test_mistakes_are_refused_where_they_are_made(log):
    with pytest.raises(TypeError, match="first"):
        pair.bind()
    with pytest.raises(ValueError, match="only one InputNode"):
        pair.bind(InputNode(), InputNode()).execute(1)
    with pytest.raises(ValueError, match="constructor"):
        Log.bind(InputNode())
    with pytest.raises(AttributeError):
        Log.bind().missing.bind()
    with pytest.raises(NotImplementedError, match="pair"):
        pair.bind(InputNode()).experimental_compile()
    with pytest.raises(ValueError, match="InputNode"):
        log.add.bind(1).experimental_compile()
    with pytest.raises(ValueError, match="container"):
        log.add.bind([InputNode()]).experimental_compile()
    with pytest.raises(ValueError, match="nixl"):
        log.add.bind(1).with_tensor_transport("nixl")
    with pytest.raises(ValueError, match="input cannot travel by nccl"):
        log.add.bind(InputNode().with_tensor_transport("nccl")).experimental_compile()
    assert pickle.loads(pickle.dumps(InputNode()[0])).execute(["kept"]) == "kept"


def test_a_compiled_graph_calls_each_actor_in_the_order_of_binding(log):
    with InputNode() as given:
        tens, units = log.split.bind(given[0])
        first, second = log.add.bind(tens), log.add.bind(units)
        compiled = MultiOutputNode([second, first]).experimental_compile()
    outputs = compiled.execute(42)
    assert [output.get() for output in outputs] == aliquot.get(outputs) == [[4, 2], [4]]
    with pytest.raises(TypeError):
        compiled.execute("not a number")[0].get()
    assert aliquot.get(compiled.execute(13)[0]) == [4, 2, 1, 3]
    compiled.teardown()
    with pytest.raises(RayChannelError):
        compiled.execute(1)
    assert aliquot.get(log.add.remote(0))[-1] == 0


def test_a_compiled_graph_keeps_its_limits(tmp_path):
    gate, actor = Gate(tmp_path / "gate"), Log.remote()
    compiled = actor.call.bind(InputNode()).experimental_compile(_max_inflight_executions=1)
    held = compiled.execute(gate.wait)
    with pytest.raises(RayChannelTimeoutError):
        held.get(timeout=0)
    with pytest.raises(RayCgraphCapacityExceeded):
        compiled.execute(int)
    gate.open()
    held.get()
    assert compiled.execute(int).get() == 0
    compiled.teardown(kill_actors=True)
    with pytest.raises(ActorDiedError):
        aliquot.get(actor.add.remote(1))


def test_a_compiled_graph_can_be_awaited(log):
    compiled = log.add.bind(InputNode()).experimental_compile(enable_asyncio=True)

    async def run():
        return await (await compiled.execute_async(5))

    assert asyncio.run(run()) == [5]


def test_a_node_inside_a_named_tuple_or_a_dataclass_becomes_its_reference(runtime):
    Pair = collections.namedtuple("Pair", "left right")
    Box = dataclasses.make_dataclass("Box", ["content"], frozen=True)
    three = aliquot.remote(lambda: 3).bind()
    add = aliquot.remote(lambda box: aliquot.get(box.content.left) + box.content.right)

    assert aliquot.get(add.bind(Box(Pair(three, 4))).execute()) == 7
