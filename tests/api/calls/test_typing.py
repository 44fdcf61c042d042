import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import aliquot

PROGRAM = """
from collections.abc import Iterator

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

async def main() -> None:
    assert_type(await f.remote(1), str)

f.remote("1")  # wrong
f.remote()  # wrong
f.remote(f.remote(1))  # wrong
g.remote("a", quiet=True)  # wrong
f.options(num_cpus=2).remote(1, 2)  # wrong
"""
WRONG = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
SOURCES = str(Path(aliquot.__file__).parents[1])


def check(folder, *command):
    pytest.importorskip(command[0])
    (folder / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", *command, "program.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_mypy_infers_results_and_flags_only_the_wrong_calls(tmp_path):
    (tmp_path / "aliquot").symlink_to(Path(SOURCES, "aliquot"))

    # Without site-packages it does not read NumPy, PyTorch and pandas, which no type here comes from.
    output = check(
        tmp_path, "mypy", "--follow-imports=silent", "--ignore-missing-imports", "--no-site-packages"
    )

    assert {int(line) for line in re.findall(r"program.py:(\d+): error", output)} == WRONG, output


def test_pyright_infers_results_and_flags_only_the_wrong_calls(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it looks online for a newer release.
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [SOURCES]}))

    output = check(tmp_path, "pyright", "--pythonpath", sys.executable)

    assert {int(line) for line in re.findall(r"program.py:(\d+):\d+ - error", output)} == WRONG, output
