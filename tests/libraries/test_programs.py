"""A small program for each of Ray's libraries, on one node and on two."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(600)]
PROGRAMS = Path(__file__).with_name("programs")


def run(*arguments, cwd):
    command = [sys.executable, "-m", "aliquot", "run", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout[-20_000:]
    return done.stdout


@pytest.mark.parametrize("nodes", [1, 2], ids=["one_node", "two_nodes"])
@pytest.mark.parametrize("library", ["rllib", "train", "data", "serve", "tune"])
def test_a_program_of_the_library_runs(library, nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))  # RLlib makes ~/ray_results.
    program, flags = PROGRAMS / f"with_{library}.py", ["--tune", "ray"] * (library == "tune")

    output = run(*flags, program, nodes, cwd=tmp_path)

    assert "TOLD " in output and "All were told." in output


def test_the_hooks_are_those_that_the_installed_libraries_use(tmp_path):
    run(PROGRAMS / "scan_for_hooks.py", cwd=tmp_path)
