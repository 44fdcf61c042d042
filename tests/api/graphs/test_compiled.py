import asyncio
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import aliquot
from aliquot._client import current
from aliquot.dag import InputNode, MultiOutputNode
from aliquot.exceptions import ActorDiedError, ActorUnavailableError, GetTimeoutError, TaskTimeoutError
from tests.support import Gate, eventually

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote
class Stage:
    def add(self, *values, **named):
        return sum([*values, *named.values()])

    def apply(self, function, *values):
        return function(*values)

    def open_stages(self):
        return len(current.worker.stages)


@pytest.fixture(scope="module")
def _stages():
    return []


@pytest.fixture
def stages(_stages):
    _stages[:] = _stages or [Stage.remote() for _ in range(3)]
    return _stages


def test_values_pass_from_actor_to_actor_while_the_driver_is_stopped(stages, tmp_path):
    driver, done = os.getpid(), tmp_path / "done"
    status = Path(f"/proc/{driver}/status")
    watchdog = f"until [ -e {done} ] || [ $((n += 1)) = 2000 ]; do sleep 0.01; done; kill -CONT {driver}"

    def stop_driver(value):
        os.kill(driver, signal.SIGSTOP)
        while "State:\tT" not in status.read_text():
            time.sleep(0.001)
        return value

    def driver_is_stopped(value):
        is_stopped = "State:\tT" in status.read_text()
        done.touch()
        return value, is_stopped

    first, second, third = stages
    node = third.apply.bind(driver_is_stopped, second.add.bind(first.apply.bind(stop_driver, InputNode()), 1))
    compiled = node.experimental_compile()
    with subprocess.Popen(["sh", "-c", watchdog]):
        assert compiled.execute(1).get() == (2, True)


@pytest.mark.parametrize("size", [1, 1_000, 200_000])
def test_a_diamond_gives_each_of_many_overlapping_runs_its_own_values(stages, size):
    first, left, right = stages
    with InputNode() as given:
        shared = first.add.bind(given, 1)
        joined = first.add.bind(left.add.bind(shared, shared), more=right.add.bind(shared, given))
        compiled = MultiOutputNode([joined, shared, shared]).experimental_compile()

    runs = [compiled.execute(np.full(size, run)) for run in range(8)]

    for run, outputs in reversed(list(enumerate(runs))):
        assert [set(array) for array in aliquot.get(outputs)] == [{4 * run + 3}, {run + 1}, {run + 1}]


def test_references_arrive_as_values_and_those_inside_values_stay_good(stages):
    first, second, _ = stages
    boxed = first.apply.bind(lambda *numbers: [aliquot.put(sum(numbers))], InputNode(), aliquot.put(10))
    compiled = second.apply.bind(list, boxed).experimental_compile()

    (inner,) = compiled.execute(aliquot.put(1)).get()
    compiled.teardown()

    assert aliquot.get(inner) == 11


def test_an_error_fails_only_what_depends_on_it_and_only_in_its_run(stages):
    first, second, third = stages
    with InputNode() as given:
        inverse = second.add.bind(first.apply.bind(lambda number: 1 / number, given), 1)
        compiled = MultiOutputNode([inverse, third.add.bind(given), third.add.bind(7)]).experimental_compile()

    failed, *rest = compiled.execute(0)

    with pytest.raises(ZeroDivisionError, match=r"^Stage\.apply\(\) failed"):
        failed.get()
    assert aliquot.get(rest) == [0, 7]
    with pytest.raises(TypeError, match="pickle"):
        compiled.execute(each for each in ())
    assert aliquot.get(compiled.execute(2)) == [1.5, 2, 7]


def test_async_and_threaded_actors_take_part():
    @aliquot.remote
    class Slower:
        async def wait(self, turns):
            for _ in range(turns):
                await asyncio.sleep(0)
            return 10 // turns

    slower, threaded = Slower.remote(), Stage.options(max_concurrency=2).remote()
    compiled = threaded.add.bind(slower.wait.bind(InputNode()), 1).experimental_compile()

    *runs, failed = (compiled.execute(turns) for turns in (10, 5, 1, 0))

    assert aliquot.get(runs) == [2, 3, 11]
    with pytest.raises(ZeroDivisionError):
        failed.get()


