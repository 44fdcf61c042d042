"""A head started as launch scripts start it, with ports, a token and a scope that nothing else shares."""

import os
import re
import subprocess
import uuid
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from aliquot._ray import with_alias
from aliquot.cli.ray import main

SMALL = ["--node-ip-address=127.0.0.1", "--num-cpus=2", "--object-store-memory=100000000"]


def ray(*words):
    """Run the command in this process, which is quicker, for all that starts no node."""
    return CliRunner().invoke(main, list(map(str, words)), prog_name="ray")


def start_node(*flags, **variables):
    environ = with_alias(os.environ) | variables
    done = subprocess.run(["ray", "start", *SMALL, *flags], env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@contextmanager
def started_head(folder, *flags, **variables):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALIQUOT_SCOPE", uuid.uuid4().hex)
        patch.setenv("XDG_CONFIG_HOME", str(folder))
        patch.setenv("XDG_STATE_HOME", str(folder))
        for name in ("ALIQUOT_TOKEN", "ALIQUOT_TOKEN_FILE", "RAY_API_SERVER_ADDRESS"):
            patch.delenv(name, raising=False)
        try:
            done = start_node("--head", "--port=0", "--dashboard-port=0", *flags, **variables)
            url, view_token = re.search(r"(http://\S+)/#(\w+)", done.stdout).groups()
            address = re.search(r"running at (\S+)\. ", done.stdout)[1]
            yield SimpleNamespace(
                address=address, url=url, view_token=view_token, folder=folder, notes=done.stderr
            )
        finally:
            ray("stop")
