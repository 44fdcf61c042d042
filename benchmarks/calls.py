"""Time the same calls on aliquot and on each installed peer, in turns. docs/benchmarks.md has the method."""

import argparse
import importlib.util
import shutil
import sys

from harness import report, turns
from harness.turns import Figures

TIMES_RAY = {
    "actor_sync": 15,
    "task_sync": 25,
    "async_actor_await": 12,
    "actor_batch": 60,
    "task_batch": 50,
    "async_actor_batch": 30,
    "wait_drain": 20,
    "put_get_small": 100,
    "put_100mb": 3,
    "group_cycle": 10,
    "actor_cycle": 50,
    "gpu_task_fresh": 40,
    "gpu_task_kept": 15,
    "cold_start": 10,
    "training_job": None,
}
TIMES_BEST_OTHER = 3  # The goal on CALL_ROWS.
OTHER_PEERS = ("xoscar", "dask", "pool")

ROWS = list(TIMES_RAY)
TASK_ROWS = ["task_sync", "task_batch", "wait_drain"]
ACTOR_ROWS = ["actor_sync", "actor_batch", "async_actor_await", "async_actor_batch"]
CALL_ROWS = TASK_ROWS + ACTOR_ROWS
WORKLOADS = {
    "aliquot": ("calls_ray_api", ROWS),
    "ray": ("calls_ray_api", ROWS),
    "xoscar": ("calls_xoscar", [*ACTOR_ROWS, "actor_cycle", "cold_start"]),
    "dask": ("calls_dask", [*CALL_ROWS, "put_get_small", "put_100mb", "cold_start"]),
    "pool": ("calls_pool", [*TASK_ROWS, "cold_start"]),
    "bare": ("calls_bare", ["actor_sync", "task_sync", "async_actor_await", "put_100mb", "training_job"]),
}


def line(figures: Figures, row: str) -> list[str]:
    over_others = filter(None, (figures.ratio(row, "aliquot", peer) for peer in OTHER_PEERS))
    return [
        row,
        *(report.cell(figures, row, runtime) for runtime in WORKLOADS),
        report.against(figures.ratio(row, "aliquot", "ray"), TIMES_RAY[row]),
        report.against(min(over_others, default=None), TIMES_BEST_OTHER if row in CALL_ROWS else None),
    ]


def draw(figures: Figures, runtimes: list[str], options: argparse.Namespace) -> None:
    if not figures.samples or importlib.util.find_spec("matplotlib") is None:
        print("No chart: it needs matplotlib and at least one figure.", file=sys.stderr)
        return
    from harness import chart

    chart.draw(figures, options.rows, runtimes, options.out / "calls.svg")
    print(f"The chart is in {options.out / 'calls.svg'}", file=sys.stderr)
    if options.publish and not figures.errors:
        shutil.copy(options.out / "calls.svg", report.DOCS / "benchmarks.svg")


def main() -> None:
    options, runtimes, figures = turns.run_workloads(__doc__, WORKLOADS, ROWS)
    header = ["per second", *map(report.title, WORKLOADS), "times Ray (goal)", "times best other (goal)"]
    text = report.table(header, [line(figures, row) for row in options.rows])
    status = report.finish("calls", text, figures, runtimes, options)
    draw(figures, runtimes, options)
    sys.exit(status)


if __name__ == "__main__":
    main()
