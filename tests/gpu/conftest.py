import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def cuda_driver():
    """Tried in another process, so that this one never starts CUDA."""
    probe = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    if subprocess.run([sys.executable, "-c", probe], capture_output=True, check=False).returncode:
        pytest.skip("this machine has no CUDA driver, or no GPU that it can use")
