"""Measure preloading, idle CPU and memory per actor beside Ray, and aliquot's costs at ten times the size."""

import sys

from harness import report, turns
from harness.turns import Contestant, Figures

FOOTPRINT = {  # Row: what it measures, and its goal.
    "torch_actor_ms": ("ms until an actor that uses torch answers", "10 times sooner"),
    "idle_cpu_ms": ("ms of CPU per idle second", "none measurable"),
    "actor_mb": ("MB of proportional memory per actor", "under 10"),
}
SIZES = {
    "queued_task": [10_000],
    "call_among_actors": [50],
    "reserved_bundle": [100],
    "task_among_bundles": [100],
    "reference_in_get": [1_000, 10_000],
    "reference_in_wait": [1_000, 10_000],
}
ROWS = [*FOOTPRINT, *SIZES]


def at_both_sizes(row: str, size: int) -> list[str]:
    return [f"{row}@{size}", f"{row}@{10 * size}"]


def with_sizes(rows: list[str]) -> list[tuple[str, int]]:
    return [(row, size) for row in rows for size in SIZES[row]]


def footprint_table(figures: Figures, rows: list[str]) -> str:
    lines = [
        [
            FOOTPRINT[row][0],
            report.cell(figures, row, "aliquot"),
            report.cell(figures, row, "ray"),
            report.number(figures.ratio(row, "ray", "aliquot")),
            FOOTPRINT[row][1],
        ]
        for row in rows
    ]
    return report.table(["less is better", "aliquot", "Ray", "Ray / aliquot", "goal"], lines)


def flat_table(figures: Figures, rows: list[str]) -> str:
    lines = []
    for row, size in with_sizes(rows):
        small, large = (figures.median(sized, "aliquot") for sized in at_both_sizes(row, size))
        cells = [report.cell(figures, sized, "aliquot") for sized in at_both_sizes(row, size)]
        lines.append([row, f"{size:,}", *cells, report.number(small and large and large / small)])
    return report.table(["µs each", "size", "at that size", "at ten times", "growth (1 is flat)"], lines)


def main() -> None:
    parser = turns.command_line(__doc__, ["aliquot", "ray"], ROWS)
    options = parser.parse_args()
    runtimes = turns.prepare(options)
    footprint = [row for row in FOOTPRINT if row in options.rows]
    flat = [row for row in SIZES if row in options.rows and "aliquot" in runtimes]

    figures, tables = Figures(), []
    if footprint:
        turns.compete([Contestant(runtime, "footprint", footprint) for runtime in runtimes], options, figures)
        tables.append(footprint_table(figures, footprint))
    if flat:
        sized = list(dict.fromkeys(name for pair in with_sizes(flat) for name in at_both_sizes(*pair)))
        turns.compete([Contestant("aliquot", "flat", sized)], options, figures)
        tables.append(flat_table(figures, flat))
    sys.exit(report.finish("scaling", "\n\n".join(tables), figures, runtimes, options))


if __name__ == "__main__":
    main()
