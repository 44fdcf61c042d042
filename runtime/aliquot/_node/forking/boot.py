"""The script that a fork server's interpreter runs: it makes aliquot importable, and hands over."""

import gc
import marshal
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_NEEDED_BY_WORKERS = ("aliquot", "cloudpickle", "msgpack", "psutil", "uvloop")


class AgentsPackages:
    """Lends an interpreter that lacks them the agent's copies of what a worker needs, and nothing else."""

    def __init__(self, agents_path: "list[str]") -> None:
        self._path = agents_path

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        return PathFinder.find_spec(name, self._path) if name in _NEEDED_BY_WORKERS else None


def main() -> None:
    gc.disable()  # Until all is loaded. A collection would only leave holes, which every worker would dirty.
    settings = marshal.loads(os.read(0, 1 << 20))
    here = os.path.dirname(os.path.abspath(__file__))
    own = [path for path in sys.path if path not in (here, os.path.realpath(here))]
    sys.path[:] = dict.fromkeys([*settings["sys_path"], *own])
    sys.argv[:] = settings["argv"] or sys.argv
    sys.meta_path.append(AgentsPackages(settings["agents_path"]))
    refuse_other_versions(settings["python_version"], settings["version"])

    from aliquot._node.forking.fork_server import serve

    serve(settings["entry"], settings["preload"], settings["agent_pid"])


def refuse_other_versions(python_version: str, version: str) -> None:
    """Functions travel as bytecode, and messages change with every version of aliquot."""
    running = f"{sys.version_info.major}.{sys.version_info.minor}"
    if python_version not in ("", running):
        sys.exit(
            f"{sys.executable} is Python {running}, but the driver runs Python {python_version}. "
            f"Use an environment with Python {python_version}."
        )

    import aliquot

    if aliquot.__version__ != version:
        sys.exit(
            f"{sys.executable} has aliquot {aliquot.__version__}, but the runtime is {version}. "
            f"Install aliquot=={version} there."
        )


if __name__ == "__main__":
    main()
