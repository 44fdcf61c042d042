import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from aliquot.cli import main

DESCRIBE = "import sys; print(sys.argv, sys.path[0], __name__, sys.flags.optimize)"


def python(*arguments, cwd=None, **variables):
    environ = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env={**environ, **variables}, capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        (DESCRIBE, ["job.py", "--help", "--", "-m", "a b"]),
        (DESCRIBE, ["-m", "job", "-h"]),
        ("raise SystemExit(7)", ["job.py"]),
        ("def f(): 1 / 0\nf()", ["job.py"]),
        ("", ["missing.py"]),
    ],
)
def test_a_program_runs_as_under_python(tmp_path, source, arguments):
    (tmp_path / "job.py").write_text(source)

    assert python("-O", "-m", "aliquot", "run", *arguments, cwd=tmp_path) == python(
        "-O", *arguments, cwd=tmp_path
    )


def test_the_alias_wins_over_an_installed_ray_in_the_program_and_its_children_only(tmp_path):
    (tmp_path / "ray.py").write_text("__version__ = 'installed'")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    show = "import aliquot, ray; print(ray.__version__, flush=True)"
    parent = f"{show}; import subprocess, sys; subprocess.run([sys.executable, '-c', {show!r}])"

    assert python("-m", "aliquot", "run", "-c", parent, PYTHONPATH=path) == (0, "2.61.0\n2.61.0\n", "")
    assert python("-c", show, PYTHONPATH=path) == (0, "installed\n", "")


def test_a_slurm_job_id_without_a_node_list_runs_the_program_here():
    assert python("-m", "aliquot", "run", "-c", "print('ran')", SLURM_JOB_ID="1") == (0, "ran\n", "")


def test_a_supervised_program_gets_signals_and_gives_its_status():
    program = "import os, signal; os.kill(os.getppid(), signal.SIGTERM); signal.pause()"
    supervisor = (
        f"from aliquot.cli.run import _supervise; print(_supervise({[sys.executable, '-c', program]}, {{}}))"
    )

    assert python("-c", supervisor) == (0, f"{-signal.SIGTERM}\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "Name a program"),
        (["run", "-uI", "job.py"], "ignores PYTHONPATH"),
        (["run", "sh", "train.sh"], "aliquot run -- sh"),
        (["run", "train.sh"], "aliquot run -- bash train.sh"),
        (["rnu"], "Did you mean 'run'?"),
        (["job.py"], "aliquot run job.py"),
    ],
)
def test_a_wrong_command_line_shows_the_right_one(arguments, message):
    result = CliRunner().invoke(main, arguments)

    assert result.exit_code == 2
    assert message in result.output


def test_a_command_runs_with_our_ray_and_python_and_gives_its_status(tmp_path):
    (tmp_path / "ray").write_text("#!/bin/sh\necho another\n")
    (tmp_path / "ray").chmod(0o755)
    script = 'ray --version; command -v python; yes | head -1; echo "$1"; exit 7'
    path = f"{tmp_path}:/usr/bin:/bin"

    status, output, errors = python("-m", "aliquot", "run", "--", "sh", "-c", script, "sh", "a b", PATH=path)

    version, interpreter, *rest = output.splitlines()
    assert (status, rest, errors) == (7, ["y", "a b"], "")  # `yes` complains if SIGPIPE stays ignored.
    assert version.startswith("ray, version 2.61.0 (aliquot")
    assert os.path.dirname(interpreter) == os.path.dirname(sys.executable)


def test_after_two_dashes_a_python_script_still_runs_and_a_missing_command_gives_127(tmp_path):
    (tmp_path / "job.py").write_text("print('ran')")

    assert python("-m", "aliquot", "run", "--", "job.py", cwd=tmp_path) == (0, "ran\n", "")
    assert python("-m", "aliquot", "run", "--", "no-such-command", cwd=tmp_path)[0] == 127
