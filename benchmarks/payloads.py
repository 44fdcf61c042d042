"""Time calls that move arrays, batches and weights, beside each peer and the machine's limit."""

import sys

from harness import report, turns
from harness.turns import Figures

TIMES_RAY = {
    "array_8kb": None,
    "array_64kb": 20,
    "array_128kb": None,
    "array_1mb": 12,
    "array_32mb": 1.2,
    "rollouts": 5,
    "data_frame": 2.5,
    "arrow_table": None,
    "weight_sync": 10,
    "pipeline": 30,
    "fan_out": 15,
    "fresh_32mb": None,
    "shuffle": 5,
    "chain": 34,
    "nested": 22,
    "stream": 30,
    "torch_actor": 10,
}
SHARE_OF_BARE = {"array_32mb": 0.8}
OTHER_PEERS = ("ray_compiled", "monarch")

ROWS = list(TIMES_RAY)
ACTOR_ROWS = ROWS[: ROWS.index("fresh_32mb")]
WORKLOADS = {
    "aliquot": ("payloads_ray_api", ROWS),
    "ray": ("payloads_ray_api", ROWS),
    "ray_compiled": ("payloads_compiled", ACTOR_ROWS),
    "monarch": ("payloads_monarch", ACTOR_ROWS),
    "bare": ("payloads_bare", [*ACTOR_ROWS, "fresh_32mb", "shuffle", "chain"]),
}


def line(figures: Figures, row: str) -> list[str]:
    over_others = filter(None, (figures.ratio(row, "aliquot", peer) for peer in OTHER_PEERS))
    return [
        row,
        *(report.cell(figures, row, runtime) for runtime in WORKLOADS),
        report.against(figures.ratio(row, "aliquot", "ray"), TIMES_RAY[row]),
        report.against(min(over_others, default=None), 1),
        report.against(figures.ratio(row, "aliquot", "bare"), SHARE_OF_BARE.get(row)),
    ]


def main() -> None:
    options, runtimes, figures = turns.run_workloads(__doc__, WORKLOADS, ROWS)
    ratios = ["times Ray (goal)", "times best other (goal)", "times bare (goal)"]
    header = ["per second", *map(report.title, WORKLOADS), *ratios]
    text = report.table(header, [line(figures, row) for row in options.rows])
    sys.exit(report.finish("payloads", text, figures, runtimes, options))


if __name__ == "__main__":
    main()
