"""Time programs that use Ray Data, Serve and Train, on aliquot's core and on Ray's. Needs aliquot[ray]."""

import sys
import tempfile
import time
from pathlib import Path

from harness import report, turns
from harness.turns import Figures

PROGRAMS = Path(__file__).with_name("libraries_programs")
ROWS = {
    "data": "Data, 400 small blocks",
    "serve": "Serve, 1,000 handle calls",
    "train": "Train, to the first step",
}
PASSES = {"from launch": 3, "again, warm": 1}  # With their goals.


def main() -> None:
    parser = turns.command_line(__doc__, ["aliquot", "ray"], list(ROWS))
    parser.set_defaults(rounds=1)
    options = parser.parse_args()
    runtimes, figures = turns.prepare(options), Figures()
    for program in options.rows:
        for runtime in turns.in_turns(runtimes, options.rounds):
            launcher = ["-m", "aliquot", "run"] if runtime == "aliquot" else []
            with tempfile.NamedTemporaryFile("r") as output:
                command = [sys.executable, *launcher, str(PROGRAMS / f"time_{program}.py")]
                error = turns.run([*command, str(options.cores), str(time.time()), output.name], options)
                seconds = dict(zip(PASSES, map(float, output), strict=False))
            for which in PASSES:
                if error:
                    figures.fail(f"{program} {which}", runtime, error)
                else:
                    figures.add(f"{program} {which}", runtime, seconds[which])

    lines = [
        [
            f"{ROWS[program]}: {which}",
            *(report.cell(figures, f"{program} {which}", runtime) for runtime in ("aliquot", "ray")),
            report.against(figures.ratio(f"{program} {which}", "ray", "aliquot"), goal),
        ]
        for program in options.rows
        for which, goal in PASSES.items()
    ]
    table = report.table(["seconds", "aliquot's core", "Ray's core", "times faster (goal)"], lines)
    sys.exit(report.finish("libraries", table, figures, runtimes, options, page="libraries.md"))


if __name__ == "__main__":
    main()
