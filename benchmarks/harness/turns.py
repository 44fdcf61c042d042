"""Run each runtime's workload in a fresh process, round after round, and collect the figures."""

import argparse
import compileall
import contextlib
import importlib.util
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from harness.timing import Plan

PROJECT = Path(__file__).resolve().parents[2]
PACKAGES = {
    "aliquot": "aliquot",
    "ray": "ray",
    "ray_compiled": "ray",
    "monarch": "monarch",
    "xoscar": "xoscar",
    "dask": "distributed",
}


@dataclass(frozen=True)
class Contestant:
    runtime: str
    workload: str  # A module of harness.workloads.
    rows: Sequence[str]


@dataclass
class Figures:
    """Every sample and every failure of a run, by row and then by runtime."""

    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    errors: dict[str, dict[str, str]] = field(default_factory=dict)

    def add(self, row: str, runtime: str, figure: float) -> None:
        self.samples.setdefault(row, {}).setdefault(runtime, []).append(figure)

    def fail(self, row: str, runtime: str, error: str) -> None:
        print(f"{row} failed on {runtime}:\n{error}", file=sys.stderr)
        self.errors.setdefault(row, {})[runtime] = error

    def failed(self, row: str, runtime: str) -> bool:
        return runtime in self.errors.get(row, {})

    def median(self, row: str, runtime: str) -> float | None:
        samples = self.samples.get(row, {}).get(runtime)
        return statistics.median(samples) if samples and not self.failed(row, runtime) else None

    def ratio(self, row: str, runtime: str, baseline: str) -> float | None:
        above, below = self.median(row, runtime), self.median(row, baseline)
        return above / below if above and below else None


def command_line(
    description: str | None, runtimes: Sequence[str], rows: Sequence[str] = ()
) -> argparse.ArgumentParser:
    """Return a parser with the options that every benchmark command takes."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--on", nargs="+", choices=runtimes, metavar="RUNTIME", help=f"of {', '.join(runtimes)} (all found)")
    if rows:
        add("--rows", nargs="+", choices=rows, default=rows, metavar="ROW", help=", ".join(rows))
    add("--rounds", type=positive, default=3, help="turns for each runtime (%(default)s)")
    add("--cores", type=positive, default=2, help="cores that every runtime is held to (%(default)s)")
    add("--timeout", type=positive, default=300, help="seconds before a turn is ended (%(default)s)")
    add("--out", type=Path, default=PROJECT / "build" / "benchmarks", help="folder for the JSON and chart")
    add("--publish", action="store_true", help="also write the figures into docs/")
    add("--host-network", action="store_true", help="do not confine the runtimes to a loopback network")
    parser.set_defaults(known=runtimes, known_rows=rows, seconds=0.6)
    return parser


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text}")
    return int(text)


def duration(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text}")


def prepare(options: argparse.Namespace) -> list[str]:
    """Put every runtime on the same footing, and return those that will run."""
    missing = [name for name in options.on or options.known if not _installed(name)]
    if missing and options.on:
        sys.exit(f"Not installed: {', '.join(missing)}. See benchmarks/requirements.txt.")
    if missing:
        print(f"Not installed, so left out: {', '.join(missing)}", file=sys.stderr)
    runtimes = [name for name in options.known if name in (options.on or [name]) and name not in missing]
    _check_outputs(options, runtimes)
    _pin_to_cores(options.cores)
    packages = {PACKAGES[name] for name in runtimes if name in PACKAGES}
    _compile_bytecode(packages)
    if refusal := run([sys.executable, "-c", ""], options):
        sys.exit(f"No private network could be made; --host-network runs without one.\n{refusal}")
    for package in packages:  # Compiles what each depends on, and reads it from disk before any is timed.
        run([sys.executable, "-c", f"import {package}"], options)
    return runtimes


def _check_outputs(options: argparse.Namespace, runtimes: list[str]) -> None:
    """Find out now, and not after minutes of measuring."""
    left_out = [name for name in options.known if name not in runtimes]
    if options.known_rows:
        left_out += [row for row in options.known_rows if row not in options.rows]
        options.rows = list(dict.fromkeys(options.rows))
    if options.publish and left_out:
        sys.exit(f"--publish replaces the whole table, but this run leaves out {', '.join(left_out)}.")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"--out must name a folder that can be written: {error}")


def _installed(runtime: str) -> bool:
    return runtime not in PACKAGES or importlib.util.find_spec(PACKAGES[runtime]) is not None


def _pin_to_cores(count: int) -> None:
    allowed = sorted(os.sched_getaffinity(0))
    if count > len(allowed):
        sys.exit(f"--cores {count} is more than the {len(allowed)} that this process may use.")
    os.sched_setaffinity(0, allowed[:count])


def _compile_bytecode(packages: Iterable[str]) -> None:
    for package in packages:
        spec = importlib.util.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or []:
            compileall.compile_dir(folder, quiet=2)


def in_turns(entrants: Sequence[str], rounds: int) -> Iterable[str]:
    """Yield each entrant once a round. The first place rotates, so that drift favours nobody."""
    for number in range(rounds):
        for place in range(len(entrants)):
            entrant, start = entrants[(number + place) % len(entrants)], time.monotonic()
            yield entrant
            print(
                f"round {number + 1}/{rounds}: {entrant}, {time.monotonic() - start:.0f} s", file=sys.stderr
            )


def compete(contestants: Iterable[Contestant], options: argparse.Namespace, figures: Figures) -> None:
    entered = {contestant.runtime: contestant for contestant in contestants if contestant.rows}
    if not entered:
        sys.exit("None of these runtimes has any of these rows. Choose others with --on or --rows.")
    for runtime in in_turns(list(entered), options.rounds):
        _take_turn(entered[runtime], options, figures)


def run_workloads(
    description: str | None, workloads: Mapping[str, tuple[str, Sequence[str]]], rows: Sequence[str]
) -> tuple[argparse.Namespace, list[str], Figures]:
    """Time the runtimes and rows that the command line picks. `workloads` has each one's module and rows."""
    parser = command_line(description, list(workloads), rows)
    parser.add_argument("--seconds", type=duration, help="length of each timed stretch (%(default)s)")
    options = parser.parse_args()
    runtimes, figures = prepare(options), Figures()
    contestants = [
        Contestant(runtime, workload, [row for row in own_rows if row in options.rows])
        for runtime, (workload, own_rows) in workloads.items()
        if runtime in runtimes
    ]
    compete(contestants, options, figures)
    return options, runtimes, figures


