"""Turn figures into a Markdown table and JSON, and keep the tables in docs/ current."""

import argparse
import contextlib
import importlib.metadata
import json
import math
import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from harness.turns import PACKAGES, PROJECT, Figures

DOCS = PROJECT / "docs"
TITLES = {
    "ray": "Ray",
    "ray_compiled": "Ray compiled",
    "monarch": "Monarch",
    "dask": "Dask",
    "pool": "process pool",
}
DISTRIBUTIONS = PACKAGES | {"monarch": "torchmonarch"}


def title(runtime: str) -> str:
    return TITLES.get(runtime, runtime)


def number(value: float | None) -> str:
    """Three significant digits, never in exponent form."""
    if not value:
        return "" if value is None else "0"
    decimals = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"


def cell(figures: Figures, row: str, runtime: str) -> str:
    """The median, and half the range of the rounds as a share of it."""
    if figures.failed(row, runtime):
        return "failed"
    median = figures.median(row, runtime)
    if not median or len(samples := figures.samples[row][runtime]) == 1:
        return number(median)
    return f"{number(median)} ±{(max(samples) - min(samples)) / 2 / abs(median):.0%}"


def against(ratio: float | None, goal: float | None) -> str:
    if ratio is None or goal is None:
        return number(ratio)
    return f"{number(ratio)} ({goal:g}{'' if ratio >= goal else ', short'})"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table that reads well in a terminal and as Markdown. Empty columns are left out."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    padded = []
    for index, (head, *cells) in enumerate(columns):
        width = max(3, len(head), *map(len, cells))
        pad, rule = (str.rjust, "-" * (width - 1) + ":") if index else (str.ljust, "-" * width)
        padded.append([pad(text, width) for text in (head, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def finish(
    name: str,
    text: str,
    figures: Figures,
    runtimes: Sequence[str],
    options: argparse.Namespace,
    page: str = "benchmarks.md",
) -> int:
    """Print and store a run's report. Return the exit status: 1 if a row failed, not if a goal is missed."""
    setting = _setting(runtimes, options)
    text = f"{text}\n\n{_describe(setting)}"
    print(text)
    medians = {row: {on: figures.median(row, on) for on in by} for row, by in figures.samples.items()}
    document = {"version": 1, "setting": setting, "medians": medians, **asdict(figures)}
    (options.out / f"{name}.json").write_text(json.dumps(document, indent=1))
    print(f"Samples are in {options.out / name}.json", file=sys.stderr)
    if options.publish and figures.errors:
        print("Nothing was published, since a row failed.", file=sys.stderr)
    elif options.publish:
        _replace_section(DOCS / page, name, text)
    return 1 if figures.errors else 0


def _setting(runtimes: Sequence[str], options: argparse.Namespace) -> dict[str, object]:
    versions = {"Python": platform.python_version()}
    for runtime in runtimes:
        with contextlib.suppress(KeyError, importlib.metadata.PackageNotFoundError):
            versions[title(runtime)] = importlib.metadata.version(DISTRIBUTIONS[runtime])
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return {
        "rounds": options.rounds,
        "cores": options.cores,
        "processor": model[1] if model else platform.machine(),
        "system": f"{platform.system()} {platform.release().split('-')[0]}",
        "software": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }


def _describe(setting: dict[str, object]) -> str:
    return "Rounds: {rounds}. Cores: {cores} ({processor}). {system}, {software}.".format_map(setting)


def _replace_section(page: Path, name: str, text: str) -> None:
    begin, end = f"<!-- {name}.py --publish writes from here -->", "<!-- to here -->"
    before, found, rest = page.read_text().partition(begin)
    if not found or end not in rest:
        sys.exit(f"{page} lacks the lines {begin} and {end}, between which the table goes.")
    page.write_text(f"{before}{begin}\n\n{text}\n\n{rest[rest.index(end) :]}")
