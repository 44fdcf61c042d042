"""Tells uv what the user has told pip, since uv reads neither pip.conf nor the PIP_ variables."""

import configparser
import os
import re
import sys
from collections.abc import Mapping, Sequence

_AS_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
    "keyring-provider": "UV_KEYRING_PROVIDER",
}
_AS_REPEATED_OPTIONS = ("extra-index-url", "find-links", "trusted-host", "constraint")
_AS_FLAGS = ("no-index", "pre", "require-hashes")


def read_pip_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """The options that `pip install` would take from its files and variables, by their long names."""
    parser = configparser.RawConfigParser()
    parser.read(_files(environ), encoding="utf-8-sig")
    found = [item for name in ("global", "install") if name in parser for item in parser.items(name)]
    found += [(name[4:].lower(), value) for name, value in environ.items() if name.startswith("PIP_")]
    return {name.replace("_", "-"): value for name, value in found if value}


def for_uv(settings: Mapping[str, str], asked: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Options, and defaults for variables. `asked` is the requirements and options of the runtime_env."""
    variables = {variable: settings[name] for name, variable in _AS_VARIABLES.items() if name in settings}
    if any(re.match(r"-i|--index-url|--default-index", line) for line in asked):
        variables.pop("UV_INDEX_URL", None)
    if timeout := settings.get("timeout", settings.get("default-timeout")):
        variables["UV_HTTP_TIMEOUT"] = str(round(float(timeout)))
    options = [
        f"--{name}" for name in _AS_FLAGS if settings.get(name, "").lower() in ("1", "true", "yes", "on")
    ]
    for name in _AS_REPEATED_OPTIONS:
        values = settings.get(name, "").split()
        if name in ("extra-index-url", "find-links"):  # pip passes over a missing folder, and uv does not.
            values = [value for value in values if not _is_missing_folder(value)]
        options += [f"--{name}={value}" for value in values]
    for name in ("no-binary", "only-binary"):
        options += [f"--{name}={value}" for value in re.findall(r"[^\s,]+", settings.get(name, ""))]
    return [option for option in options if option not in asked], variables


def _is_missing_folder(location: str) -> bool:
    path = location.removeprefix("file://")
    return "://" not in path and not os.path.exists(os.path.expanduser(path))


def _files(environ: Mapping[str, str]) -> list[str]:
    """Later ones win."""
    if environ.get("PIP_CONFIG_FILE") == os.devnull:
        return []
    home = environ.get("HOME") or os.path.expanduser("~")
    of_the_system = [
        f"{folder}/pip/pip.conf" for folder in environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")
    ]
    of_the_user = [
        f"{home}/.pip/pip.conf",
        f"{environ.get('XDG_CONFIG_HOME') or home + '/.config'}/pip/pip.conf",
    ]
    named = [path for path in [environ.get("PIP_CONFIG_FILE", "")] if os.path.exists(path)]
    return [
        *of_the_system,
        "/etc/pip.conf",
        *([] if named else of_the_user),
        f"{sys.prefix}/pip.conf",
        *named,
    ]
