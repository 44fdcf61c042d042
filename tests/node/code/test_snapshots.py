import os
from pathlib import Path

import pytest

import aliquot
from aliquot.cluster_utils import Cluster
from aliquot.exceptions import RuntimeEnvSetupError
from tests.support import eventually, run_script


def test_workers_see_the_folder_as_it_was_at_init_and_its_copy_goes_with_the_driver(tmp_path):
    (tmp_path / "job/src").mkdir(parents=True)
    (tmp_path / "job/src/recipe.py").write_text("RATE = 1")
    (tmp_path / "job/src/scores.csv").write_text("old")
    (tmp_path / "tmp").mkdir()
    source = f"""
        import pathlib, sys, aliquot
        job = pathlib.Path({str(tmp_path)!r}, "job")
        sys.path.insert(0, str(job / "src"))
        aliquot.init("local", num_cpus=1, runtime_env={{"working_dir": job}})
        (job / "src/recipe.py").write_text("RATE = 200")

        @aliquot.remote
        def train():
            open("checkpoint.pt", "w").close()
            pathlib.Path("src/scores.csv").write_text("newer")
            return __import__("recipe").RATE

        named_again = train.options(runtime_env={{"working_dir": job}})
        print(aliquot.get(train.remote()), aliquot.get(named_again.remote()))
    """
    done = run_script(tmp_path, source, env={"TMPDIR": str(tmp_path / "tmp")})

    assert done.stdout == "1 1\n", done.stderr
    (output,) = (tmp_path / "tmp").iterdir()
    assert f"is now in {output}: checkpoint.pt" in done.stderr
    kept = {str(path.relative_to(output)): path.read_text() for path in output.rglob("*.*")}
    assert kept == {"checkpoint.pt": "", "src/scores.csv": "newer"}
    assert os.listdir(tmp_path / "job") == ["src"]


@pytest.mark.slow
def test_a_killed_driver_leaves_no_copy(tmp_path):
    (tmp_path / "job").mkdir()
    source = f"""
        import os, aliquot
        aliquot.init("local", num_cpus=1, runtime_env={{"working_dir": {str(tmp_path / "job")!r}}})
        print(aliquot.get(aliquot.remote(lambda: os.getcwd()).remote()), flush=True)
        os.kill(os.getpid(), 9)
    """
    copy = Path(run_script(tmp_path, source).stdout.strip())

    assert copy.parent.name.startswith("aliquot-")
    eventually(lambda: not copy.parent.exists())


@pytest.mark.slow
def test_a_snapshot_lasts_as_long_as_a_detached_actor_and_written_files_outlast_it(tmp_path):
    aliquot.shutdown()
    (tmp_path / "prompt.txt").write_text("first")

    @aliquot.remote(resources={"later": 1})
    class Reader:
        def read(self):
            Path("result.txt").touch()
            own = aliquot.get_runtime_context().runtime_env
            return Path("prompt.txt").read_text(), os.getcwd(), own["working_dir"]

    def is_forgotten(uri):
        try:
            aliquot.init(cluster.address, runtime_env={"working_dir": uri}).disconnect()
        except RuntimeEnvSetupError:
            return True

    with Cluster(initialize_head=True, head_node_args={"num_cpus": 1}) as cluster:
        with aliquot.init(cluster.address, namespace="shared", runtime_env={"working_dir": tmp_path}):
            Reader.options(name="reader", lifetime="detached").remote()
        (tmp_path / "prompt.txt").unlink()
        cluster.add_node(num_cpus=1, resources={"later": 1})
        with aliquot.init(cluster.address, namespace="shared"):
            text, copy, uri = aliquot.get((reader := aliquot.get_actor("reader")).read.remote())
            aliquot.kill(reader)

        assert text == "first"
        eventually(lambda: is_forgotten(uri))
        assert os.path.exists(f"{copy}/result.txt")
    eventually(lambda: not os.path.exists(copy))
