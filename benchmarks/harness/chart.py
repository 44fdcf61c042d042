"""Draw every runtime's rate on each row, on one logarithmic axis."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from harness.report import number, title
from harness.turns import Figures

MARKS = {
    "aliquot": ("#0072b2", "o", 9),
    "ray": ("#d55e00", "s", 7),
    "xoscar": ("#009e73", "^", 6),
    "dask": ("#e69f00", "D", 5),
    "pool": ("#cc79a7", "v", 6),
    "bare": ("#444444", "|", 14),
}


def draw(figures: Figures, rows: Sequence[str], runtimes: Sequence[str], path: Path) -> None:
    figure = Figure(figsize=(9, 1.3 + 0.34 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="operations per second (further right is faster)")
    for runtime in runtimes:
        colour, marker, size = MARKS[runtime]
        rates = [figures.median(row, runtime) or float("nan") for row in rows]
        axes.plot(rates, range(len(rows)), marker, color=colour, markersize=size, label=title(runtime))
    ratios = [figures.ratio(row, "aliquot", "ray") for row in rows]
    for place, row in enumerate(rows):
        if ratios[place]:
            ends = figures.median(row, "ray"), figures.median(row, "aliquot")
            axes.plot(ends, (place, place), color="#b9d5e8", linewidth=3, zorder=1)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    if any(ratios):
        right = axes.secondary_yaxis("right", ylabel="aliquot, times Ray")
        right.set_yticks(range(len(rows)), [number(ratio) for ratio in ratios])
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    figure.legend(loc="outside upper center", ncols=len(runtimes), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "aliquot", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
