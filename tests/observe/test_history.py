from types import SimpleNamespace

from aliquot._control.state import history
from aliquot._wire.messages import Printed


def worker(id):
    node = SimpleNamespace(spec=SimpleNamespace(id="node", hostname="host"))
    job = SimpleNamespace(public_id=1)
    return SimpleNamespace(id=id, pid=id, node=node, job=job, actor=None, grants=[], label="f")


def test_the_calls_of_the_workers_that_ended_first_go_first():
    kept = history.History()

    for id in range(100):
        kept.add_calls(None, worker(id), [()] * 2000)

    assert [facts.id for facts, _ in kept.calls()] == list(range(90, 100))


def test_output_is_bounded_however_short_or_long_its_lines():
    kept = history.History()

    for lines in [("",) * 1000] * 200 + [("x" * 8_000_000, "end")]:
        kept.add_output(worker(1), Printed(1, 1, 1, lines))

    assert sum(len(each.lines) for each in kept.output) <= history.MOST_OUTPUT // history.OVERHEAD
    assert kept.output[-1].lines == ("x" * history.LONGEST_LINE + "…", "end")
