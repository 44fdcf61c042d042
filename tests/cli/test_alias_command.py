import os
import subprocess
import sys
import sysconfig

import pytest
from click.testing import CliRunner

from aliquot.cli import main


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """A folder that stands for both site-packages and bin, with something called Ray installed."""
    (tmp_path / "ray.py").write_text("__version__ = 'installed'")
    (tmp_path / "ray").write_text("#!/bin/sh\necho installed\n")
    (tmp_path / "ray").chmod(0o755)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    return tmp_path


def alias(action):
    return CliRunner().invoke(main, ["alias", action])


def test_install_hides_rays_package_and_command_and_remove_brings_them_back(environment):
    before = {path.name: path.read_bytes() for path in environment.iterdir()}
    assert alias("status").exit_code == 1

    assert [alias(action).exit_code for action in ("install", "install", "status")] == [0, 0, 0]
    script = f"import site; site.addsitedir({str(environment)!r}); import ray; print(ray.__version__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2.61.0\n"
    assert "aliquot" in subprocess.check_output([environment / "ray", "--version"], env={}, text=True)

    assert [alias(action).exit_code for action in ("remove", "remove", "status")] == [0, 0, 1]
    assert {path.name: path.read_bytes() for path in environment.iterdir()} == before
    assert os.access(environment / "ray", os.X_OK)


def test_a_command_that_ray_installed_over_ours_is_reported_and_kept(environment):
    alias("install")
    (environment / "ray").write_text("newer")

    assert "was replaced" in alias("status").output
    alias("remove")
    assert sorted(path.name for path in environment.iterdir()) == ["ray", "ray.py"]
    assert (environment / "ray").read_text() == "newer"