def test_a_dead_actor_in_the_middle_fails_the_run_and_a_restarted_one_serves_the_next(stages):
    first, _, last = stages
    middle = Stage.options(max_restarts=1).remote()
    node = middle.apply.bind(lambda number: number or os._exit(1), first.add.bind(InputNode()))
    compiled = last.add.bind(node, 1).experimental_compile()

    with pytest.raises(ActorUnavailableError, match="exited with code 1"):
        compiled.execute(0).get(timeout=30)
    assert compiled.execute(1).get(timeout=30) == 2
    for number in (0, 1):
        with pytest.raises(ActorDiedError, match="exited with code 1"):
            compiled.execute(number).get(timeout=30)
    with pytest.raises(ActorDiedError):
        node.experimental_compile()


def test_a_late_run_is_explained_and_outlasts_the_teardown(stages, tmp_path):
    gate, (first, second, _) = Gate(tmp_path / "gate"), stages
    compiled = second.apply.bind(str, first.apply.bind(InputNode())).experimental_compile()
    result = compiled.execute(lambda: [(tmp_path / "began").touch(), gate.wait(), 5][-1])
    eventually((tmp_path / "began").exists)

    with pytest.raises(
        GetTimeoutError, match=r"goes through the actor Stage, which is busy with Stage\.apply"
    ):
        aliquot.get(result, timeout=0.02)
    with pytest.raises(aliquot.exceptions.RayChannelTimeoutError):
        aliquot.get(result, timeout=0)
    assert "busy with Stage.apply" in aliquot.explain(result)
    compiled.teardown()
    gate.open()

    assert result.get() == "5"
    eventually(lambda: aliquot.get([stage.open_stages.remote() for stage in (first, second)]) == [0, 0])


def test_actors_forget_the_graph_of_a_process_that_died(stages):
    @aliquot.remote(max_retries=0)
    def compile_and_die(stage):
        compiled = stage.add.bind(InputNode()).experimental_compile()
        os._exit(compiled.execute(3).get())

    with pytest.raises(aliquot.exceptions.WorkerCrashedError, match="code 3"):
        aliquot.get(compile_and_die.remote(stages[2]))
    eventually(lambda: aliquot.get(stages[2].open_stages.remote()) == 0)


def test_a_methods_timeout_is_honoured(stages, tmp_path):
    gate = Gate(tmp_path / "gate")
    compiled = stages[0].apply.options(timeout=0.02).bind(InputNode()).experimental_compile()

    with pytest.raises(TaskTimeoutError):
        compiled.execute(gate.wait).get()
    gate.open()


def test_an_actor_serves_the_calls_that_make_a_graphs_arguments(stages, tmp_path):
    gate, (first, second, _) = Gate(tmp_path / "gate"), stages
    bound = second.apply.remote(lambda: aliquot.get(first.add.remote(10)))
    compiled = first.add.bind(InputNode(), bound).experimental_compile()

    result = compiled.execute(first.add.remote(second.apply.remote(lambda: [gate.wait(), 1][-1])))
    gate.open()

    assert result.get(timeout=30) == 11


def test_a_result_can_start_another_run_and_is_refused_elsewhere(stages):
    compiled = stages[0].add.bind(InputNode(), 1).experimental_compile()

    assert compiled.execute(compiled.execute(1)).get(timeout=-1) == 3
    assert aliquot.get(stages[1].add.bind(InputNode()).execute(compiled.execute(1))) == 2
    with pytest.raises(TypeError, match="unsupported operand"):
        compiled.execute(compiled.execute("text")).get()
    with pytest.raises(TypeError, match="Get its value first"):
        stages[1].add.remote(compiled.execute(1))
    with pytest.raises(TypeError, match="Pass its last node"):
        stages[1].add.remote(compiled)
    compiled.teardown()
    assert compiled.is_teardown


def test_what_a_compiled_graph_cannot_honour_is_refused(stages):
    add, given = stages[0].add, InputNode()

    with pytest.raises(ValueError, match="uses 1 positional"):
        add.bind(given[0]).experimental_compile().execute(1, 2)
    with pytest.raises(ValueError, match="only end"):
        add.bind(MultiOutputNode([add.bind(given)])).experimental_compile()
    with pytest.raises(ValueError, match="num_returns=0"):
        add.options(num_returns=0).bind(given).experimental_compile()
    for most in (0, "3"):
        with pytest.raises(ValueError, match="from 1 up"):
            add.bind(given).experimental_compile(_max_inflight_executions=most)


def test_a_bound_argument_may_hold_itself(stages):
    ring = []
    ring.append(ring)
    node = stages[0].apply.bind(InputNode(), ring)

    assert node.get_method_name() == "apply"
    assert aliquot.get([node.execute(len), node.experimental_compile().execute(len)]) == [1, 1]
