import re
from pathlib import Path

from tests.support import run_script

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def test_the_tutorial_prints_what_its_comments_say(tmp_path):
    program = "\n".join(re.findall(r"```python\n(.*?)```", TUTORIAL.read_text(), re.DOTALL))
    promised = re.findall(r"^print\(.*\)  # (.*)$", program, re.MULTILINE)

    done = run_script(tmp_path, program, env={"CUDA_VISIBLE_DEVICES": "0,1"})

    explanation = "The actor Model needs 0.6 of one GPU; 0.8 is free, but as 0.4 on GPU 0 and 0.4 on GPU 1"
    assert [line for line in done.stdout.splitlines() if explanation not in line] == promised, done.stderr
    assert explanation in done.stdout
