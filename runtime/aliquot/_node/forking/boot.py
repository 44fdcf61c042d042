"""The script that a fork server's interpreter runs: it makes aliquot importable, and hands over."""

import marshal
import os
import sys


def main() -> None:
    entry, sys_path, preload, agent_pid = marshal.loads(os.read(0, 1 << 20))
    here = os.path.dirname(os.path.abspath(__file__))
    own = [path for path in sys.path if path not in (here, os.path.realpath(here))]
    last_resort = os.path.dirname(
        os.path.dirname(os.path.dirname(here))
    )  # For an interpreter that lacks aliquot.
    sys.path[:] = dict.fromkeys([*sys_path, *own, last_resort])

    from aliquot._node.forking.fork_server import serve

    serve(entry, preload, agent_pid)


if __name__ == "__main__":
    main()
