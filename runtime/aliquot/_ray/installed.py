"""The Ray that is installed behind the alias. Its Python files are read in place. Its core never loads."""

import functools
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType

TESTED = "2.61."
INSTALL = "Run `pip install 'aliquot[ray]'`."

# The libraries, each with the packages without which it cannot be imported.
_TABLES = ("pandas", "pyarrow", "fsspec")
LIBRARIES = {
    "air": _TABLES,
    "data": _TABLES,
    "rllib": (*_TABLES, "gymnasium", "tree"),
    "serve": ("fastapi", "grpc", "uvicorn"),
    "train": _TABLES,
    "tune": _TABLES,
}
failures: dict[str, str] = {}  # The libraries that are installed and could not be imported, with why.


def library_of(module: str) -> str | None:
    """The library that a module or a name under `ray` belongs to."""
    second = module.partition(".")[2].partition(".")[0]
    return second if second in LIBRARIES else None


def folder() -> str | None:
    return _folder_on(tuple(sys.path))


def third_party_folder() -> str:
    """Ray brings its own copy of a few small packages, and its libraries count on them."""
    return os.path.join(folder() or "", "thirdparty_files")


def lacking(library: str) -> str:
    """What must be installed before the library can be imported, in words. Empty if nothing."""
    if folder() is None:
        return "Ray"
    return ", ".join(name for name in LIBRARIES[library] if not (sys.modules.get(name) or find_spec(name)))


def version() -> str:
    return privately("ray._version").version


def commit() -> str:
    return privately("ray._version").commit if folder() else "unknown"


def is_untested() -> bool:
    return folder() is not None and not version().startswith(TESTED)


def spec_of(module: str) -> ModuleSpec | None:
    """How to load one of Ray's files, if it is there."""
    root = folder()
    if root is None:
        return None
    return PathFinder.find_spec(module, [os.path.join(root, *module.split(".")[1:-1])])


@functools.cache
def privately(module: str) -> ModuleType:
    """Load one of Ray's files without registering it, because `module` is the name of one of ours."""
    spec = spec_of(module)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(f"{module} is not among the installed Ray's files. {INSTALL}", name=module)
    loaded = module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


@functools.lru_cache(maxsize=1)
def _folder_on(search_path: tuple[str, ...]) -> str | None:
    """The alias, and a folder of the user's that happens to be named `ray`, have no `_version.py`."""
    folders = (os.path.join(os.path.abspath(entry), "ray") for entry in search_path)
    return next((each for each in folders if os.path.isfile(os.path.join(each, "_version.py"))), None)
