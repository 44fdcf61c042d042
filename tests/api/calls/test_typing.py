import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import aliquot

PROGRAM = """
from collections.abc import AsyncIterator, Iterator

from typing_extensions import assert_type

import aliquot
from aliquot import get

@aliquot.remote
def f(x: int) -> str: return str(x)

@aliquot.remote(num_gpus=0.5)
def g(text: str, times: int = 1, *, loud: bool = False) -> bytes: return text.encode()

@aliquot.remote
def count(end: int) -> Iterator[int]: yield from range(end)

@aliquot.remote(num_returns=2)
def pair() -> tuple[int, int]: return 1, 2

@aliquot.remote
def untyped(x): return x

class Counter:
    def add(self, amount: int) -> int: return amount

assert_type(get(f.remote(1)), str)
assert_type(get([f.remote(1), f.options(num_cpus=2).remote(x=2)]), list[str])
assert_type(get(g.remote(f.remote(1), loud=True)), bytes)
assert_type(get(g.remote("a", aliquot.put(2))), bytes)
assert_type(aliquot.wait([f.remote(1)])[0], list[aliquot.ObjectRef[str]])
assert_type(get(next(count.remote(3))), int)
assert_type(counter := aliquot.remote(Counter).remote(), aliquot.actor.ActorHandle[Counter])
first, second = pair.remote()
first, second = f.options(num_returns=2).remote(1)
get(untyped.remote(counter.add.remote(1)))

@aliquot.remote(num_cpus=1)
class Model(Counter):
    size: int = 0
    def name(self, *, short: bool = False) -> str: return ""
    async def load(self, path: str) -> bytes: return b""
    def lines(self) -> Iterator[str]: yield ""
    async def tokens(self) -> AsyncIterator[int]: yield 1
    @aliquot.method(num_returns=2)
    def split(self, at: int) -> tuple[int, int]: return at, at
    def untyped(self, x): return x

model = Model.options(name="model").remote()
assert_type(get(counter.add.remote(1)), int)
assert_type(get(model.add.remote(counter.add.remote(1))), int)
assert_type(get(model.name.options(name="asking").remote(short=True)), str)
assert_type(get(Model.remote().load.remote(f.remote(1))), bytes)
assert_type(get(next(model.lines.remote())), str)
assert_type(get(next(model.tokens.remote())), int)
first, second = model.split.remote(1)
get([model.untyped.remote(1), model.__ray_ready__.remote()])
method: aliquot.actor.ActorMethod = model.name
aliquot.get_actor("any").add.remote("its class is not known")
aliquot.get_actor("any").other.remote()

def annotated(handle: aliquot.actor.ActorHandle[Counter]) -> None:
    assert_type(get(handle.add.remote(1)), int)

async def main() -> None:
    assert_type(await f.remote(1), str)

f.remote("1")  # wrong
f.remote()  # wrong
f.remote(f.remote(1))  # wrong
g.remote("a", quiet=True)  # wrong
f.options(num_cpus=2).remote(1, 2)  # wrong
counter.add(1)  # wrong
model.size.remote()  # wrong
counter.add.remote("1")  # wrong
counter.name.remote()  # wrong
model.nmae.remote()  # wrong
model.add.remote(model.name.remote())  # wrong
model.load.options(name="loading").remote()  # wrong
model.split.remote("1")  # wrong
text: str = get(model.add.remote(1))  # wrong
"""
WRONG = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
SOURCES = str(Path(aliquot.__file__).parents[1])


@pytest.fixture(autouse=True)
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)


def check(folder, *command):
    pytest.importorskip(command[0])
    command = [sys.executable, "-m", *command, "program.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_mypy_infers_results_and_flags_only_the_wrong_calls(tmp_path):
    (tmp_path / "aliquot").symlink_to(Path(SOURCES, "aliquot"))

    (tmp_path / "mypy.ini").write_text("[mypy]\nplugins = aliquot.mypy\n")

    # Without site-packages it does not read NumPy, PyTorch and pandas, which no type here comes from.
    output = check(
        tmp_path, "mypy", "--follow-imports=silent", "--ignore-missing-imports", "--no-site-packages"
    )

    assert {int(line) for line in re.findall(r"program.py:(\d+): error", output)} == WRONG, output


def test_pyright_infers_results_and_flags_only_the_wrong_calls(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it looks online for a newer release.
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [SOURCES]}))
    check(tmp_path, "aliquot", "stubs")

    output = check(tmp_path, "pyright", "--pythonpath", sys.executable)

    assert {int(line) for line in re.findall(r"program.py:(\d+):\d+ - error", output)} == WRONG, output
