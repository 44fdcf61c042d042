"""Time unmodified Ray programs from start to exit, under Python with Ray and under `aliquot run`."""

import sys
import time
from pathlib import Path

from harness import report, turns
from harness.turns import Figures

LAUNCHERS = {"aliquot": [sys.executable, "-m", "aliquot", "run"], "ray": [sys.executable]}


def main() -> None:
    parser = turns.command_line(__doc__, list(LAUNCHERS))
    parser.add_argument("paths", nargs="+", type=Path, help="programs, or folders of them")
    options = parser.parse_args()
    if options.publish:
        parser.error("--publish: the docs have no table for your own programs")
    programs = []
    for path in options.paths:
        found = [path] if path.is_file() else sorted(path.glob("*.py"))
        if not found:
            parser.error(f"{path} is neither a program nor a folder with .py files in it")
        programs += found
    if len({program.name for program in programs}) < len(programs):
        parser.error("two programs have the same file name, which would make them one row")
    runtimes = turns.prepare(options)

    figures = Figures()
    for runtime in turns.in_turns(runtimes, options.rounds):
        for program in programs:
            start = time.perf_counter()
            if error := turns.run([*LAUNCHERS[runtime], str(program)], options):
                figures.fail(program.name, runtime, error)
            else:
                figures.add(program.name, runtime, time.perf_counter() - start)

    lines = [
        [
            program.name,
            *(report.cell(figures, program.name, runtime) for runtime in LAUNCHERS),
            report.number(figures.ratio(program.name, "ray", "aliquot")),
        ]
        for program in programs
    ]
    text = report.table(["seconds", *map(report.title, LAUNCHERS), "times faster"], lines)
    sys.exit(report.finish("programs", text, figures, runtimes, options))


if __name__ == "__main__":
    main()
