"""Time programs that use Ray Data, Serve and Train, on aliquot's core and on Ray's. Needs aliquot[ray]."""

import argparse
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

# Ray runs each program once with each of these, and its best time counts. Preloading can cost or save.
POLL = "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S=0.1"  # The default on aliquot.
PRELOAD = "RAY_preload_python_modules="
GRPC = "RAY_SERVE_USE_GRPC_BY_DEFAULT=1"
RAY_SETTINGS = {
    "data": [[], [f"{PRELOAD}ray.data"]],
    "serve": [[], [GRPC], [GRPC, f"{PRELOAD}ray.serve"]],
    "train": [[POLL], [POLL, f"{PRELOAD}ray.train.torch"]],
}


def measure(program: str, runtime: str, options: argparse.Namespace, figures: Figures) -> None:
    launchers = (
        [[sys.executable, "-m", "aliquot", "run"]]
        if runtime == "aliquot"
        else [["env", *variables, sys.executable] for variables in RAY_SETTINGS[program]]
    )
    runs = []
    for launcher in launchers:
        with tempfile.NamedTemporaryFile("r") as output:
            arguments = [str(options.cores), str(time.time()), output.name]
            if error := turns.run([*launcher, str(PROGRAMS / f"time_{program}.py"), *arguments], options):
                for which in PASSES:
                    figures.fail(f"{program} {which}", runtime, error)
                return
            runs.append([float(line) for line in output])
    for which, seconds in zip(PASSES, zip(*runs, strict=True), strict=True):
        figures.add(f"{program} {which}", runtime, min(seconds))


def main() -> None:
    parser = turns.command_line(__doc__, ["aliquot", "ray"], list(ROWS))
    parser.set_defaults(rounds=1)
    options = parser.parse_args()
    runtimes, figures = turns.prepare(options), Figures()
    for program in options.rows:
        for runtime in turns.in_turns(runtimes, options.rounds):
            measure(program, runtime, options, figures)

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
