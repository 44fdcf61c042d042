import re
from pathlib import Path

import pytest

from tests.support import run_script

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.slow
@pytest.mark.parametrize(("page", "needs"), [("utilities", ["torch", "joblib"]), ("observability", [])])
def test_the_examples_run_and_print_what_the_page_shows(page, needs, tmp_path):
    for package in needs:
        pytest.importorskip(package)
    text = (DOCS / f"{page}.md").read_text()
    program = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    (shown,) = re.findall(r"```text\n(.*?)```", text, re.DOTALL)

    done = run_script(tmp_path, program, env={"CUDA_VISIBLE_DEVICES": "0,1"}, timeout=110)

    assert done.returncode == 0, done.stderr
    assert " ".join(shown.split()) in " ".join(done.stdout.split())
