"""Finds a conda environment on this node, and activates it without running conda."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from aliquot._node.forking.environment import Interpreter
from aliquot.exceptions import RuntimeEnvSetupError

# Packages set their variables, such as CUDA_HOME, in these scripts. Stdin is the fork server's.
_ACTIVATE = 'for each in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$each" </dev/null; done; exec "$@"'
_USUAL_ROOTS = (".conda", "miniforge3", "miniconda3", "anaconda3", "micromamba", ".local/share/mamba")


def conda_interpreter(name: str, environ: Mapping[str, str]) -> Interpreter:
    """`name` is an environment's name, or its absolute path."""
    prefix = Path(name) if os.path.isabs(name) else _find(name, environ)
    if not (prefix / "bin/python").exists():
        raise RuntimeEnvSetupError(
            f"runtime_env['conda'] names {name}, but this node has no {prefix}/bin/python. "
            f"Create the environment, with Python in it, on every node."
        )
    variables = {"CONDA_PREFIX": str(prefix), "CONDA_DEFAULT_ENV": name}
    for file in sorted(prefix.glob("etc/conda/env_vars.d/*.json")):
        variables |= json.loads(file.read_bytes())
    with suppress(FileNotFoundError):  # What `conda env config vars set` has stored.
        variables |= json.loads((prefix / "conda-meta/state").read_bytes()).get("env_vars", {})
    has_scripts = any(prefix.glob("etc/conda/activate.d/*.sh"))
    return Interpreter(
        (str(prefix / "bin/python"),),
        wrapper=("bash", "-c", _ACTIVATE, "activate") if has_scripts else (),
        variables=variables,
        programs=(str(prefix / "bin"),),
    )


def _find(name: str, environ: Mapping[str, str]) -> Path:
    known: dict[str, Path] = {}
    for its_name, prefix in _environments(environ):
        if (prefix / "conda-meta").is_dir():
            known.setdefault(its_name, prefix)
    if name not in known:
        raise RuntimeEnvSetupError(
            f"This node has no conda environment {name!r}. It has {', '.join(sorted(known)) or 'none'}. "
            f"Create it on every node, or give its path."
        )
    return known[name]


def _environments(environ: Mapping[str, str]) -> Iterator[tuple[str, Path]]:
    """Every place where conda, mamba or micromamba may have one, in the order in which they look."""
    home = Path(environ.get("HOME") or Path.home())
    listed = ":".join(environ.get(name, "") for name in ("CONDA_ENVS_PATH", "CONDA_ENVS_DIRS"))
    roots = [Path(environ[name]) for name in ("RAY_CONDA_HOME", "MAMBA_ROOT_PREFIX") if environ.get(name)]
    if environ.get("CONDA_EXE"):
        roots.append(Path(environ["CONDA_EXE"]).parent.parent)
    roots += [*(home / name for name in _USUAL_ROOTS), Path("/opt/conda")]
    for folder in (*map(Path, filter(None, listed.split(":"))), *(root / "envs" for root in roots)):
        yield from ((prefix.name, prefix) for prefix in folder.glob("*"))
    yield from (("base", root) for root in roots)
    with suppress(OSError):
        lines = os.fsdecode((home / ".conda/environments.txt").read_bytes()).splitlines()
        yield from ((Path(line).name, Path(line)) for line in lines if line)
