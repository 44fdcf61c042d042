import re
from pathlib import Path

import pytest

from tests.support import run_script

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.slow
@pytest.mark.parametrize("page", ["tasks", "actors", "api", "draining"])
def test_each_example_prints_what_its_comment_says(page, tmp_path):
    program = "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL))

    done = run_script(tmp_path, program)

    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == re.findall(r"print\(.*\)  # (.*)", program)