def _take_turn(contestant: Contestant, options: argparse.Namespace, figures: Figures) -> None:
    runtime = contestant.runtime
    with tempfile.NamedTemporaryFile("r", suffix=".jsonl") as output:
        plan = Plan(runtime, list(contestant.rows), options.cores, options.seconds, output.name)
        module = f"harness.workloads.{contestant.workload}"
        error = run([sys.executable, "-m", module, json.dumps(asdict(plan))], options)
        entries = {entry["row"]: entry for entry in map(json.loads, output)}
    for row in contestant.rows:
        entry = entries.get(row, {})
        if "figure" in entry:
            figures.add(row, runtime, entry["figure"])
        else:
            figures.fail(row, runtime, entry.get("error") or error or "The workload has no such row.")
            error = error and "The turn ended before this row."


def run(command: Sequence[str], options: argparse.Namespace) -> str | None:
    """Run a command to its end. Return None, or how it failed with the end of its output."""
    confine = [] if options.host_network else [str(PROJECT / ".ci" / "loopback")]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [*confine, *command], env=_environment(), stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = process.wait(options.timeout)
            failure = f"Exit status {status}." if status else None
        except subprocess.TimeoutExpired:
            failure = f"Not done after {options.timeout} s."
        finally:
            with contextlib.suppress(ProcessLookupError):  # Stragglers would slow the next turn.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return failure and f"{failure}\n{log.read()[-4000:].decode(errors='replace')}"


def _environment() -> dict[str, str]:
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PROJECT / "benchmarks")]))
    environment = {**os.environ, "PYTHONPATH": path, "RAY_USAGE_STATS_ENABLED": "0"}
    # Workloads check their results with assert, declare logical GPUs of their own, and keep bytecode.
    for name in ("PYTHONOPTIMIZE", "CUDA_VISIBLE_DEVICES", "PYTHONDONTWRITEBYTECODE"):
        environment.pop(name, None)
    return environment
