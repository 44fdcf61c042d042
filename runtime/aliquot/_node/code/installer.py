"""Builds one virtual environment on top of the interpreter that runs this. It has a process of its own.

The new environment sees the packages of that interpreter, and holds only those that are added or replaced.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import venv
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from email.parser import HeaderParser
from importlib import metadata, util
from pathlib import Path
from typing import Any

from aliquot._core import decode_message
from aliquot._node.code import pip_settings
from aliquot._node.code.uv_run import find_uv
from aliquot._runtime_env.driver_code import library_folders
from aliquot._runtime_env.variables import with_working_dir

_STAND_IN = "aliquot stand-in"
_ANY_PLATFORM = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def main(payload: bytes, fds: list[int]) -> None:
    folder, key, asked, agents_uv = decode_message(payload)
    os.dup2(2, 1)  # One stream, whose last lines become the error.
    site = _create(Path(folder))
    temporary = Path(folder, "tmp")  # Downloads land on the same disk, and go with the folder.
    temporary.mkdir()
    os.environ.update(TMPDIR=str(temporary), VIRTUAL_ENV=folder, NO_COLOR="1", PIP_USER="0")
    requirements = temporary / "requirements.txt"
    requirements.write_text("\n".join(map(_as_requirement, asked["packages"])), encoding="utf-8")
    python, uv = f"{folder}/bin/python", find_uv(None) or agents_uv
    has_pip = util.find_spec("pip") is not None
    if uv is None and not has_pip:
        sys.exit(f"Neither uv nor pip is installed for {sys.executable}. Install aliquot[uv].")
    if uv is None and (key == "uv" and asked.keys() & {"uv_version", "uv_pip_install_options"}):
        _pip(python, "install", f"uv{asked.get('uv_version', '')}")
        uv = f"{folder}/bin/uv"
    if uv is None or (has_pip and asked.keys() & {"pip_version", "pip_install_options"}):
        _install_with_pip(python, requirements, asked)
    else:
        with _stand_ins(site):
            _install_with_uv(uv, python, requirements, key, asked)
    shutil.rmtree(temporary, ignore_errors=True)


def _create(folder: Path) -> Path:
    """Make the empty environment, and return its site-packages."""
    venv.EnvBuilder(symlinks=True).create(folder)
    site = next(folder.glob("lib/*/site-packages"))
    below = [path for path in library_folders(sys.path) if path.endswith("-packages")]
    lines = "".join(f"import site; site.addsitedir({path!a})\n" for path in below)
    (site / "~base.pth").write_text(lines)  # Last by name, and so last on the path.
    return site


def _as_requirement(line: str) -> str:
    """The requirements file lies elsewhere, and the path of an option would be taken as relative to it."""
    line = with_working_dir(line, os.environ)
    if option := re.fullmatch(
        r"(-[rcfe]|--requirement|--constraint|--find-links)[\s=]*([^\s/$:][^:]*)", line
    ):
        return f"{option[1]} {os.path.abspath(option[2])}"
    return line


def _own_options(asked: Mapping[str, Any]) -> list[str]:
    options = asked.get("uv_pip_install_options") or asked.get("pip_install_options", ())
    return [with_working_dir(option, os.environ) for option in options]


def _install_with_pip(python: str, requirements: Path, asked: Mapping[str, Any]) -> None:
    if version := asked.get("pip_version"):
        _pip(python, "install", f"pip{version}")
    _pip(python, "install", "-r", str(requirements), *_own_options(asked))
    if asked.get("pip_check") or asked.get("uv_check"):
        _pip(python, "check")


def _pip(python: str, *words: str) -> None:
    _run(python, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir", "--no-input", *words)


def _install_with_uv(uv: str, python: str, requirements: Path, key: str, asked: Mapping[str, Any]) -> None:
    own = _own_options(asked)
    settings = pip_settings.read_pip_settings(os.environ)
    options, defaults = pip_settings.for_uv(settings, [*asked["packages"], *own])
    if key == "pip" or "extra-index-url" in settings:  # As pip does: the best version on any index.
        defaults["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    if "UV_CACHE_DIR" not in os.environ:
        defaults["UV_NO_CACHE"] = "1"
    os.environ.update({**defaults, **os.environ})
    install = ("pip", "install", "--python", python, *options)
    if version := asked.get("pip_version"):
        _run(uv, *install, f"pip{version}")
    if version := asked.get("uv_version"):
        _run(uv, *install, "--reinstall-package=uv", f"uv{version}")
        uv = os.path.join(os.path.dirname(python), "uv")
    _run(uv, *install, "-r", str(requirements), *own)
    if asked.get(f"{key}_check"):
        _run(uv, "pip", "check", "--python", python)


@contextmanager
def _stand_ins(site: Path) -> Iterator[None]:
    """uv looks only in the environment itself. These records keep it from fetching PyTorch a second time."""
    seen = set()
    for package in metadata.distributions(path=list(library_folders(sys.path))):
        text = package.read_text("METADATA") or package.read_text("PKG-INFO")
        headers = (text or "").partition("\n\n")[0] + "\n"
        fields = HeaderParser().parsestr(headers)
        name = re.sub(r"[-_.]+", "_", fields.get("Name", "")).lower()
        if name and name not in seen:
            seen.add(name)
            record = site / f"{name}-{fields['Version']}.dist-info"
            record.mkdir()
            files = {"METADATA": headers, "INSTALLER": _STAND_IN, "WHEEL": _ANY_PLATFORM}
            files["RECORD"] = "".join(f"{record.name}/{file},,\n" for file in (*files, "RECORD"))
            for file, content in files.items():
                (record / file).write_text(content, encoding="utf-8")
    yield
    for installer in list(site.glob("*.dist-info/INSTALLER")):
        if installer.read_bytes() == _STAND_IN.encode():
            shutil.rmtree(installer.parent)


def _run(*command: str) -> None:
    if code := subprocess.call(command):
        sys.exit(code)
