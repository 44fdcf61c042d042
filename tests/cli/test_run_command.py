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
        (["rnu"], "Did you mean 'run'?"),
        (["job.py"], "aliquot run job.py"),
    ],
)
def test_a_wrong_command_line_shows_the_right_one(arguments, message):
    result = CliRunner().invoke(main, arguments)

    assert result.exit_code == 2
    assert message in result.output
