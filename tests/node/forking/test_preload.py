import importlib.util
import shutil
import subprocess

import pytest

from tests.node.harness import launch


def needs(*modules):
    """Like importorskip, but the import is left to the fork server."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def preloading(directory, source, **env):
    (directory / "heavy.py").write_text(source)
    return launch(paths=[directory], preload=("heavy",), env=env)


async def test_a_preload_is_imported_once_and_leaves_the_environment_as_it_was(node, tmp_path):
    how = preloading(tmp_path, "import os; PID = os.getpid()", OMP_NUM_THREADS="5")
    source = "print(sys.modules['heavy'].PID == os.getsid(os.getppid()), os.environ['OMP_NUM_THREADS'])"

    assert await node.run(source, how) == await node.run(source, how) == ["True 5"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("raise SystemExit('x' * 100_000)", "failed with SystemExit"),
        ("import os; os.write(2, b'bad wheel'); os._exit(5)", "bad wheel"),
        (
            "import threading, time; threading.Thread(target=time.sleep, args=[600], name='poll').start()",
            "(poll)",
        ),
        (
            "import sys; sys.modules['torch.cuda'] = sys.modules[__name__]; is_initialized = lambda: True",
            "CUDA",
        ),
    ],
)
async def test_a_preload_that_fails_or_makes_forking_unsafe_is_refused(node, tmp_path, source, words):
    how = preloading(tmp_path, source)
    workers = [node.spawn("pass", how) for _ in range(2)]

    assert all([words in (await node.exit(worker)).start_error for worker in workers])


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("call", "refused"), [("cuda.cuInit(0)", True), ("", False)])
async def test_a_preload_may_load_the_cuda_driver_but_not_start_it(node, tmp_path, call, refused):
    driver = (
        "int up; int cuInit(int f) { up = 1; return 0; } int cuDeviceGetCount(int *n) { return up ? 0 : 3; }"
    )
    library = tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=driver, text=True, check=True)
    source = f"import ctypes; cuda = ctypes.CDLL('libcuda.so.1'); {call}"
    exit = await node.exit(node.spawn("pass", preloading(tmp_path, source, LD_LIBRARY_PATH=str(tmp_path))))

    assert ("starts CUDA" in (exit.start_error or ""), exit.code) == ((True, None) if refused else (False, 0))


async def test_at_its_exit_a_worker_tidies_up_after_itself_and_not_after_a_preload(node, tmp_path):
    hooks = "weakref.finalize(os, print, '{0}'); multiprocessing.util.Finalize(None, print, ['{0}'], None, 0)"
    imports = "import atexit, multiprocessing.util, os, weakref; "
    how = preloading(tmp_path, imports + hooks.format("theirs") + "; atexit.register(print, 'theirs')")

    assert await node.run(imports + hooks.format("own") + "; atexit._run_exitfuncs()", how) == ["own"] * 2


async def test_workers_with_numpy_preloaded_draw_their_own_random_numbers(node):
    how = launch(preload=("random", "numpy.random"))
    source = "import numpy, random; print(random.random()); print(numpy.random.rand())"
    draws = [draw for _ in range(4) for draw in await node.run(source, how)]

    assert len(set(draws)) == 8


@needs("threadpoolctl")
async def test_a_preloaded_blas_takes_each_workers_thread_count(node):
    how = launch(preload=("numpy", "threadpoolctl"))
    source = """
import numpy, threadpoolctl
counts = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
print(counts, (numpy.ones((400, 400)) @ numpy.ones(400))[0])
"""
    for count in "21":
        env = {"OMP_NUM_THREADS": count, "OPENBLAS_NUM_THREADS": None, "MKL_NUM_THREADS": None}
        assert await node.run(source, how, env=env) == [f"{{{count}}} 400.0"]


@pytest.mark.slow
@needs("torch")
async def test_workers_with_torch_preloaded_get_their_own_threads_and_random_state(node):
    how = launch(preload=("torch",))
    source = """
import torch
print(torch.get_num_threads(), (torch.ones(300, 300) @ torch.ones(300, 300)).mean().item())
print(torch.rand(3, dtype=torch.float64).tolist())
"""
    first, second = [await node.run(source, how, env={"OMP_NUM_THREADS": count}) for count in "21"]

    assert (first[0], second[0]) == ("2 300.0", "1 300.0")
    assert first[1] != second[1]
