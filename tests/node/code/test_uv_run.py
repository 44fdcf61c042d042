import sys

import pytest

from aliquot._node.code.uv_run import _options_with_values, find_uv, split_options
from tests.cluster.machines import Machine
from tests.node.code.wheels import wheel

UV = find_uv(None)
pytestmark = pytest.mark.skipif(UV is None, reason="needs uv")


@pytest.mark.parametrize(
    ("line", "options", "command"),
    [
        ("--isolated --extra vllm -m train --extra 1", "--isolated --extra vllm", "train"),
        ("--directory job -p 3.12 --with=a -- ./go.sh -p", "-p 3.12 --with=a", "./go.sh"),
        ("train.py --frozen", "", "train.py"),
    ],
)
def test_uvs_options_are_told_from_the_command(line, options, command):
    assert split_options(tuple(line.split()), _options_with_values(UV)) == (options.split(), command)


@pytest.mark.slow
def test_workers_on_another_machine_follow_the_drivers_uv_run(tmp_path, request):
    request.addfinalizer((here := Machine("here", tmp_path)).close)
    request.addfinalizer((there := Machine("there", tmp_path, beside=here)).close)
    here.link_to(there)
    there.hide(here.folder)
    here.start_agent("--head", "--host=10.99.0.1", "--port=7379")
    there.start_agent("--address", "10.99.0.1:7379", '--resources={"there": 1}')
    wheel(here.folder, "sampler", "4.2")
    (here.folder / "pyproject.toml").write_text("""
        [project]
        name = "job"
        version = "1"
        optional-dependencies.fast = ["sampler"]
        [tool.uv]
        no-index = true
        find-links = ["."]
    """)
    _, script = here.script(f"""
        import sys
        sys.path += {sys.path!r}
        import aliquot
        aliquot.init("auto")
        look = aliquot.remote(lambda: (__import__("sampler").__version__, sys.prefix))
        near, far = aliquot.get([look.remote(), look.options(resources={{"there": 1}}).remote()])
        print(near[0], far[0], near[1] == sys.prefix != far[1])
    """)
    (here.folder / ".gitignore").write_text("/tmp\n/aliquot")
    options = [
        "--directory",
        here.folder,
        "--isolated",
        "--no-cache",
        "--extra",
        "fast",
        "-p",
        sys.executable,
    ]

    assert here.check(UV, "run", *options, script) == "4.2 4.2 True\n"
