"""Checks the `pip` and `uv` keys, and brings their three forms to one: a dict with a list of `packages`."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from aliquot._spelling import hint

_FIELDS: dict[str, dict[str, type]] = {
    "pip": {"packages": list, "pip_check": bool, "pip_version": str, "pip_install_options": list},
    "uv": {"packages": list, "uv_check": bool, "uv_version": str, "uv_pip_install_options": list},
}
_NAMES_A_FILE = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(?!.*(?:://|\$\{))(\S.*?)(?:\s+#.*)?")


def check_requirements(key: str, given: Any) -> dict[str, Any]:
    """A file is read here, since other nodes may not have it. With no packages, the result is empty."""
    fields = _FIELDS[key]
    settings = dict(given) if isinstance(given, Mapping) else {"packages": given}
    if "packages" not in settings:
        raise ValueError(f"runtime_env[{key!r}] has no 'packages'. Add them, as in {{'packages': ['tqdm']}}.")
    if isinstance(settings["packages"], str | os.PathLike):
        settings["packages"] = list(_lines_of(key, os.path.expanduser(settings["packages"]), ()))
    for name, value in settings.items():
        if name not in fields:
            raise ValueError(f"{name!r} is not a key of runtime_env[{key!r}]. {hint(name, fields)}")
        if fields[name] is list:
            if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
                raise TypeError(
                    f"The {name} of runtime_env[{key!r}] must be a list of strings, not {value!r}."
                )
            settings[name] = list(value)
        elif not isinstance(value, fields[name]):
            raise TypeError(
                f"The {name} of runtime_env[{key!r}] must be a {fields[name].__name__}, not {value!r}."
            )
    return settings if settings["packages"] else {}


def _lines_of(key: str, path: str, includers: tuple[str, ...]) -> Iterator[str]:
    """The lines of a requirements file, and of those that it includes with -r."""
    path = os.path.abspath(path)
    if path in includers:
        raise ValueError(f"The requirements file {path} includes itself. Remove the -r line that does so.")
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read()
    except OSError as error:
        raise ValueError(
            f"runtime_env[{key!r}] names the requirements file {path}, which cannot be read: "
            f"{error.strerror}. To name packages, give a list, such as ['tqdm']."
        ) from None
    except UnicodeDecodeError:
        raise ValueError(f"The requirements file {path} is not UTF-8. Save it as UTF-8.") from None
    text = re.sub(r"(?m)^\s*#.*$", "", text)
    for line in filter(None, map(str.strip, text.replace("\\\n", "").splitlines())):
        if not (option := _NAMES_A_FILE.fullmatch(line)):
            yield line
        elif option[1] in ("-c", "--constraint"):
            yield f"-c {os.path.join(os.path.dirname(path), option[2])}"
        else:
            yield from _lines_of(key, os.path.join(os.path.dirname(path), option[2]), (*includers, path))
