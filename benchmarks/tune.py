"""Time a sweep of half-GPU trials that report ten times and do nothing else, on aliquot and Ray Tune."""

import sys

from harness import report, turns
from harness.turns import Contestant, Figures

ROWS = {"fresh": ("a new process for each trial", 10), "reused": ("`reuse_actors=True`", None)}


def main() -> None:
    parser = turns.command_line(__doc__, ["aliquot", "ray"])
    parser.add_argument("--trials", type=turns.positive, default=200, help="in each sweep (%(default)s)")
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.set_defaults(rounds=1, timeout=3600)
    options = parser.parse_args()
    runtimes = turns.prepare(options)
    rows = {f"{row}@{options.trials}": ROWS[row] for row in options.rows}

    figures = Figures()
    turns.compete([Contestant(runtime, "sweep", list(rows)) for runtime in runtimes], options, figures)

    lines = [
        [
            label,
            *(report.cell(figures, row, runtime) for runtime in ("aliquot", "ray")),
            report.against(figures.ratio(row, "aliquot", "ray"), goal),
        ]
        for row, (label, goal) in rows.items()
    ]
    header = [f"trials per second, over {options.trials}", "aliquot", "Ray Tune", "times Ray (goal)"]
    sys.exit(report.finish("tune", report.table(header, lines), figures, runtimes, options, page="tune.md"))


if __name__ == "__main__":
    main()
